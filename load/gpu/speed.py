"""Tokens a second for a random SDAR-1.7B shape, and how much of the card that uses."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dllm_backend.scheduler.collector import calm_collector
from load.bench.local import Direct, TransformersLoop
from load.bench.workload import Answer, Workload, figures
from load.checkpoints import BLOCK, SDAR_1_7B, Shape, write
from load.gpu.kernels import print_profile
from load.gpu.products import print_products

TURNS = 3
TOP_P: dict[str, Any] = {"temperature": 1, "top_p": 0.9}
WORKLOADS = [
    *(Workload(f"{count} at once", count, 128, 64) for count in (1, 16, 128)),
    Workload("1 after 4,096 tokens", 1, 4096, 64),
]


def report(shape: Shape, workloads: Sequence[Workload], device: str) -> None:
    bandwidth, arithmetic = _measure_card(device)
    print(f"Measured peaks: {bandwidth / 1e12:.2f} TB/s, {arithmetic / 1e12:.0f} TFLOP/s")
    busiest = max(workloads, key=lambda workload: workload.requests)
    pool = max(w.requests * (w.prompt + w.answer + 128) for w in workloads)
    with tempfile.TemporaryDirectory() as folder:
        model = write(shape, Path(folder), device)
        start = partial(Direct, model, max_total_tokens=pool, device=device)
        started, ours = time.perf_counter(), start(overlap=True)
        print(f"Loaded and warm in {time.perf_counter() - started:.0f} s")
        systems: dict[str, Callable[[list[list[int]], int], list[Answer]]] = {
            "ours": ours.run,
            "top-p": partial(ours.run, **TOP_P),
            "3 drafts": partial(ours.run, draft_states=3),
            "auto drafts": partial(ours.run, draft_states="auto"),
            "no overlap": start(overlap=False).run,
            "int4": start(overlap=True, quantization="int4").run,
            **({"fp8": start(overlap=True, quantization="fp8").run} if device == "cuda" else {}),
            "transformers": TransformersLoop(model, device, torch.bfloat16).run,
        }
    calm_collector()  # as the server does

    for workload in workloads:
        runs: dict[str, list[dict[str, float]]] = defaultdict(list)
        for turn in range(1 + TURNS):
            for number, (name, run) in enumerate(systems.items()):
                prompts = workload.prompts(turn * len(systems) + number, shape.vocab)
                answers = run(prompts, workload.answer)
                runs[name] += [figures(answers)] if turn else []  # the first turn warms up
        for name, own in runs.items():
            least, *_, most = speeds = sorted(run["tokens_per_s"] for run in own)
            first_ms = 1000 * statistics.median(run["first_token_s"] for run in own)
            pass_ms = 1000 * statistics.median(run["between_blocks_s"] for run in own) / BLOCK
            print(
                f"{workload.name}: {name} {statistics.median(speeds):,.0f} tokens/s "
                f"({least:,.0f} to {most:,.0f}), first token in {first_ms:.0f} ms, "
                f"{pass_ms:.2f} ms a pass"
            )
        read, computed = _cost_of_a_token(shape, workload)
        speed = statistics.median(run["tokens_per_s"] for run in runs["ours"])
        print(
            f"{workload.name}: ours uses {read * speed / bandwidth:.0%} of the bandwidth "
            f"and {computed * speed / arithmetic:.0%} of the arithmetic"
        )
    for workload, sampling in ((workloads[0], {}), (busiest, {}), (busiest, TOP_P)):
        print_profile(ours, workload.prompts(-1, shape.vocab), **sampling)
    print_products(2 * shape.mlp, shape.hidden, device)


def _cost_of_a_token(shape: Shape, workload: Workload) -> tuple[float, float]:
    """Bytes and operations. Random weights settle one token a pass, and each row is committed."""
    *layers, head = (outputs * inputs for outputs, inputs in shape.products())
    kv = (
        4 * shape.layers * shape.kv_heads * shape.head_dim * (workload.prompt + workload.answer / 2)
    )
    rows = BLOCK + 1 + workload.prompt / workload.answer
    read = 2 * (sum(layers) + head) / workload.requests + kv
    return read, 2 * (rows * sum(layers) + (BLOCK + 1) / 2 * head)


def _measure_card(device: str) -> tuple[float, float]:
    """Bytes and operations a second, from a large copy and a large product."""
    size = 64 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device).bfloat16()

    def rate(work: Callable[[], torch.Tensor]) -> float:
        work().sum().item()
        started = time.perf_counter()
        for _ in range(50):
            result = work()
        result[0, 0].item()
        return 50 / (time.perf_counter() - started)

    return 2 * a.nbytes * rate(a.clone), 2 * size**3 * rate(lambda: a @ b)


if __name__ == "__main__":
    if sys.argv[1] == "cuda":
        print(torch.cuda.get_device_name())
        report(SDAR_1_7B, WORKLOADS, "cuda")
    else:
        report(Shape(1, 32, 2, 1, 16, 32, 400), [Workload("2 at once", 2, 4, 8)], "cpu")
