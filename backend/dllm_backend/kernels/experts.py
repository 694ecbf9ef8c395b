"""The linear layers of a mixture: each expert's matrix times the rows that were routed to it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dllm_backend.kernels.choice import uses_triton
from dllm_backend.kernels.linear import Linear, Precision, make_fused
from dllm_backend.kernels.linear.quantized import Matrix, join_rows, stack, widen


class GroupedLinear(ABC):
    @abstractmethod
    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        """([rows, in] sorted by expert, [experts] rows of each) -> [rows, out]."""


class StackedLinear(GroupedLinear):
    """One kernel for all experts."""

    def __init__(self, weights: Matrix) -> None:
        self._weights = weights

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        from dllm_backend.kernels.triton.matmul import matmul
        from dllm_backend.kernels.triton.weights import operands

        out = x.new_empty(len(x), self._weights.shape[-2])
        matmul(x.contiguous(), *operands(self._weights), None, counts, out)
        return out


class JoinedGroupedLinear(GroupedLinear):
    def __init__(self, parts: Sequence[GroupedLinear]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([part(x, counts) for part in self._parts], 1)


class LoopedLinear(GroupedLinear):
    """A call for each expert that has rows."""

    def __init__(self, experts: Sequence[Linear]) -> None:
        self._experts = experts

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        (busy,) = counts.nonzero(as_tuple=True)
        groups = zip(busy.tolist(), x.split(counts[busy].tolist()), strict=True)
        return torch.cat([self._experts[expert](rows) for expert, rows in groups])


def make_grouped_linear(experts: Iterable[Sequence[Matrix]], precision: Precision) -> GroupedLinear:
    """Each expert brings the [out, in] matrices to fuse, in the checkpoint's own type."""
    if not uses_triton(precision.device):
        return LoopedLinear([make_fused(parts, None, precision) for parts in experts])
    converted = [list(map(precision.convert, parts)) for parts in experts]
    fused = [matrix for parts in converted if (matrix := join_rows(parts)) is not None]
    if len(fused) == len(converted):
        del converted
        return _stacked(fused, precision)
    return JoinedGroupedLinear([_stacked(part, precision) for part in zip(*converted, strict=True)])


def _stacked(weights: Sequence[Matrix], precision: Precision) -> GroupedLinear:
    """One kernel reads one format, so experts that differ in theirs are widened."""
    if narrow := stack(weights):
        return StackedLinear(narrow)
    return StackedLinear(torch.stack([widen(weight).to(precision.dtype) for weight in weights]))
