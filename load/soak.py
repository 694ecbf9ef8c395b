"""`make soak`: a long mixed load on a small pool. Each answer must be the one it is alone."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import httpx
import psutil

from dllm_client import AsyncClient, Client, Completion, DllmError, InvalidRequest, Unavailable
from load.server import Server, family, resident_bytes, serve
from training.tasks import draw_example

CALLERS = 32
POOL_TOKENS = 768
BLOCK = 8  # of the bundled model
# Admission foresees short answers so well that they are hardly ever preempted. This one takes a
# block every pass, up to twice the most that is reserved for an answer.
LONG_ANSWER = {
    "algorithm": "low_confidence",
    "threshold": 0,
    "diffusion_canvas_length": BLOCK,
    "ignore_eos": True,
    "max_tokens": POOL_TOKENS // 2,
}
CASES_PER_LONG_ANSWER = 40
NEAR_TIE = 1e-4
ALGORITHMS = ["low_confidence", "joint_threshold", "entropy_bound", "factor", "fixed_steps"]
EXTRAS: list[dict[str, Any]] = [
    {},
    {},
    {"ignore_eos": True},
    {"temperature": 0.7, "seed": 1},
    {"regex": "[a-z ]+"},
]
BAD: list[dict[str, Any]] = [
    {"top_p": 2},
    {"regex": "("},
    {"max_tokens": 10**6},
    {"algorithm": "jacobi"},
    {"x": 1},
]
MEMORY_GROWTH = 0.03  # of the last quarter over the second


@dataclass(frozen=True)
class Case:
    messages: list[dict[str, str]]
    parameters: dict[str, Any]
    alone: Completion

    def judge(self, tokens: list[int], *, is_whole: bool) -> str:
        expected = self.alone.token_ids
        if tokens == (expected if is_whole else expected[: len(tokens)]):
            return "right"
        # Only a tie in the block where the answers part can have parted them.
        parting = next(i for i, (a, b) in enumerate(zip_longest(tokens, expected)) if a != b)
        nearby = self.alone.logprobs[max(0, parting - BLOCK + 1) : parting + BLOCK]
        gaps = [e.alternatives[0].logprob - e.alternatives[-1].logprob for e in nearby]
        return "near-tie" if any(0 < gap < NEAR_TIE for gap in gaps) else "WRONG"


def make_cases(client: Client, count: int) -> list[Case]:
    rng, cases = random.Random(0), []
    turns = [draw_example(rng, held_out=True) for _ in range(4)]
    for number in range(count):
        messages = []
        for prompt, answer in turns[rng.randrange(3) :][: rng.randrange(3)]:
            messages += [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": answer},
            ]
        messages.append({"role": "user", "content": draw_example(rng, held_out=True)[0]})
        parameters = {
            "algorithm": rng.choice(ALGORITHMS),
            "diffusion_canvas_length": rng.choice([BLOCK, BLOCK, BLOCK, 4, 3]),
            "max_tokens": rng.choice([3, 24, 40]),
            "priority": rng.randrange(3),
        } | (rng.choice(EXTRAS) if number % CASES_PER_LONG_ANSWER else LONG_ANSWER)
        alone = client.generate(messages, logprobs=2, **parameters)
        drafts = rng.choice([0, "auto"] if "regex" in parameters else [0, 0, "auto", 1, 3, 7])
        cases.append(Case(messages, parameters | {"draft_states": drafts}, alone))
    return cases


async def ask(client: AsyncClient, web: httpx.AsyncClient, case: Case, rng: random.Random) -> str:
    (kind,) = rng.choices(["stream", "sync", "leave", "bad", "hurried"], [70, 12, 10, 5, 3])
    if kind == "sync":
        body = {
            "messages": json.dumps(case.messages),
            "sampling_parameters": json.dumps(case.parameters),
        }
        response = await web.post(
            "/v2/models/dllm_sync/generate", json=body | {"return_token_ids": True}
        )
        ids = response.raise_for_status().json()["token_ids"]
        return case.judge(ids if isinstance(ids, list) else [ids], is_whole=True)
    extra = rng.choice(BAD) if kind == "bad" else {"timeout_s": 0.05 if kind == "hurried" else None}
    tokens, endings = [], 0
    try:
        async with aclosing(client.stream(case.messages, **case.parameters | extra)) as chunks:
            async for chunk in chunks:
                tokens += chunk.token_ids
                endings += chunk.finish_reason is not None
                if kind == "leave":
                    return case.judge(tokens, is_whole=False).replace("right", "left")
    except InvalidRequest:
        return "refused" if kind == "bad" else "WRONG"
    except Unavailable as error:
        return "late" if (kind, error.reason) == ("hurried", "deadline") else "LOST"
    return case.judge(tokens, is_whole=True) if endings == 1 and kind != "bad" else "WRONG"


async def run(
    server: Server, cases: list[Case], seconds: float
) -> tuple[Counter[str], list[tuple[int, int]]]:
    outcomes: Counter[str] = Counter()
    memory, end = [], time.monotonic() + seconds

    async def caller(number: int) -> None:
        rng = random.Random(number)
        async with (
            AsyncClient(server.grpc if number % 2 else server.http) as client,
            httpx.AsyncClient(base_url=server.http, timeout=None) as web,
        ):
            while time.monotonic() < end:
                try:
                    outcome = await asyncio.wait_for(ask(client, web, rng.choice(cases), rng), 120)
                except (DllmError, httpx.HTTPError, TimeoutError) as error:
                    outcome = f"LOST {error!r}"
                outcomes[outcome] += 1

    callers = asyncio.gather(*map(caller, range(CALLERS)))
    while time.monotonic() < end:
        if server.process.status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError("the server has exited")
        memory.append((resident_bytes(server.process), _shared_bytes(server)))
        await asyncio.sleep(seconds / 40)
    await callers
    return outcomes, memory


def _shared_bytes(server: Server) -> int:
    mapped = {m.path for process in family(server.process) for m in process.memory_maps()}
    return sum(Path(path).stat().st_size for path in mapped if path.startswith("/dev/shm/"))


def soak(seconds: float, least_requests: int) -> list[str]:
    """Returns what went wrong."""
    flags = (
        f"--max-total-tokens={POOL_TOKENS}",
        "--overlap",
        "--schedule-policy=lpm",
        "--chunked-prefill-size=64",
    )
    with serve(*flags) as server, Client(server.grpc) as client:
        cases = make_cases(client, min(1000, int(3 * seconds)))
        outcomes, memory = asyncio.run(run(server, cases, seconds))
        time.sleep(2)
        gauges = [
            server.metric(n) for n in ("requests_running", "requests_waiting", "kv_tokens_in_use")
        ]
        ended = server.metric("requests_total") - len(cases)
        preempted, accepted = map(server.metric, ("preemptions_total", "drafts_accepted_total"))
    print(
        f"{outcomes.total()} requests in {seconds:g} s: {dict(outcomes)}; {preempted:g} preemptions"
    )
    checks = {
        "every answer is right": not any(name[0].isupper() for name in outcomes),
        "the server ended each request once": ended == outcomes.total(),
        "the gauges are back at 0": not any(gauges),
        "the pool was too small": preempted > 0,
        "drafts were accepted": accepted > 0,
        f"there were {least_requests} requests": outcomes.total() >= least_requests,
    }
    for name, series in zip(("resident", "shared"), zip(*memory, strict=True), strict=True):
        quarter = len(series) // 4
        early, late = (
            statistics.median(part) for part in (series[quarter : 2 * quarter], series[-quarter:])
        )
        print(f"{name} memory in quarters 2 and 4: {early / 1e6:.0f} MB, {late / 1e6:.0f} MB")
        checks[f"{name} memory is level"] = late <= early * (1 + MEMORY_GROWTH)
    return [name for name, holds in checks.items() if not holds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    if failed := soak(60 * minutes, int(1000 * minutes)):
        sys.exit(f"It does not hold that {'; that '.join(failed)}.")
