"""Serves mixed kinds of request through tritonserver, and compares the tokens with the CPU's.

Each kind has a table and graphs of its own. Kinds alternate, so tables are dropped and remade.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dllm_backend import LLM
from dllm_client import Client
from load.gpu.figures import note
from load.server import serve

CHATS = [[{"role": "user", "content": text}] for text in ("spell 987654321", "sort d a c")]
KINDS: list[dict[str, Any]] = [
    {},
    {"threshold": 1, "draft_states": 3},
    {"temperature": 2, "top_p": 0.9, "seed": 1},
    {"regex": "(one|two| ){1,9}"},
    {"algorithm": "fixed_steps", "steps": 3},
    {"algorithm": "entropy_bound"},
    {"algorithm": "factor"},
    {"algorithm": "fast_diffuser"},
    {"algorithm": "joint_threshold", "max_post_edit_steps": 1},
    {"diffusion_canvas_length": 2},
    {"diffusion_canvas_length": 3, "logprobs": 2},
    {"logit_bias": {"9": 2.5}},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.2},
    {"min_tokens": 12},
    {"logprob_token_ids": [5, 6, 7], "diffusion_constrained": True},
]
# The default pool would take most of a card that the other checks are using too.
SETTINGS = "--dtype=float32", "--max-batch-tokens=256", "--max-total-tokens=4096"
GPU_SECONDS = 25
KINDS_AT_ONCE = 3
CALLS_PER_KIND = 8


def check(device: str) -> None:
    kinds = [{"max_tokens": 24} | kind for kind in KINDS]
    with LLM(device="cpu", kernels="plain") as llm:
        expected = [[own.token_ids for own in llm.generate(CHATS, **kind)] for kind in kinds]
    for overlap in ("--overlap", "--no-overlap"):
        with (
            serve("--device", device, *SETTINGS, overlap) as server,
            Client(server.http) as http,
            Client(server.grpc) as grpc,
        ):
            seconds = GPU_SECONDS if device == "cuda" else 0
            answers = _mix([http, grpc], kinds, expected, seconds)
            fallbacks = server.metric("kernel_fallbacks_total")
            figures = {"right answers": answers, "kinds": len(kinds), "fallbacks": fallbacks}
            note(overlap, figures | {"start_s": round(server.start_s, 1)})
            if fallbacks:
                sys.exit("A kernel failed its check, and was replaced.")


def _mix(
    clients: list[Client],
    kinds: list[dict[str, Any]],
    expected: list[list[list[int]]],
    seconds: float,
) -> int:
    def ask(kind: int, number: int) -> None:
        chat = number // 2 % 2
        tokens = clients[number % 2].generate(CHATS[chat], **kinds[kind]).token_ids
        if tokens != expected[kind][chat]:
            raise AssertionError(f"{kinds[kind]} gave {tokens}, and the CPU {expected[kind][chat]}")

    deadline = time.monotonic() + seconds
    rng = random.Random(0)
    answers = 0
    with ThreadPoolExecutor(KINDS_AT_ONCE * CALLS_PER_KIND) as pool:
        while not answers or time.monotonic() < deadline:
            order = rng.sample(range(len(kinds)), len(kinds))
            for first in range(0, len(order), KINDS_AT_ONCE):
                own = order[first : first + KINDS_AT_ONCE]
                calls = [pool.submit(ask, kind, n) for kind in own for n in range(CALLS_PER_KIND)]
                answers += len([call.result() for call in calls])
    return answers


if __name__ == "__main__":
    check(sys.argv[1])
