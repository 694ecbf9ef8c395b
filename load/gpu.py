"""Tokens a second for a random SDAR-1.7B shape, and how much of the card that uses."""

import random
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from dllm_backend import Settings, engine
from load.checkpoints import BLOCK, SDAR_1_7B, Shape, write

PROMPT = 128


def report(shape: Shape, concurrencies: Sequence[int], length: int) -> None:
    bandwidth, arithmetic = _measure_card()
    print(f"Measured peaks: {bandwidth / 1e12:.2f} TB/s, {arithmetic / 1e12:.0f} TFLOP/s")
    *layers, head = (outputs * inputs for outputs, inputs in shape.products())
    body, kv = sum(layers), 4 * shape.layers * shape.kv_heads * shape.head_dim
    with tempfile.TemporaryDirectory() as folder:
        pool = max(concurrencies) * (PROMPT + length + 32)
        worker, build = engine.load(
            Settings(model=str(write(shape, Path(folder))), max_total_tokens=pool)
        )

    def request() -> dict[str, Any]:
        prompt = random.choices(range(5, shape.vocab), k=PROMPT)
        return {
            "input_ids": prompt,
            "sampling_parameters": {"max_tokens": length, "ignore_eos": True},
        }

    for count in concurrencies:
        for _ in ("warm-up", "measured"):
            started = time.perf_counter()
            outputs = engine.answer(worker, build, [request() for _ in range(count)])
            seconds = time.perf_counter() - started
        passes = [output.stats.passes for output in outputs if output.stats]
        read = max(passes) * 2 * (body + head) + sum(passes) * kv * (PROMPT + length / 2)
        computed = 2 * (sum(passes) * BLOCK * (body + head) + count * PROMPT * body)
        print(
            f"{count} at once: {count * length / seconds:,.0f} tokens/s at "
            f"{count * length / sum(passes):.2f} tokens a pass; "
            f"{read / seconds / bandwidth:.0%} of the bandwidth, "
            f"{computed / seconds / arithmetic:.0%} of the arithmetic"
        )


def _measure_card() -> tuple[float, float]:
    """Bytes and operations a second, from a large copy and a large product."""
    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 64
    a, b = torch.randn(2, size, size, device="cuda" if on_gpu else "cpu").bfloat16()

    def rate(work: Callable[[], torch.Tensor]) -> float:
        work().sum().item()
        started = time.perf_counter()
        for _ in range(50):
            result = work()
        result[0, 0].item()
        return 50 / (time.perf_counter() - started)

    return 2 * a.nbytes * rate(a.clone), 2 * size**3 * rate(lambda: a @ b)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    report(SDAR_1_7B, [1, 16, 128], 256)
