"""A weight's shape, and how tensor-parallel ranks divide it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from dllm_backend.kernels.linear.input_map import InputMap
from dllm_backend.kernels.linear.quantized import Matrix, QuantizedWeight, join_rows, stack

OUTPUTS, INPUTS = -2, -1  # a matrix's axes
FEATURE_UNIT = 8  # quantized inputs can only be cut at its multiples

Writer = Callable[[Matrix], object]


class Section(NamedTuple):
    """A run of a layer's outputs or inputs: so many heads of one size, or plain features."""

    units: int
    head_size: int = 0

    @property
    def size(self) -> int:
        return self.units * (self.head_size or 1)

    def of_rank(self, rank: int, ranks: int) -> range:
        """With fewer heads than ranks, several ranks get the same one."""
        count, unit = self
        if not unit:
            unit = FEATURE_UNIT if count >= FEATURE_UNIT * ranks else 1
            count = -(-count // unit)
        elif count % ranks and ranks % count:
            raise ValueError(f"{ranks} ranks can't divide {count} heads evenly")
        start = rank * count // ranks
        end = max(start + 1, (rank + 1) * count // ranks)
        return range(start * unit, min(end * unit, self.size))


@dataclass(slots=True)
class NamedWeight:
    shape: tuple[int, ...]  # of the whole
    axis: int = INPUTS  # that the sections lie along
    sections: Sequence[Section] = ()  # with none, every rank has all of it
    quantized_as: QuantizedWeight | None = None  # its format in the checkpoint, with no values
    input_map: InputMap | None = None  # that its layer applies
    writers: list[Writer] = field(default_factory=list)  # each takes this rank's slice

    def slice_shape(self, rank: int, ranks: int) -> list[int]:
        shape = list(self.shape)
        if self.sections:
            shape[self.axis] = sum(len(own.of_rank(rank, ranks)) for own in self.sections)
        return shape

    def slice(self, whole: Any, rank: int, ranks: int) -> Matrix:
        """Of a Matrix, or of an Unread one. It may be a view. Raises ValueError."""
        if ranks == 1 or not self.sections:
            return whole  # type: ignore[no-any-return]
        is_quantized = not isinstance(whole, Tensor)
        if is_quantized and len(self.shape) == 3:
            expert = NamedWeight(self.shape[1:], self.axis, self.sections)
            stacked = stack([expert.slice(whole[i], rank, ranks) for i in range(self.shape[0])])
            assert stacked is not None
            return stacked
        parts: list[Matrix] = []
        offsets = accumulate((section.size for section in self.sections), initial=0)
        for section, offset in zip(self.sections, offsets, strict=False):
            own = section.of_rank(rank, ranks)
            start, end = offset + own.start, offset + own.stop
            if is_quantized and self.axis == INPUTS:
                parts.append(whole.columns(start, end))
            elif before := [slice(None)] * (len(self.shape) + self.axis):
                parts.append(whole[(*before, slice(start, end))])
            else:
                parts.append(whole[start:end])
        joined = join_rows(parts, self.axis)
        assert joined is not None
        return joined
