"""`LLM.generate` against the server, on the same 2,000 prompts to the bundled model."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

from dllm_backend import LLM
from dllm_client import AsyncClient, Completion
from load.bench.report import spread
from load.server import serve
from training.tasks import unseen_examples

PROMPTS, AT_ONCE = 2000, 256

Chats = list[list[dict[str, str]]]


def measure(repeats: int) -> dict[str, str]:
    chats = [[{"role": "user", "content": prompt}] for prompt in unseen_examples(PROMPTS)]
    seconds, texts = defaultdict(list), []
    with LLM(prefix_cache=False) as llm, serve("--no-prefix-cache") as server:
        systems: dict[str, Callable[[], list[Completion]]] = {
            "llm_s": lambda: llm.generate(chats),
            "llm_with_logprobs_s": lambda: llm.generate(chats, logprobs=5),
            "server_s": lambda: asyncio.run(_served(server.grpc, chats)),
        }
        for name, run in [*systems.items()] * repeats:
            started = time.perf_counter()
            texts.append([result.text for result in run()])
            seconds[name].append(time.perf_counter() - started)
    if any(own != texts[0] for own in texts):
        raise RuntimeError("the answers differ")
    ratios = [b / a for a, b in zip(seconds["llm_s"], seconds["server_s"], strict=True)]
    return {name: spread(own) for name, own in (seconds | {"times_as_fast": ratios}).items()}


async def _served(url: str, chats: Chats) -> list[Completion]:
    slots = asyncio.Semaphore(AT_ONCE)
    async with AsyncClient(url) as client:

        async def ask(chat: list[dict[str, str]]) -> Completion:
            async with slots:
                return await client.generate(chat)

        return await asyncio.gather(*map(ask, chats))
