"""An operation, its candidate kernels, and the check that they must pass."""

import bisect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from dllm_backend.kernels.selection import Kernels

K = TypeVar("K")  # a kernel: all of an operation's have one signature

PLAIN = "torch"  # the name of every operation's last candidate
# How far a result may be from the reference, as a share of the reference's largest value.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# A race shows as a result that differs now and then. The first trial gets at least MIN_REPEATS,
# and more while they are quick. Later trials are larger, and get one.
MIN_REPEATS, MAX_REPEATS, REPEAT_SECONDS = 20, 100, 0.05
ALLOCATIONS = {torch.empty, torch.empty_like, Tensor.new_empty}


@dataclass(frozen=True, slots=True)
class Candidate(Generic[K]):
    name: str  # the kind of kernel, and then perhaps its tile after a space
    build: Callable[[], K]  # it may pack the weights, so it is called only when needed
    tolerance: float = 0.0  # what it loses by design, if it rounds its inputs
    can_be_captured: bool = True  # in a CUDA graph

    @classmethod
    def of(cls, name: str, kernel: K, *, can_be_captured: bool = True) -> "Candidate[K]":
        """For a kernel that needs no building."""
        return cls(name, lambda: kernel, can_be_captured=can_be_captured)


@dataclass(frozen=True, slots=True)
class Trial(Generic[K]):
    """Seeded inputs for a kernel. `run` leaves them as they were, so it can be repeated."""

    run: Callable[[K], Sequence[Tensor]]
    reference: Callable[[], Sequence[Tensor]]  # the same, from plain torch in float32
    tolerance: float | None = None  # for results that don't have the model's type


class Operation(ABC, Generic[K]):
    """One layer's use of a kernel. Making it chooses its kernels, so a subclass does that last.

    Layers with the same `kind` and `shape` form a site, and share a choice for each class of rows.
    """

    kind: ClassVar[str]
    is_in_forward_pass: ClassVar[bool] = True  # or else in the decision that follows it
    is_tuned = True  # or else the first candidate that passes is used
    is_sliced = False  # ranks divide its work, where otherwise each repeats it
    weight_bytes = 0  # that `with_copied_weights` copies

    def __init__(self, kernels: "Kernels", shape: str, row_bounds: Sequence[int] = ()) -> None:
        """`shape` holds all that a kernel is compiled for. `row_bounds` part the classes."""
        self.target, self.shape = kernels.target, shape
        max_rows = self.target.max_rows
        self._row_bounds = sorted({bound for bound in row_bounds if 0 < bound < max_rows})
        self.row_classes = [*self._row_bounds, max_rows]  # the most rows of each
        self._kernels: list[K] = kernels.kernels_for(self)

    @property
    def site(self) -> str:
        return f"{self.kind} {self.shape}"

    @abstractmethod
    def candidates(self, max_rows: int) -> list[Candidate[K]]:
        """For one class. The first is the default, and the last is plain torch.

        A name always means the same compiled kernel, so what is checked is what serves.
        """

    @abstractmethod
    def trials(self, max_rows: int) -> list[Trial[K]]:
        """For one class. The first is repeated most, so it must be quick."""

    def with_copied_weights(self) -> Self:
        """For timing its candidates on weights that are not in a cache."""
        return self

    def kernel(self, rows: int) -> K:
        return self._kernels[bisect.bisect_left(self._row_bounds, rows)]

    def trial_rows(self, max_rows: int) -> list[int]:
        """For an operation that has one class. Odd counts leave a kernel's last tile part full."""
        return [min(rows, max_rows) for rows in (5, 1021 if self.target.is_gpu else 37)]

    def noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """It leaves torch's own generator alone, which belongs to the user's program."""
        device = self.target.device
        generator = torch.Generator(device).manual_seed(sum(shape))
        return torch.randn(shape, generator=generator, device=device).to(dtype or self.target.dtype)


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
