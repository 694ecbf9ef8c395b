"""Ranks' memory, Ray actors' speed, and how often a router finds a conversation's cache."""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from load import fleet
from load.bench.report import spread
from load.checkpoints import BENCH, SDAR_1_7B, write
from load.server import free_ports, serve
from training.tasks import unseen_examples

PEAKS = """
import json, pathlib, re, sys, psutil
from dllm_backend import LLM
with LLM(sys.argv[1] or None, tensor_parallel_size=int(sys.argv[2]), max_total_tokens=256):
    ranks = [psutil.Process(), *psutil.Process().children()]
    states = [pathlib.Path(f"/proc/{own.pid}/status").read_text() for own in ranks]
    print(json.dumps([int(re.search(r"VmHWM:\\s*(\\d+)", own)[1]) << 10 for own in states]))
"""


def ranks() -> dict[str, object]:
    """Each process's peak of resident memory, less what it has with the bundled model."""

    def added(size: int) -> list[int]:
        small, large = (
            json.loads(subprocess.check_output([sys.executable, "-c", PEAKS, own, str(size)]))
            for own in ("", str(model))
        )
        return [after - before for before, after in zip(small, large, strict=True)]

    with tempfile.TemporaryDirectory() as folder:
        model = write(SDAR_1_7B, Path(folder))
        (alone,), two = added(1), added(2)
    return {"one_process_mb": alone >> 20, "shares": [round(own / alone, 3) for own in two]}


def actors(repeats: int) -> dict[str, str]:
    figures = defaultdict(list)
    with fleet.ray_cluster([2, 1]), tempfile.TemporaryDirectory() as folder:
        larger = {"model": write(BENCH, Path(folder)), "max_running_requests": 16}
        cases: dict[str, tuple[int, dict[str, Any]]] = {
            "bundled": (12_000, {}),
            "160M": (240, larger | {"parameters": {"max_tokens": 4}}),
        }
        for _, (label, (rows, options)) in itertools.product(range(repeats), cases.items()):
            one, two = (_rows_per_s(replicas, rows, options) for replicas in (1, 2))
            for name, value in {"one": one, "two": two, "ratio": two / one}.items():
                figures[f"{label}: {name}"].append(value)
    return {name: spread(values) for name, values in figures.items()}


def _rows_per_s(replicas: int, total: int, options: dict[str, Any]) -> float:
    """From when a fifth are done, so that all actors have started."""
    import ray.data

    from dllm_backend.ray import generate

    rows = ray.data.from_items([{"prompt": own} for own in unseen_examples(total)])
    answers = generate(rows, replicas=replicas, ray_options={"num_cpus": 1}, **options)
    count, marks = 0, []
    for block in answers.iter_internal_ref_bundles():
        count += block.num_rows() or 0
        if count >= total / 5:
            marks.append((count, time.perf_counter()))
    return (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def routing(repeats: int) -> dict[str, str]:
    with contextlib.ExitStack() as stack:
        replicas = []
        for port in free_ports(2):
            server = stack.enter_context(serve("--openai-port", port))
            urls = {"http": server.http, "grpc": server.grpc}
            replicas.append(
                {k: int(v.rpartition(":")[2]) for k, v in urls.items()} | {"openai": port}
            )
        ports = {
            "router": stack.enter_context(fleet.router(*replicas)),
            "haproxy": stack.enter_context(fleet.haproxy(*replicas))[1],
        }
        seeds = iter(range(len(ports) * repeats))
        return {
            name: spread([fleet.cached_share(port, next(seeds)) for _ in range(repeats)])
            for name, port in ports.items()
        }
