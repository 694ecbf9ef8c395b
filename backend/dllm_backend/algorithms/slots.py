"""Which slots of n canvases have a row of logits, and how to move values between the two."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class ScoredSlots(ABC):
    @abstractmethod
    def gather(self, values: Tensor) -> Tensor:
        """[n, width] or [n, 1] -> [rows]."""

    @abstractmethod
    def spread(self, values: Tensor) -> Tensor:
        """[rows, ...] -> [n, width, ...], with 0 in the slots whose scores are not wanted."""

    @abstractmethod
    def repeat(self, values: Tensor) -> Tensor:
        """[n, k] -> [rows, k]: each row gets its canvas's values."""

    def repeat_where_wanted(self, values: Tensor) -> Tensor:
        """The same, with 0 in the rows that nothing will read, so that they are not sampled."""
        return self.repeat(values)


class SomeSlots(ScoredSlots):
    """Only the slots that can still change. On a CPU, each row of logits costs time."""

    def __init__(self, indices: Tensor, shape: torch.Size) -> None:
        self._indices, self._shape = indices, shape  # [rows], into the flattened [n, width]

    @classmethod
    def where(cls, wanted: Tensor) -> "SomeSlots":
        return cls(torch.from_numpy(wanted.numpy().ravel().nonzero()[0]), wanted.shape)

    def gather(self, values: Tensor) -> Tensor:
        return values.expand(self._shape).take(self._indices)

    def spread(self, values: Tensor) -> Tensor:
        flat = values.new_zeros(self._shape.numel(), *values.shape[1:])
        return flat.index_copy_(0, self._indices, values).view(*self._shape, *values.shape[1:])

    def repeat(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._indices // self._shape[1])


class AllSlots(ScoredSlots):
    """Every slot, so that no shape depends on a value, and the step can be captured."""

    def __init__(self, wanted: Tensor) -> None:
        self._wanted = wanted  # bool [n, width]

    def gather(self, values: Tensor) -> Tensor:
        return values.expand_as(self._wanted).flatten()

    def spread(self, values: Tensor) -> Tensor:
        shape, trailing = self._wanted.shape, values.shape[1:]
        wanted = self._wanted.view(*shape, *[1] * len(trailing))
        return values.reshape(*shape, *trailing).where(wanted, values.new_zeros(()))

    def repeat(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self._wanted.shape[1], -1).flatten(0, 1)

    def repeat_where_wanted(self, values: Tensor) -> Tensor:
        return (values[:, None] * self._wanted[..., None]).flatten(0, 1)
