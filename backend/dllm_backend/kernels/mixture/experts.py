"""A layer's experts: each a gated MLP, run on the rows that chose it."""

from collections.abc import Callable, Iterator
from ctypes import CDLL
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.cpu.calls import PackedExperts
from dllm_backend.kernels.linear.cuda import INPUTS_IN_FP8, may_round_to_fp8
from dllm_backend.kernels.mixture.matrices import ExpertMatrices, SeparateMatrices, StackedMatrices
from dllm_backend.kernels.mixture.router import Routes, group_by_expert
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.rowwise import Gate
from dllm_backend.kernels.selection import Kernels

# ([rows, hidden], its routes) -> [rows, parts, hidden], whose parts add up to the layer's output.
# On a GPU they are the experts' own, and the kernel that reads them next does the sum.
ExpertsKernel = Callable[[Tensor, Routes], Tensor]

ROUTES_PER_EXPERT = 2, 16, 32, 64  # on average: the bounds of a GPU's classes
GROUPED_CARDS = 9, 10  # the generations on which torch's grouped matmul does not wait for the host
# Between its matmuls a quantized expert rounds to integers, where a last digit can tip a step.
REQUANTIZED = 1e-2


class ExpertSizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


class Experts(Operation[ExpertsKernel]):
    kind = "experts"
    is_sliced = True

    def __init__(
        self,
        kernels: Kernels,
        sizes: ExpertSizes,
        gate_up: ExpertMatrices,
        gate: Gate,
        down: ExpertMatrices,
    ) -> None:
        self._sizes, self._gate_up, self._gate, self._down = sizes, gate_up, gate, down
        self.is_tuned = is_gpu = kernels.target.is_gpu
        bounds = [n * sizes.experts // sizes.top_k for n in ROUTES_PER_EXPERT] if is_gpu else []
        shape = f"{sizes.top_k} of {sizes.experts}: {gate_up}; {gate.activation}; {down}"
        super().__init__(kernels, shape, bounds)

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        return self.kernel(x.shape[0])(x, routes)

    def candidates(self, max_rows: int) -> list[Candidate[ExpertsKernel]]:
        gate_up, down = self._gate_up, self._down
        found: list[Candidate[ExpertsKernel]] = []
        if isinstance(gate_up, StackedMatrices) and isinstance(down, StackedMatrices):
            found += self._on_gpu(gate_up, down, max_rows)
        elif isinstance(gate_up, SeparateMatrices) and isinstance(down, SeparateMatrices):
            found += self._in_c(self.target.c, gate_up, down) if self.target.c else []
        plain = partial(self._one_by_one, self._gate)
        return [*found, Candidate.of(PLAIN, plain, can_be_captured=False)]

    def trials(self, max_rows: int) -> list[Trial[ExpertsKernel]]:
        counts = [max_rows] if self.target.is_gpu else [min(max_rows, rows) for rows in (2, 29)]
        return [self._trial(rows) for rows in counts]

    def _trial(self, rows: int) -> Trial[ExpertsKernel]:
        experts, top_k, hidden, _ = self._sizes
        scores = self.noise(rows, experts, dtype=torch.float32)
        # Real routers have favourites, so some experts fill several tiles and some get no row.
        scores += torch.linspace(0, 2, experts, device=scores.device)
        scores[:, -1] += 9 * (not self.target.is_gpu)
        best, chosen = scores.topk(top_k)
        routes = Routes(chosen, best.sigmoid(), group_by_expert(chosen, experts))
        x = self.noise(rows, hidden)
        # A CPU's matmuls have been checked one by one, and take only the model's type.
        exact = x.float() if self.target.is_gpu else x
        return Trial(
            lambda kernel: [kernel(x, routes).sum(1, dtype=torch.float32)],
            lambda: [self._one_by_one(self._gate.reference, exact, routes).float().sum(1)],
        )

    def _in_c(
        self, c: CDLL, gate_up: SeparateMatrices, down: SeparateMatrices
    ) -> Iterator[Candidate[ExpertsKernel]]:
        if (first := gate_up.packed()) and (second := down.packed()):
            matrices = [own.packed for own in first], [own.packed for own in second]
            room = max(own.scratch_bytes for own in first + second)
            run = PackedExperts(c, *matrices, self._sizes.top_k, self._gate.activation, room)

            def kernel(x: Tensor, routes: Routes) -> Tensor:
                return run(x, routes.chosen, routes.shares).to(x.dtype)[:, None]

            is_quantized = any(own.packed.row_scales for own in second)
            yield Candidate("C", lambda: kernel, REQUANTIZED * is_quantized)

    def _on_gpu(
        self, gate_up: StackedMatrices, down: StackedMatrices, max_rows: int
    ) -> Iterator[Candidate[ExpertsKernel]]:
        target, stacks = self.target, [*gate_up.stacks, *down.stacks]
        routes_per_expert = -(-max_rows * self._sizes.top_k // self._sizes.experts)
        if target.has_triton:
            from dllm_backend.kernels.cuda import experts

            build = partial(experts.TiledExperts, gate_up.stacks, self._gate, down.stacks[0])
            is_fp8 = all(may_round_to_fp8(own, target) for own in stacks)
            if is_fp8 and routes_per_expert > ROUTES_PER_EXPERT[0]:
                tile = experts.fp8_tile_for(routes_per_expert)
                rounding = partial(build, tile, rounds_to_fp8=True)
                yield Candidate(f"tiled-fp8 {tile}", rounding, INPUTS_IN_FP8)
            for tile in experts.tiles_for(routes_per_expert, target.dtype):
                yield Candidate(f"tiled {tile}", partial(build, tile))
        plain = [own for own in stacks if isinstance(own, Tensor) and own.dtype == torch.bfloat16]
        is_aligned = self._sizes.hidden % 8 == self._sizes.inner % 8 == 0
        if len(plain) == len(stacks) == 2 and is_aligned and target.capability[0] in GROUPED_CARDS:
            yield Candidate.of("torch-grouped", partial(self._grouped, plain[0], plain[1]))

    def _grouped(self, gate_up: Tensor, down: Tensor, x: Tensor, routes: Routes) -> Tensor:
        order = routes.chosen.flatten().argsort(stable=True)
        ends = routes.grouped(len(down)).counts.cumsum(0, dtype=torch.int32)
        inner = self._gate(torch._grouped_mm(x[order // self._sizes.top_k], gate_up.mT, ends))
        return _by_row(torch._grouped_mm(inner, down.mT, ends), order, routes)

    def _one_by_one(self, gate: Callable[[Tensor], Tensor], x: Tensor, routes: Routes) -> Tensor:
        """A call for each matrix that has rows. On a GPU it waits for the counts."""
        chosen, order = routes.chosen.flatten().sort(stable=True)
        busy, counts = chosen.unique_consecutive(return_counts=True)
        groups = x[order // self._sizes.top_k].split(counts.tolist())
        answers = [
            self._down.matmul(expert)(gate(self._gate_up.matmul(expert)(rows).to(x.dtype)))
            for expert, rows in zip(busy.tolist(), groups, strict=True)
        ]
        return _by_row(torch.cat(answers).to(x.dtype), order, routes)


def _by_row(answers: Tensor, order: Tensor, routes: Routes) -> Tensor:
    """From the order of the experts back to [rows, top_k, hidden], each times its share."""
    by_route = torch.empty_like(answers).index_copy_(0, order, answers)
    return by_route.view(*routes.shares.shape, -1).mul_(routes.shares[..., None])
