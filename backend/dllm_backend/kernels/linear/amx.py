"""The bfloat16 and int8 matmuls for a processor with Intel's matrix unit, AMX.

int4 gains little from it, since the sums must leave the unit to be scaled after every group.
"""

from ctypes import CDLL

import torch
from torch import Tensor

from dllm_backend.kernels.linear.cpu import ExactLinear, Int8Linear, Panels, scratch
from dllm_backend.kernels.linear.rounding import MIN_PEAK

TILE_ROWS, TILE_BYTES = 16, 64
PANEL_TILES, TILE_OUTPUTS = 2, 16


class AmxBfloat16Linear(ExactLinear):
    """The unit reads a value below 1e-38 as 0."""

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self._panels = tiled_panels(len(weight), row_bytes=2 * weight.shape[1])
        super().__init__(c, weight, bias)

    def weight_rows(self, outputs: Tensor) -> Tensor:
        return super().weight_rows(outputs)[:, : self._inputs]

    def _run(self, x: int, out: int, rows: int, adds: bool = False) -> None:
        room = scratch.reserve(6 * _padded_values(self._cached_rows, self._inputs))
        sizes = rows, self._inputs, self._outputs
        self._c.amx_bfloat16_matmul(x, room, self._panels.address, out, *sizes, adds)


class AmxInt8Linear(Int8Linear):
    """Gives its parent's very results."""

    def _allocate(self, c: CDLL, outputs: int, inputs: int) -> Panels:
        return tiled_panels(outputs, row_bytes=inputs)

    def _run(self, x: int, out: int, rows: int) -> None:
        room = scratch.reserve(2 * _padded_values(self._cached_rows, self._inputs))
        weights = self._panels.address, self._scales.data_ptr()
        self._c.amx_int8_matmul(x, room, *weights, out, rows, self._inputs, self._outputs, MIN_PEAK)


def tiled_panels(outputs: int, row_bytes: int) -> Panels:
    """In amx.c's order. A tile's row holds one 4-byte word of each of its outputs."""
    panels, steps = -(-outputs // (PANEL_TILES * TILE_OUTPUTS)), -(-row_bytes // TILE_BYTES)
    words = torch.empty(panels, steps, PANEL_TILES, TILE_ROWS, TILE_OUTPUTS, dtype=torch.int32)
    return Panels(words.permute(0, 2, 4, 1, 3), row_axes=3)


def _padded_values(rows: int, inputs: int) -> int:
    """With those that fill up the last tiles."""
    return (rows + TILE_ROWS) * (inputs + TILE_BYTES)
