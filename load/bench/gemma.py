"""DiffusionGemma's head and decision on a CPU, with its whole vocabulary, against their matmuls."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

from dllm_backend.kernels.linear.cpu import PackedLinear
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.torch_runner import TorchRunner
from load.bench.limits import Limits
from load.bench.local import Direct
from load.bench.report import spread
from load.gpu import models

MODEL = models.MODELS["diffusion-gemma"].with_layers(2)


class Stopwatch:
    """Sums the time of the head and the decision, and of the C matmuls within those."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._running: Counter[str] = Counter()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            self._running[name] += 1
            result = function(*arguments)
            if self._running["whole"]:
                self.seconds[name] += time.perf_counter() - started
            self._running[name] -= 1
            return result

        return run


def measure(repeats: int) -> dict[str, str]:
    """Each round is one pass over a canvas of 256."""
    watch, limits, figures = Stopwatch(), Limits(), defaultdict(list)
    operations = 2 * 2 * MODEL.width * MODEL.sizes.vocab * MODEL.sizes.hidden
    with models.random_checkpoint(MODEL, "cpu") as folder, contextlib.ExitStack() as stack:
        system = Direct(folder, device="cpu", max_images=0, max_total_tokens=1024)
        for owner, method, name in (
            (TorchRunner, "logits", "whole"),
            (Denoising, "decide", "whole"),
            (PackedLinear, "_run", "matmuls"),
        ):
            timed = watch.timed(name, getattr(owner, method))
            stack.enter_context(mock.patch.object(owner, method, timed))
        for turn in range(repeats):
            watch.seconds.clear()
            (answer,) = system.run([[5 + turn]], MODEL.width, steps=1)
            whole, matmuls = watch.seconds["whole"], watch.seconds["matmuls"]
            figures["pass_s"].append(answer.times[0])
            figures["head_and_decision_s"].append(whole)
            figures["over_their_matmuls"].append(whole / matmuls)
            peak = limits.float32_operations_per_s()
            figures["matmuls_of_float32_peak"].append(operations / matmuls / peak)
    return {name: spread(values) for name, values in figures.items()}
