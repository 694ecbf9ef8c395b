"""LoRA's arithmetic: each row of a pass gets its own adapter's product, added to a layer's."""

from collections.abc import Callable, Sequence
from ctypes import CDLL
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels


class Factors:
    """One layer's, for every slot. They are written in place, so graphs stay valid.

    A fused layer has a part for each stored layer. Whatever an adapter does not fill is zeros.
    """

    def __init__(
        self, sizes: Sequence[int], inputs: int, slots: int, rank: int, like: Tensor
    ) -> None:
        self.sizes = list(sizes)
        self.down = like.new_zeros(len(sizes), slots, rank, inputs)
        self.up = like.new_zeros(slots, rank, sum(sizes))
        # These two are on the host.
        self.bounds = torch.tensor([*accumulate(sizes, initial=0)])
        self.ranks = torch.zeros(len(sizes), slots, dtype=torch.long)

    def write(self, part: int, slot: int, down: Tensor, up: Tensor) -> None:
        """down: [rank, in]. up: [out, rank]."""
        self.ranks[part, slot] = rank = len(down)
        self.down[part, slot, :rank] = down
        self.up[slot, :rank].split(self.sizes, 1)[part].copy_(up.T)

    def clear(self, slot: int) -> None:
        for own in (self.ranks[:, slot], self.down[:, slot], self.up[slot]):
            own.zero_()


@dataclass(frozen=True)
class RowSlots:
    chosen: Tensor  # [rows]: each row's slot, or a negative number for none
    slots: int

    @cached_property
    def is_other(self) -> Tensor:
        """bool [rows, 1, slots, 1]."""
        numbers = torch.arange(self.slots, device=self.chosen.device)
        return self.chosen[:, None, None, None] != numbers[:, None]


LowRankKernel = Callable[[Tensor, Tensor, RowSlots, Factors], None]


class AddLowRank(Operation[LowRankKernel]):
    kind = "adapters"
    is_tuned = False

    def __init__(self, kernels: Kernels) -> None:
        target = kernels.target
        dtype = target.dtype if target.is_gpu else torch.float32
        self.like = torch.empty(0, dtype=dtype, device=target.device)  # as the factors are held
        super().__init__(kernels, "any rank")

    def __call__(self, out: Tensor, x: Tensor, rows: RowSlots, factors: Factors) -> None:
        if out.dtype is x.dtype is self.like.dtype:
            self._kernels[0](out, x, rows, factors)
        else:
            product = self.like.new_zeros(out.shape)
            self._kernels[0](product, x.to(self.like.dtype), rows, factors)
            out.add_(product)

    def candidates(self, max_rows: int) -> list[Candidate[LowRankKernel]]:
        plain = Candidate[LowRankKernel].of(PLAIN, plain_add_low_rank)
        return [Candidate.of("C", partial(_in_c, c)), plain] if (c := self.target.c) else [plain]

    def trials(self, max_rows: int) -> list[Trial[LowRankKernel]]:
        noise, sizes, inputs = partial(self.noise, dtype=self.like.dtype), [70, 37], 43
        factors = Factors(sizes, inputs, 3, 8, self.like)
        for part, slot, rank in ((0, 0, 8), (1, 0, 3), (1, 1, 5), (0, 2, 1)):
            factors.write(part, slot, noise(rank, inputs), noise(sizes[part], rank))
        chosen = torch.tensor([0] * 7 + [-1, 2] + [1] * 4 + [-2, 0] * 90, device=self.like.device)
        x, start = noise(len(chosen), inputs), noise(len(chosen), sum(sizes))

        def run(kernel: LowRankKernel) -> list[Tensor]:
            kernel(out := start.clone(), x, RowSlots(chosen, 3), factors)
            return [out]

        return [Trial(run, lambda: run(plain_add_low_rank))]


def plain_add_low_rank(out: Tensor, x: Tensor, rows: RowSlots, factors: Factors) -> None:
    """Every row goes through every slot, and keeps its own. So no shape depends on the rows."""
    inner = (x @ factors.down.flatten(0, 2).T).unflatten(1, factors.down.shape[:3])
    parts = inner.masked_fill_(rows.is_other, 0).flatten(2).unbind(1)
    ups = factors.up.flatten(0, 1).split(factors.sizes, 1)
    for own, part, up in zip(out.split(factors.sizes, 1), parts, ups, strict=True):
        own.addmm_(part, up)


def _in_c(c: CDLL, out: Tensor, x: Tensor, rows: RowSlots, factors: Factors) -> None:
    x, chosen, down, up = x.contiguous(), rows.chosen.contiguous(), factors.down, factors.up
    count = len(chosen)
    assert x.shape == (count, down.shape[3]) and out.shape == (count, up.shape[2])
    assert out.is_contiguous() and out.dtype is x.dtype is torch.float32
    tensors = x, out, chosen, down, up, factors.bounds, factors.ranks
    c.add_low_rank(*map(Tensor.data_ptr, tensors), count, *down.shape)
