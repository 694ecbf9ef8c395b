"""A quantized matrix whose codes are as a tool packed them. A rank unpacks only its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.linear.input_map import InputMap
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    QuantizedWeight,
    pack_nibbles,
    stack,
    unpack_nibbles,
)


class PackedCodes(NamedTuple):
    stored: Tensor  # [outputs / down, inputs / across]. It may be a view of the file.
    down: int  # the outputs that one element holds
    across: int  # and the inputs
    unpack: Callable[[Tensor], Tensor]  # a piece of `stored` -> codes as in QuantizedWeight

    @property
    def outputs(self) -> int:
        return len(self.stored) * self.down

    def outline(self, bits: int) -> Tensor:
        width = -(-self.stored.shape[1] * self.across * bits // 8)
        return torch.empty(self.outputs, width, dtype=torch.uint8, device="meta")

    def read(self, outputs: range, inputs: range) -> Tensor:
        """The inputs start at a multiple of 8."""
        rows = slice(outputs.start // self.down, -(-outputs.stop // self.down))
        columns = slice(inputs.start // self.across, -(-inputs.stop // self.across))
        return self.unpack(self.stored[rows, columns])[outputs.start % self.down :][: len(outputs)]


@dataclass(frozen=True, slots=True)
class UnreadMatrix:
    outline: QuantizedWeight  # with its scales, and with codes that hold no memory
    codes: PackedCodes
    input_map: InputMap | None

    def read(self) -> QuantizedWeight:
        return self[:]

    def __getitem__(self, rows: slice) -> QuantizedWeight:
        """Its columns are in the order of the input map."""
        outline = self.outline
        codes = self.codes.read(range(len(outline))[rows], range(outline.inputs))
        if self.input_map and (order := self.input_map.order) is not None:
            is_nibbles = outline.code.bits == 4
            codes = pack_nibbles(unpack_nibbles(codes)[:, order]) if is_nibbles else codes[:, order]
        return replace(outline[rows], codes=codes)

    def columns(self, start: int, end: int) -> Matrix:
        """With an input map they are dequantized, since they may belong to any of the groups."""
        outline, own = self.outline, self.outline.columns(start, end)
        codes = self.codes.read(range(len(outline)), range(start, end))[:, : own.codes.shape[1]]
        if not self.input_map:
            return replace(own, codes=codes)
        order, input_scales = self.input_map.order, self.input_map.scales
        places = torch.arange(outline.inputs) if order is None else order.argsort()
        groups = places[start:end] // outline.group
        zeros = None if outline.zeros is None else outline.zeros[:, groups]
        by_column = replace(
            own, group=1, codes=codes, scales=outline.scales[:, groups], zeros=zeros
        )
        values = by_column.dequantize()
        return values if input_scales is None else values * input_scales[start:end]


class UnreadStack:
    """A layer's experts, stored as one tensor."""

    input_map = None

    def __init__(self, experts: Sequence[UnreadMatrix]) -> None:
        self._experts = experts
        self.outline = _stacked([expert.outline for expert in experts])

    def read(self) -> QuantizedWeight:
        return _stacked([expert.read() for expert in self._experts])

    def __getitem__(self, expert: int) -> UnreadMatrix:
        return self._experts[expert]


def _stacked(experts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    whole = stack(experts)
    assert whole is not None
    return whole


Unread = UnreadMatrix | UnreadStack
