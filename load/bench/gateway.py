"""The gateway's own CPU time for each chunk that it streams."""

import sys
from typing import Any

import httpx
import psutil

from load.bench.report import spread
from load.server import COMMAND, free_ports, running, serve

CHUNKS = 256
ANSWERS = 4
# Each chunk is one token, which is a letter, so that every chunk has text to send.
PARAMETERS = {
    "stream": True,
    "diffusion_canvas_length": 1,
    "ignore_eos": True,
    "logit_bias": {70: 100},
}
CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": CHUNKS}
BODIES: dict[str, dict[str, Any]] = {
    "completions": {"prompt": "x", "max_tokens": CHUNKS},
    "chat/completions": CHAT,
    "responses": {"input": "x", "max_output_tokens": CHUNKS},
    "messages": CHAT,
}


def measure(repeats: int) -> dict[str, str]:
    """Returns milliseconds per chunk, over all threads and including the read from Triton."""
    (port,) = free_ports(1)
    base = f"http://127.0.0.1:{port}"
    times = {route: list[float]() for route in BODIES}
    with (
        serve() as server,
        running(
            [COMMAND, "gateway", "--url", server.grpc, "--port", port], f"{base}/health"
        ) as own,
        httpx.Client(base_url=f"{base}/v1", trust_env=False) as web,
    ):
        for route in [*BODIES] * repeats:
            before = _cpu_s(own)
            for _ in range(ANSWERS):
                events = web.post(route, json=BODIES[route] | PARAMETERS).text.count("data: ")
                if events < CHUNKS:
                    sys.exit(f"{route} sent {events} events, where {CHUNKS} were expected")
            times[route].append(1000 * (_cpu_s(own) - before) / (ANSWERS * CHUNKS))
    return {route: spread(values) for route, values in times.items()}


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
