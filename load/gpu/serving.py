"""Serves the bundled model through tritonserver, and holds its tokens against the CPU's."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dllm_backend import Settings, engine
from dllm_client import Client
from load.server import serve

CHATS = [[{"role": "user", "content": text}] for text in ("spell 987654321", "sort d a c")]
OPTIONS: list[dict[str, Any]] = [
    {},
    {"threshold": 1},
    {"temperature": 2, "top_p": 0.9, "seed": 1, "max_tokens": 24},
    {"regex": "(one|two| ){1,9}"},
]
CASES = list(itertools.product(CHATS, OPTIONS))
# The default pool would take most of a card that the tests are using too.
SETTINGS = "--dtype=float32", "--max-batch-tokens=256", "--max-total-tokens=4096"


def check(device: str) -> None:
    requests = [{"messages": chat, "sampling_parameters": options} for chat, options in CASES]
    outputs = engine.answer(*engine.load(Settings(device="cpu")), requests)
    expected = [output.samples[0].token_ids for output in outputs]
    for overlap in ("--overlap", "--no-overlap"):
        with serve("--device", device, *SETTINGS, overlap) as server:
            for url in (server.http, server.grpc):
                if (tokens := _ask_all(url)) != expected:
                    sys.exit(f"{url} with {overlap} gave {tokens}, and the CPU {expected}")
            print(f"Served on {device}, {overlap}: {len(CASES)} answers right over HTTP and gRPC")


def _ask_all(url: str) -> list[list[int]]:
    with Client(url) as client, ThreadPoolExecutor(len(CASES)) as pool:
        return list(pool.map(lambda case: client.generate(case[0], **case[1]).token_ids, CASES))


if __name__ == "__main__":
    check(sys.argv[1])
