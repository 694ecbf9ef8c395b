"""Goodput through Triton as the offered load goes past what the server holds."""

import asyncio
import tempfile
import time
from pathlib import Path

from dllm_client import AsyncClient, Unavailable
from load.bench.workload import ONE
from load.checkpoints import BENCH, write
from load.server import serve

SECONDS = 12


async def _offer(url: str, per_second: float) -> float:
    """Sends requests at a fixed rate. Returns the tokens per second of completed answers."""
    finished: list[float] = []

    async def call(client: AsyncClient, number: int) -> None:
        try:
            await client.generate(ONE.prompts(number)[0], max_tokens=16, ignore_eos=True)
            finished.append(time.monotonic())
        except Unavailable as error:
            if error.reason != "queue_full":  # which is what an overload is meant to bring
                raise

    async with AsyncClient(url) as client, asyncio.TaskGroup() as calls:
        started = time.monotonic()
        base = time.time_ns()
        for number in range(int(SECONDS * per_second)):
            await asyncio.sleep(started + number / per_second - time.monotonic())
            calls.create_task(call(client, base + number))
    return 16 * len(finished) / (finished[-1] - started)


def goodput(repeats: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {"1.2": [], "10": []}
    with tempfile.TemporaryDirectory() as folder:
        limits = "--max-running-requests=8", "--max-waiting-requests=8"
        with serve("--model", write(BENCH, Path(folder)), *limits) as server:
            capacity = asyncio.run(_offer(server.grpc, 20)) / 16
            for _ in range(repeats):
                for multiple, figures in results.items():
                    figures.append(asyncio.run(_offer(server.grpc, float(multiple) * capacity)))
    return results
