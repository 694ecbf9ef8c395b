"""One matrix of each of a layer's experts, as the device's kernels need them."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dllm_backend.kernels.linear import Linear, SideBySide, make_expert
from dllm_backend.kernels.linear.base import PlainMatmul
from dllm_backend.kernels.linear.cpu import PackedLinear
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    copy_rows,
    dequantize,
    describe,
    join_rows,
    stack,
    tensors_of,
)
from dllm_backend.kernels.linear.rounding import Converter
from dllm_backend.kernels.selection import Kernels

Parts = Sequence[Matrix]  # an expert's [out, in] matrices to fuse, in the checkpoint's own type


class SeparateMatrices:
    """A layer for each expert, since a CPU's kernels pack each matrix by itself."""

    def __init__(self, kernels: Kernels, experts: Iterable[Parts]) -> None:
        self._layers: list[Linear | SideBySide] = []
        shapes, spare = set(), None
        for parts in experts:
            joined = _join(parts, spare)
            own = [make_expert(kernels, part) for part in (parts if joined is None else [joined])]
            self._layers.append(SideBySide(own, list(map(len, parts))) if own[1:] else own[0])
            shapes.add(" beside ".join(layer.shape for layer in own))
            spare = joined if own[0].packed else None  # which has made a copy
        self._description = " or ".join(sorted(shapes))

    def __str__(self) -> str:
        return self._description

    def packed(self) -> list[PackedLinear] | None:
        """None unless each is one C kernel's."""
        found = [own.packed for own in self._layers if isinstance(own, Linear) and own.packed]
        return found if len(found) == len(self._layers) else None

    def matmul(self, expert: int) -> Callable[[Tensor], Tensor]:
        return self._layers[expert]

    def load(self, expert: int, first: int, rows: Matrix) -> None:
        self._layers[expert].load(first, rows)

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self._layers for tensor in layer.tensors()]


def _join(parts: Parts, spare: Matrix | None) -> Matrix | None:
    """Into the last expert's memory if it can, since faulting in more takes longer than a copy."""
    if len(parts) > 1 and isinstance(spare, Tensor):
        plain = [own for own in parts if isinstance(own, Tensor) and own.dtype == spare.dtype]
        if len(plain) == len(parts):
            return torch.cat(plain, out=spare)
    return join_rows(parts)


class StackedMatrices:
    """All in one tensor, for a GPU's kernels. Parts whose formats differ get a stack each."""

    def __init__(self, kernels: Kernels, experts: Iterable[Parts]) -> None:
        self._dtype, self._convert = kernels.target.dtype, Converter(kernels)
        converted = [[self._convert(part) for part in parts] for parts in experts]
        fused = [matrix for parts in converted if (matrix := join_rows(parts)) is not None]
        sides = [fused] if len(fused) == len(converted) else list(zip(*converted, strict=True))
        del converted
        self.stacks = [self._stack(side) for side in sides]

    def __str__(self) -> str:
        return " beside ".join(map(describe, self.stacks))

    def matmul(self, expert: int) -> Callable[[Tensor], Tensor]:
        parts = [PlainMatmul(own[expert], None) for own in self.stacks]
        return lambda x: torch.cat([part(x) for part in parts], 1)

    def load(self, expert: int, first: int, rows: Matrix) -> None:
        starts = accumulate((own.shape[-2] for own in self.stacks), initial=0)
        start, own = [p for p in zip(starts, self.stacks, strict=False) if p[0] <= first][-1]
        copy_rows(own[expert], first - start, self._convert.like(rows, own[expert]))

    def tensors(self) -> list[Tensor]:
        return [tensor for own in self.stacks for tensor in tensors_of(own)]

    def _stack(self, matrices: Sequence[Matrix]) -> Matrix:
        """One kernel reads one format, so experts that differ in theirs are dequantized."""
        dense = (dequantize(own).to(self._dtype) for own in matrices)
        return stack(matrices) or torch.stack(list(dense))


ExpertMatrices = SeparateMatrices | StackedMatrices


def make_matrices(kernels: Kernels, experts: Iterable[Parts]) -> ExpertMatrices:
    if kernels.target.is_gpu:
        return StackedMatrices(kernels, experts)
    return SeparateMatrices(kernels, experts)
