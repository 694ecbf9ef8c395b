"""Checks that a kernel agrees with plain torch, and gives the same result each time."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dllm_backend.kernels.operation import K, Trial

# A race shows as a result that differs now and then. The first trial gets at least MIN_REPEATS,
# and more while they are quick. Later trials are larger, and get one.
MIN_REPEATS, MAX_REPEATS, REPEAT_SECONDS = 20, 100, 0.05
ALLOCATIONS = {torch.empty, torch.empty_like, Tensor.new_empty}


class Fault(NamedTuple):
    description: str
    is_wrong_result: bool  # unlike an exception, it casts doubt on the kernel at other shapes too


def find_fault(kernel: K, trials: Sequence[Trial[K]], tolerance: float) -> Fault | None:
    for index, trial in enumerate(trials):
        expected = trial.reference()
        with _PoisonedAllocations():
            first = trial.run(kernel)
        for result, right in zip(first, expected, strict=True):
            if difference := describe_difference(result, right, trial.tolerance or tolerance):
                return Fault(f"differs from plain torch {difference}", is_wrong_result=True)
        del expected

        min_repeats, max_repeats = (MIN_REPEATS, MAX_REPEATS) if index == 0 else (1, 1)
        deadline = time.perf_counter() + REPEAT_SECONDS
        for repeat in range(max_repeats):
            if repeat >= min_repeats and time.perf_counter() > deadline:
                break
            with _PoisonedAllocations():
                again = trial.run(kernel)
            if not all(map(torch.equal, again, first)):
                return Fault("gives different results for one input", is_wrong_result=True)
    return None


def describe_difference(result: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """None if they agree. Integers must be equal."""
    if result.shape != expected.shape:
        return f"in shape, which is {list(result.shape)} and not {list(expected.shape)}"
    if not expected.is_floating_point():
        wrong = int((result != expected).sum())
        return f"in {wrong} of {expected.numel()} values" if wrong else None
    largest = float(expected.abs().max())
    error = float((result.float() - expected).abs_().max())
    if error <= tolerance * largest:  # which NaN is not
        return None
    return f"by {error:.3g}, where its largest value is {largest:.3g}"


class _PoisonedAllocations(TorchFunctionMode):
    """Fills new tensors with NaN, so an unwritten output can't hold the last run's right values."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in ALLOCATIONS:
            result.fill_(torch.nan if result.is_floating_point() else -1)
        return result
