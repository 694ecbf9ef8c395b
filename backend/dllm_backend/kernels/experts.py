"""A mixture of experts: sorting rows by expert, the experts' matmuls, and mixing their outputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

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


class Routes(NamedTuple):
    """A row has a route to each of the k experts that it chose. They are sorted by expert."""

    counts: Tensor  # [experts]
    sources: Tensor  # [rows * k]: each route's row
    places: Tensor  # [rows, k]: where each choice stands among the routes


class RoutingKernels(NamedTuple):
    """Each writes its last arguments."""

    route: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    mix: Callable[[Tensor, Tensor, Tensor, Tensor], None]


class Routing(Operation[RoutingKernels]):
    kind = "routing"

    def __init__(self, kernels: Kernels, experts: int, top_k: int, hidden: int) -> None:
        self._experts, self._top_k, self._hidden = experts, top_k, hidden
        super().__init__(kernels, f"{top_k} of {experts} experts, {hidden} wide")

    def route(self, chosen: Tensor) -> Routes:
        """chosen: [rows, k]."""
        return _route(self._kernels[0], chosen, self._experts)

    def mix(self, answers: Tensor, places: Tensor, shares: Tensor) -> Tensor:
        """answers: [rows * k, hidden], by route. places and float32 shares: [rows, k]."""
        return _mix(self._kernels[0], answers, places, shares)

    def candidates(self, max_rows: int) -> list[Candidate[RoutingKernels]]:
        plain = Candidate.of(PLAIN, PLAIN_ROUTING)
        if not self.target.has_triton:
            return [plain]
        from dllm_backend.kernels.cuda import routing as in_triton

        return [Candidate.of("Triton", RoutingKernels(in_triton.route, in_triton.mix)), plain]

    def trials(self, max_rows: int) -> list[Trial[RoutingKernels]]:
        return [self._trial(rows) for rows in self.trial_rows(max_rows)]

    def _trial(self, rows: int) -> Trial[RoutingKernels]:
        shares, chosen = self.noise(rows, self._experts, dtype=torch.float32).topk(self._top_k)
        answers = self.noise(chosen.numel(), self._hidden)
        # Not the candidate's own places: wrong ones would have it read outside `answers`.
        expected = _route(PLAIN_ROUTING, chosen, self._experts)
        return Trial(
            lambda kernels: [
                *_route(kernels, chosen, self._experts),
                _mix(kernels, answers, expected.places, shares),
            ],
            lambda: [*expected, _mix(PLAIN_ROUTING, answers.float(), expected.places, shares)],
        )


def _route(kernels: RoutingKernels, chosen: Tensor, experts: int) -> Routes:
    shapes = [experts], [chosen.numel()], chosen.shape
    routes = Routes(*(chosen.new_empty(shape) for shape in shapes))
    kernels.route(chosen.contiguous(), *routes)
    return routes


def _mix(kernels: RoutingKernels, answers: Tensor, places: Tensor, shares: Tensor) -> Tensor:
    out = answers.new_empty(len(places), answers.shape[1])
    kernels.mix(answers, places, shares.contiguous(), out)
    return out


def plain_route(chosen: Tensor, counts: Tensor, sources: Tensor, places: Tensor) -> None:
    experts = chosen.flatten()
    order = experts.argsort(stable=True)
    counts.zero_().scatter_add_(0, experts, torch.ones_like(experts))  # bincount would wait
    torch.floor_divide(order, chosen.shape[1], out=sources)
    places.view(-1).scatter_(0, order, torch.arange(len(order), device=order.device))


def plain_mix(answers: Tensor, places: Tensor, shares: Tensor, out: Tensor) -> None:
    by_row = answers.index_select(0, places.flatten()).view(*places.shape, -1)
    torch.sum(by_row.mul_(shares[..., None].to(out.dtype)), 1, out=out)


PLAIN_ROUTING = RoutingKernels(plain_route, plain_mix)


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
        converted = convert_like(rows, held, self.target.device, self.target.quantization)
        copy_rows(held, first, converted)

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
