"""The linear layers of a mixture: each expert's matrix times the rows that were routed to it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from dllm_backend.kernels.linear import Linear, convert, convert_like, make_fused
from dllm_backend.kernels.linear.base import PlainMatmul, Unfused
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    copy_rows,
    dequantize,
    describe,
    join_rows,
    stack,
)
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

# ([routes, in] sorted by expert, [experts] routes of each) -> [routes, out]
GroupedMatmul = Callable[[Tensor, Tensor], Tensor]

ROUTES_PER_EXPERT = 2, 16, 32, 64  # on average: the bounds of the classes
GROUPED_CARDS = 9, 10  # the generations on which torch's grouped matmul does not wait for the host


class StackedExperts(Operation[GroupedMatmul]):
    """All of a layer's experts as one tensor, so that one kernel can multiply them."""

    kind = "experts"

    def __init__(self, kernels: Kernels, weights: Matrix, top_k: int) -> None:
        self._weights, self._top_k, self._experts = weights, top_k, len(weights)
        bounds = [routes * self._experts // top_k for routes in ROUTES_PER_EXPERT]
        super().__init__(kernels, f"{top_k} of {self._experts}, {describe(weights)}", bounds)

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return self.kernel(x.shape[0] // self._top_k)(x, counts)

    def load(self, expert: int, first: int, rows: Matrix) -> None:
        held = self._weights[expert]
        copy_rows(
            held, first, convert_like(rows, held, self.target.device, self.target.quantization)
        )

    def candidates(self, max_rows: int) -> list[Candidate[GroupedMatmul]]:
        target, weights = self.target, self._weights
        found: list[Candidate[GroupedMatmul]] = []
        if target.has_triton:
            from dllm_backend.kernels.cuda import matmul

            for tile in matmul.tiles_for(-(-max_rows * self._top_k // self._experts), target.dtype):
                found.append(Candidate.of(f"tiled {tile}", partial(matmul.grouped, weights, tile)))
        is_aligned = all(size % 8 == 0 for size in weights.shape[-2:])
        is_bfloat16 = isinstance(weights, Tensor) and weights.dtype == torch.bfloat16
        if is_bfloat16 and is_aligned and target.capability[0] in GROUPED_CARDS:
            found.append(Candidate.of("torch-grouped", partial(torch_grouped, weights)))
        return [*found, Candidate(PLAIN, partial(_plain, weights), can_be_captured=False)]

    def trials(self, max_rows: int) -> list[Trial[GroupedMatmul]]:
        scores = self.noise(max_rows, self._experts, dtype=torch.float32)
        # Real routers have favourites, so some experts fill several tiles and some get no row.
        scores += torch.linspace(0, 2, self._experts, device=scores.device)
        counts = scores.topk(self._top_k).indices.flatten().bincount(minlength=self._experts)
        x = self.noise(max_rows * self._top_k, self._weights.shape[-1])
        reference = _plain(self._weights)
        return [Trial(lambda kernel: [kernel(x, counts)], lambda: [reference(x.float(), counts)])]


class SeparateExperts:
    """A layer for each expert, since a CPU's kernels pack each matrix by itself."""

    def __init__(self, layers: Sequence[Linear | Unfused]) -> None:
        self._layers = layers

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return _one_by_one(self._layers, x, counts)

    def load(self, expert: int, first: int, rows: Matrix) -> None:
        self._layers[expert].load(first, rows)


class StacksSideBySide:
    """A stack for each part of a fused layer whose parts differ in their formats."""

    def __init__(self, stacks: Sequence[StackedExperts], sizes: Iterable[int]) -> None:
        self._stacks = dict(zip(accumulate(sizes, initial=0), stacks, strict=False))  # by first row

    def __call__(self, x: Tensor, counts: Tensor) -> Tensor:
        return torch.cat([own(x, counts) for own in self._stacks.values()], 1)

    def load(self, expert: int, first: int, rows: Matrix) -> None:
        self._stacks[first].load(expert, 0, rows)


ExpertLayers = StackedExperts | SeparateExperts | StacksSideBySide


def make_experts(kernels: Kernels, experts: Iterable[Sequence[Matrix]], top_k: int) -> ExpertLayers:
    """Each expert brings the [out, in] matrices to fuse, in the checkpoint's own type."""
    if not kernels.target.is_gpu:
        return SeparateExperts([make_fused(kernels, parts) for parts in experts])
    converted = [[convert(part, kernels.target) for part in parts] for parts in experts]
    fused = [matrix for parts in converted if (matrix := join_rows(parts)) is not None]
    if len(fused) == len(converted):
        del converted
        return _stacked(kernels, fused, top_k)
    sides = [_stacked(kernels, part, top_k) for part in zip(*converted, strict=True)]
    return StacksSideBySide(sides, map(len, converted[0]))


def torch_grouped(weights: Matrix, x: Tensor, counts: Tensor) -> Tensor:
    assert isinstance(weights, Tensor)
    return torch._grouped_mm(x, weights.mT, counts.cumsum(0, dtype=torch.int32))


def _stacked(kernels: Kernels, weights: Sequence[Matrix], top_k: int) -> StackedExperts:
    """One kernel reads one format, so experts that differ in theirs are dequantized."""
    if quantized := stack(weights):
        return StackedExperts(kernels, quantized, top_k)
    dense = torch.stack([dequantize(weight).to(kernels.target.dtype) for weight in weights])
    return StackedExperts(kernels, dense, top_k)


def _plain(weights: Matrix) -> GroupedMatmul:
    return partial(_one_by_one, [PlainMatmul(weights[i], None) for i in range(len(weights))])


def _one_by_one(experts: Sequence[Callable[[Tensor], Tensor]], x: Tensor, counts: Tensor) -> Tensor:
    """A call for each expert that has rows. On a GPU it waits for the counts."""
    (busy,) = counts.nonzero(as_tuple=True)
    groups = zip(busy.tolist(), x.split(counts[busy].tolist()), strict=True)
    return torch.cat([experts[expert](rows) for expert, rows in groups])
