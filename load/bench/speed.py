"""Runs all systems on one checkpoint. Each runs in every round, so drift hits them alike."""

import contextlib
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from load.bench import local
from load.bench.isolated import Isolated
from load.bench.servers import Ours, Sglang
from load.bench.workload import (
    CROWD,
    EIGHT,
    LONG_CONTEXT,
    LONG_PROMPT,
    MANY,
    ONE,
    Answer,
    System,
    figures,
)
from load.checkpoints import BENCH, BENCH_EXPERTS, BLOCK, write

NEAR_TIE = 1e-4
OURS, DIRECT, SGLANG_WORKER, INT8, EXPERTS = "ours", "no Triton", "sglang worker", "int8", "experts"
SGLANG, SGLANG_SYNC, LOOP, LIMIT = "SGLang", "SGLang, lockstep", "transformers", "limit"
PLAN = {
    ONE: [OURS, DIRECT, LIMIT, SGLANG, SGLANG_SYNC, SGLANG_WORKER, LOOP, INT8, EXPERTS],
    LONG_CONTEXT: [OURS],
    EIGHT: [INT8, OURS, DIRECT, LIMIT, SGLANG, SGLANG_SYNC, SGLANG_WORKER, LOOP, EXPERTS],
    LONG_PROMPT: [OURS, SGLANG, SGLANG_WORKER],
    MANY: [LIMIT, OURS, LOOP],
    CROWD: [OURS],
}
EXACT = (DIRECT, SGLANG, SGLANG_SYNC, SGLANG_WORKER, LOOP)


def measure(repeats: int) -> dict[str, Any]:
    runs: dict[str, dict[str, list[dict[str, float]]]] = defaultdict(lambda: defaultdict(list))
    agreement = {"same": 0, "near_tie": 0, "different": 0}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write(BENCH, folder / "dense")
        servers = {
            OURS: Ours(stack, model),
            SGLANG: Sglang(stack, model),
            SGLANG_SYNC: Sglang(stack, model, "--no-dllm-fdfo"),
            SGLANG_WORKER: Ours(stack, model, "--worker=sglang"),
            INT8: Ours(stack, model, "--quantization=int8"),
            EXPERTS: Ours(stack, write(BENCH_EXPERTS, folder / "experts")),
        }
        systems: dict[str, System] = {
            **servers,
            DIRECT: Isolated(stack, local.Direct, model),
            LOOP: (loop := Isolated(stack, local.TransformersLoop, model)),
            LIMIT: Isolated(stack, local.Limit),
        }
        for system in systems.values():
            system.run(ONE.prompts(-1), 2 * BLOCK)
        for round_index in range(repeats):
            for workload, names in PLAN.items():
                prompts = workload.prompts(round_index)
                answers = {}
                for name in names:
                    answers[name] = systems[name].run(prompts, workload.answer)
                    runs[workload.name][name].append(own := figures(answers[name]))
                    print(
                        workload.name, name, f"{own['tokens_per_s']:.1f}", sep=", ", file=sys.stderr
                    )
                for name in answers.keys() & EXACT:
                    for triple in zip(prompts, answers[OURS], answers[name], strict=True):
                        agreement[_compare(*triple, loop)] += 1
    return {
        "runs": {name: dict(by_system) for name, by_system in runs.items()},
        "agreement": agreement,
        "resident_mb": {name: server.peak_bytes / 1e6 for name, server in servers.items()},
    }


def _compare(prompt: list[int], ours: Answer, theirs: Answer, loop: Isolated) -> str:
    if ours.tokens == theirs.tokens:
        return "same"
    pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=True))
    agreed = next(index for index, (a, b) in pairs if a != b) // BLOCK * BLOCK
    margin = loop.call("closest_call", prompt + ours.tokens[:agreed])
    return "near_tie" if margin < NEAR_TIE else "different"
