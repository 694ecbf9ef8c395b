"""Adding a layer's outputs to the residual stream, with the norms that stand around the sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.rowwise import RmsNorm, RowKernel
from dllm_backend.kernels.selection import Kernels

PartsKernel = Callable[[Tensor, Tensor], None]
SandwichKernel = Callable[[Tensor, Tensor], Sequence[Tensor]]
BranchesKernel = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class AddParts(Operation[PartsKernel]):
    """x += the sum of its parts, [rows, parts, size], as experts give them."""

    kind = "residual"

    def __init__(self, kernels: Kernels, size: int, parts: int) -> None:
        self._size, self._parts = size, parts
        super().__init__(kernels, f"{size}, {parts} parts")

    def __call__(self, x: Tensor, parts: Tensor) -> None:
        self._kernels[0](x, parts)

    def candidates(self, max_rows: int) -> list[Candidate[PartsKernel]]:
        plain = Candidate[PartsKernel].of(PLAIN, plain_add_parts)
        if not self.target.has_triton:
            return [plain]
        from dllm_backend.kernels.cuda import residual

        return [Candidate.of("Triton parts", residual.add_parts_), plain]

    def trials(self, max_rows: int) -> list[Trial[PartsKernel]]:
        return [self._trial(rows) for rows in self.trial_rows(max_rows)]

    def _trial(self, rows: int) -> Trial[PartsKernel]:
        x, parts = self.noise(rows, self._size), self.noise(rows, self._parts, self._size)

        def run(kernel: PartsKernel) -> list[Tensor]:
            kernel(out := x.clone(), parts)
            return [out]

        return Trial(run, lambda: [x.float() + parts.float().sum(1)])


class Sandwich(Operation[SandwichKernel]):
    """x += after(y). Then it returns x under each of the norms that the next branches read."""

    kind = "residual"

    def __init__(self, kernels: Kernels, after: RmsNorm, before: Sequence[RmsNorm]) -> None:
        self._norms = [after, *before]
        super().__init__(kernels, f"{len(after.weight)}, between 1 and {len(before)} norms")

    def __call__(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        return self._kernels[0](x, y)

    def candidates(self, max_rows: int) -> list[Candidate[SandwichKernel]]:
        plain = Candidate[SandwichKernel].of(PLAIN, partial(plain_sandwich, self._norms))
        if not self.target.has_triton:
            return [plain]
        from dllm_backend.kernels.cuda import residual

        gains, eps = [norm.weight for norm in self._norms], self._norms[0].eps
        return [Candidate.of("Triton sandwich", partial(residual.sandwich, gains, eps)), plain]

    def trials(self, max_rows: int) -> list[Trial[SandwichKernel]]:
        return [self._trial(rows) for rows in self.trial_rows(max_rows)]

    def _trial(self, rows: int) -> Trial[SandwichKernel]:
        x, y = self.noise(2, rows, len(self._norms[0].weight))
        exact = partial(plain_sandwich, [norm.reference for norm in self._norms])

        def run(kernel: SandwichKernel, x: Tensor, y: Tensor) -> list[Tensor]:
            return [*kernel(out := x.clone(), y), out]

        return Trial(lambda kernel: run(kernel, x, y), lambda: run(exact, x.float(), y.float()))


class BranchScales(NamedTuple):
    """[1] each."""

    canvas: Tensor
    context: Tensor


class JoinBranches(Operation[BranchesKernel]):
    """Ends a layer of DiffusionGemma's, whose dense MLP and experts run side by side."""

    kind = "residual"

    def __init__(
        self, kernels: Kernels, norms: Sequence[RmsNorm], scales: BranchScales, parts: int
    ) -> None:
        """The norms are those of the dense branch, of the experts and of their sum."""
        self._norms, self._scales, self._parts = norms, scales, parts
        super().__init__(kernels, f"{len(norms[0].weight)}, a branch and {parts} parts")

    def __call__(self, x: Tensor, dense: Tensor, parts: Tensor, in_canvas: Tensor) -> None:
        self._kernels[0](x, dense, parts, in_canvas)

    def candidates(self, max_rows: int) -> list[Candidate[BranchesKernel]]:
        plain = Candidate[BranchesKernel].of(PLAIN, partial(plain_join, self._norms, self._scales))
        if not self.target.has_triton:
            return [plain]
        from dllm_backend.kernels.cuda import residual

        gains, eps = [norm.weight for norm in self._norms], self._norms[0].eps
        kernel = partial(residual.join_branches_, gains, eps, list(self._scales))
        return [Candidate.of("Triton branches", kernel), plain]

    def trials(self, max_rows: int) -> list[Trial[BranchesKernel]]:
        return [self._trial(rows) for rows in self.trial_rows(max_rows)]

    def _trial(self, rows: int) -> Trial[BranchesKernel]:
        size = len(self._norms[0].weight)
        inputs = *self.noise(2, rows, size), self.noise(rows, self._parts + 1, size)[:, 1:].clone()
        in_canvas = self.noise(rows, 1) > 0
        exact = partial(plain_join, [norm.reference for norm in self._norms], self._scales)

        def run(kernel: BranchesKernel, x: Tensor, dense: Tensor, parts: Tensor) -> list[Tensor]:
            kernel(out := x.clone(), dense, parts, in_canvas)
            return [out]

        return Trial(
            lambda kernel: run(kernel, *inputs), lambda: run(exact, *map(Tensor.float, inputs))
        )


def plain_add_parts(x: Tensor, parts: Tensor) -> None:
    x.add_(parts.sum(1))


def plain_sandwich(norms: Sequence[RowKernel], x: Tensor, y: Tensor) -> list[Tensor]:
    x.add_(norms[0](y))
    return [norm(x) for norm in norms[1:]]


def plain_join(
    norms: Sequence[RowKernel],
    scales: BranchScales,
    x: Tensor,
    dense: Tensor,
    parts: Tensor,
    in_canvas: Tensor,
) -> None:
    after_dense, after_experts, after_both = norms
    x.add_(after_both(after_dense(dense) + after_experts(parts.sum(1))))
    x.mul_(torch.where(in_canvas, *scales))
