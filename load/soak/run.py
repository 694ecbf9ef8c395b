"""Runs the callers against a server, and checks its accounts and its memory."""

import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import httpx
import psutil

from dllm_client import AsyncClient, Client, DllmError
from load.environment import ROOT
from load.server import COMMAND, Server, family, free_ports, resident_bytes, serve, shared_regions
from load.soak.callers import Caller
from load.soak.cases import POOL_TOKENS, Case, make_cases
from load.soak.changes import Changes
from load.soak.reloads import Reloads

CALLERS = 32
MEMORY_GROWTH = 0.03  # of the last quarter over the second
FLAGS = ["--overlap", "--schedule-policy=lpm", "--plugins=load.faulty_plugin"]
EXPLICIT = ["--", "--model-control-mode=explicit", "--load-model=*"]
BUNDLED = [f"--max-total-tokens={POOL_TOKENS}", "--chunked-prefill-size=64"]


async def call_while(
    goes_on: Callable[[], bool],
    server: Server,
    gateway: str,
    cases: list[Case],
    outcomes: Counter[str],
) -> None:
    async def keep_calling(number: int) -> None:
        rng = random.Random(number)
        async with (
            AsyncClient(server.grpc if number % 2 else server.http) as client,
            httpx.AsyncClient(
                base_url=server.http, timeout=None, trust_env=False, verify=False
            ) as web,
        ):
            caller = Caller(client, web, gateway, rng)
            while goes_on():
                try:
                    outcome = await asyncio.wait_for(caller.call(rng.choice(cases)), 120)
                except (DllmError, httpx.HTTPError, TimeoutError) as error:
                    outcome = f"LOST {error!r}"
                outcomes[outcome] += 1

    await asyncio.gather(*map(keep_calling, range(CALLERS)))


async def run(
    server: Server,
    gateway: str,
    cases: list[Case],
    seconds: float,
    min_requests: int,
    changes: Changes | None,
) -> tuple[Counter[str], list[tuple[int, int]]]:
    """Calls until `seconds` have passed and `min_requests` have ended."""
    outcomes: Counter[str] = Counter()
    memory = []
    end = time.monotonic() + seconds

    def goes_on() -> bool:
        return time.monotonic() < end or outcomes.total() < min_requests

    callers = asyncio.create_task(call_while(goes_on, server, gateway, cases, outcomes))
    changing = changes and asyncio.create_task(changes.make_while(goes_on, gateway))
    while goes_on():
        members = family(server.process)
        if any(member.status() == psutil.STATUS_ZOMBIE for member in members):
            raise RuntimeError("one of the server's processes has exited")
        memory.append((resident_bytes(server.process), _shared_bytes(members)))
        await asyncio.sleep(min(10, seconds / 40))
    await callers
    if changing:
        await changing
    return outcomes, memory


async def run_reloads(
    server: Server, gateway: str, cases: list[Case], repository: Path, count: int
) -> dict[str, bool]:
    """Returns the checks. Reloads come last, since each resets the counters and the memory."""
    outcomes = Counter[str]()
    reloads = Reloads(server, repository)
    processes = len(family(server.process))
    reloading = asyncio.create_task(reloads.run(count))
    await call_while(lambda: not reloading.done(), server, gateway, cases, outcomes)
    await reloading
    await asyncio.sleep(3)
    print(f"{outcomes.total()} requests during {count} reloads: {dict(outcomes)}")
    return {
        "every answer is right during reloads": not any(name[0].isupper() for name in outcomes),
        "each load has its metrics": len(reloads.seen) == count + 1 and not reloads.had_no_metrics,
        "reloads leave no process behind": len(family(server.process)) == processes,
    }


def _shared_bytes(members: list[psutil.Process]) -> int:
    mapped = {path for process in members for path in shared_regions(process)}
    return sum(Path(path).stat().st_size for path in mapped)


@contextlib.contextmanager
def _exported(flags: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(COMMAND), "export", folder, *FLAGS, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        yield Path(folder)


@contextlib.contextmanager
def _changes_for(flags: list[str]) -> Iterator[Changes | None]:
    """Only the bundled model has other weights and adapters."""
    with tempfile.TemporaryDirectory() as folder:
        changes = Changes(Path(folder))
        with mock.patch.dict(os.environ, DLLM_ADMIN_KEY=changes.key):
            yield changes if flags == BUNDLED else None


def soak(
    seconds: float,
    min_requests: int,
    flags: list[str] = BUNDLED,
    make: Callable[[Client, int], list[Case]] = make_cases,
    reloads: int = 0,
) -> list[str]:
    """Returns what went wrong."""
    (port,) = free_ports(1)
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)),
        _changes_for(flags) as changes,
        _exported(flags + changes.flags if changes else flags) as repository,
        serve(
            "--model-repository", repository, "--openai-port", port, *EXPLICIT, may_fail=True
        ) as server,
        Client(server.grpc) as client,
    ):
        cases = make(client, min(1000, int(3 * seconds)))
        time.sleep(1.5)  # for the metrics
        before = server.metric("requests_total")
        started = time.monotonic()
        gateway = f"http://127.0.0.1:{port}/v1"
        outcomes, memory = asyncio.run(run(server, gateway, cases, seconds, min_requests, changes))
        seconds = time.monotonic() - started
        time.sleep(2)
        gauges = [
            server.metric(n) for n in ("requests_running", "requests_waiting", "kv_tokens_in_use")
        ]
        ended = server.metric("requests_total") - before
        preempted, accepted = map(server.metric, ("preemptions_total", "drafts_accepted_total"))
        checks = {}
        if reloads:
            checks = asyncio.run(run_reloads(server, gateway, cases, repository, reloads))
    print(f"{outcomes.total()} requests in {seconds:.0f} s: {dict(outcomes)}")
    print(f"{preempted:g} preemptions, {accepted:g} drafts accepted")
    checks |= {
        "every answer is right": not any(name[0].isupper() for name in outcomes),
        "the server ended each request once": ended == outcomes.total(),
        "the gauges are back at 0": not any(gauges),
        "the pool was too small": preempted > 0,
        "drafts were accepted": accepted > 0,
    }
    if changes:
        print(f"{changes.updates} updates of the weights")
        checks["the weights changed and changed back"] = changes.updates > 2
    for name, series in zip(("resident", "shared"), zip(*memory, strict=True), strict=True):
        quarter = len(series) // 4
        early, late = (
            statistics.median(part) for part in (series[quarter : 2 * quarter], series[-quarter:])
        )
        print(f"{name} memory in quarters 2 and 4: {early / 1e6:.0f} MB, {late / 1e6:.0f} MB")
        checks[f"{name} memory is level"] = late <= early * (1 + MEMORY_GROWTH)
    return [name for name, holds in checks.items() if not holds]
