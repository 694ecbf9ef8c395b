"""What each worst request costs a stream beside it, and the server in time and memory."""

import contextlib
import gc
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from load import worst
from load.bench.images import SMOLVLM
from load.server import Server, family, free_ports, serve

MEMORY_CAP = 6 << 30  # over all its processes; past it, the server is killed
MAX_GAP_S = 0.25
MAX_PASSES_PER_GAP = 3
MAX_REFUSAL_S = 0.5
MAX_REFUSAL_BYTES = 300e6
# The stream goes through the gateway, so that a stall in either process shows. It writes one token
# per pass, and every token is a letter.
STREAM = {"prompt": "x", "stream": True, "max_tokens": 8000, "diffusion_canvas_length": 1}
STREAM |= {"ignore_eos": True, "logit_bias": {70: 100}}


@dataclass(frozen=True)
class Cost:
    seconds: float
    added_bytes: int
    usual_gap_s: float
    max_gap_s: float


def measure(only: str = "") -> dict[str, dict[str, Any]]:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        text = worst.write_model(Path(folder)), worst.TEXT + worst.GATEWAY
        for model, every in (text, (SMOLVLM, worst.IMAGES)):
            if not (cases := [case for case in every if only in case.name]):
                continue
            (port,) = free_ports(1)
            with serve("--model", model, "--openai-port", port) as server:
                for case in cases:
                    rows[case.name] = _row(server, f"http://127.0.0.1:{port}/v1", case)
                    print(case.name, json.dumps(rows[case.name]), file=sys.stderr)
    return rows


def _row(server: Server, gateway: str, case: worst.Worst) -> dict[str, Any]:
    cost = _cost(server, gateway, case, case.size)
    is_met = cost.max_gap_s <= max(MAX_GAP_S, MAX_PASSES_PER_GAP * cost.usual_gap_s)
    row: dict[str, Any] = {
        "usual_gap_ms": round(1000 * cost.usual_gap_s),
        "max_gap_ms": round(1000 * cost.max_gap_s),
        "seconds": round(cost.seconds, 2),
        "added_mb": round(cost.added_bytes / 1e6),
    }
    if case.refusal:
        is_met &= cost.seconds <= MAX_REFUSAL_S and cost.added_bytes <= MAX_REFUSAL_BYTES
    else:
        tenth = _cost(server, gateway, case, round(case.size / 10))
        row["time_relative_to_tenth_size"] = round(cost.seconds / tenth.seconds, 1)
        row["tenth_size_added_mb"] = round(tenth.added_bytes / 1e6)
    return row | {"met": is_met}


def _cost(server: Server, gateway: str, case: worst.Worst, size: int) -> Cost:
    content = json.dumps(body := case.make(size)).encode()
    url = case.url(server.http, gateway, body)
    gc.freeze()  # or a collection in this process would pass for a gap
    with httpx.Client(trust_env=False, timeout=300) as web, _stream(gateway) as times:
        with watching_memory(server.process) as sizes:
            started = time.perf_counter()
            with web.stream("POST", url, content=content) as response:
                first, *_ = (part[:400] for part in response.iter_raw())
            ended = time.perf_counter()
        time.sleep(0.3)
    is_refused = response.is_error or b'{"error":' in first
    if is_refused != bool(case.refusal) or (case.refusal or "").encode() not in first:
        raise RuntimeError(f"{case.name}: {first!r}")
    gaps = [(later, later - earlier) for earlier, later in itertools.pairwise(times)]
    usual = statistics.median(gap for at, gap in gaps if at < started)
    max_gap = max(gap for at, gap in gaps if at >= started)
    return Cost(ended - started, max(sizes) - sizes[0], usual, max_gap)


@contextlib.contextmanager
def _stream(gateway: str) -> Iterator[list[float]]:
    """Yields a list that gets the arrival time of each chunk."""
    times = list[float]()
    is_over = threading.Event()

    def follow() -> None:
        with httpx.Client(trust_env=False, timeout=300) as web:
            while not is_over.is_set():
                with web.stream("POST", f"{gateway}/completions", json=STREAM) as response:
                    for _ in response.raise_for_status().iter_raw():
                        times.append(time.perf_counter())
                        if is_over.is_set():
                            break

    while not _is_listening(gateway):
        time.sleep(0.1)
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(follow)
        while len(times) < 30 and not following.done():
            time.sleep(0.05)
        try:
            yield times
        finally:
            is_over.set()
        following.result()


def _is_listening(gateway: str) -> bool:
    with contextlib.suppress(httpx.ConnectError):
        return httpx.get(f"{gateway}/models", trust_env=False).is_success
    return False


@contextlib.contextmanager
def watching_memory(server: psutil.Process) -> Iterator[list[int]]:
    """Yields a list that gets the server's resident bytes every 10 ms."""
    members = family(server)
    is_over = threading.Event()

    def resident() -> int:
        return sum(member.memory_info().rss for member in members)

    def watch() -> None:
        while not is_over.wait(0.01):
            sizes.append(resident())
            if sizes[-1] > MEMORY_CAP:
                server.kill()
                raise RuntimeError("the server went over its cap on memory")

    sizes = [resident()]
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield sizes
        finally:
            is_over.set()
            watching.result()
