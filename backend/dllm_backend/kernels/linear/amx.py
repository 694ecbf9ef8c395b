"""The bfloat16 and int8 layers for a processor with Intel's matrix unit, AMX.

int4 gains little from it, since the sums must leave the unit to be scaled after every group.
"""

from ctypes import CDLL

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cpu.library import constant
from dllm_backend.kernels.linear.base import Matmul
from dllm_backend.kernels.linear.cpu import ExactLinear
from dllm_backend.kernels.linear.quantized import INT8, QuantizedWeight
from dllm_backend.kernels.linear.rounding import MIN_PEAK

TILE_ROWS, TILE_BYTES = 16, 64
PANEL = 2, 16  # tiles side by side, and the outputs of each


class AmxBfloat16Linear(ExactLinear):
    """The unit reads a value below 1e-38 as 0."""

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(c, weight, bias)
        self._by_output = _in_tiles(weight)

    def weight_rows(self, outputs: Tensor) -> Tensor:
        rows = self._by_output[np.unravel_index(outputs.numpy(), self._by_output.shape[:3])]
        return rows.flatten(1)[:, : self._inputs]

    def _run(self, x: Tensor, out: Tensor, adds: bool) -> None:
        tensors = x, _scratch(self._c, x, bytes_each=6), self._by_output, out
        self._c.amx_bfloat16_matmul(*map(Tensor.data_ptr, tensors), *x.shape, self._outputs, adds)


class AmxInt8Linear(Matmul):
    """Gives Int8Linear's very results."""

    def __init__(self, c: CDLL, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._c, self._bias, (self._outputs, self._inputs) = c, bias, weight.shape
        self._steps = weight.scales[:, 0] * weight.row_scales
        self._tiles = _in_tiles((weight.codes[:, : self._inputs] ^ INT8.middle).view(torch.int8))

    def __call__(self, x: Tensor) -> Tensor:
        assert x.shape[1] == self._inputs and x.dtype is torch.float32
        out = x.new_empty(len(x), self._outputs)
        tensors = x.contiguous(), _scratch(self._c, x, bytes_each=2), self._tiles, self._steps, out
        self._c.amx_int8_matmul(*map(Tensor.data_ptr, tensors), *x.shape, self._outputs, MIN_PEAK)
        return out if self._bias is None else out.add_(self._bias)


def _in_tiles(weight: Tensor) -> Tensor:
    """[out, in] -> [panels, *PANEL, steps, TILE_ROWS, word], a view of memory in amx.c's order."""
    word, (sides, lanes), (outputs, inputs) = 4 // weight.element_size(), PANEL, weight.shape
    if missing := -inputs % (TILE_ROWS * word):
        weight = F.pad(weight, (0, missing))
    panels, steps = -(-outputs // (sides * lanes)), weight.shape[1] // (TILE_ROWS * word)
    tiles = weight.new_empty(panels, steps, sides, TILE_ROWS, lanes, word).permute(0, 2, 4, 1, 3, 5)
    # Only the last panel is padded: a padded copy of a head would set the peak of memory.
    whole, last = weight.tensor_split([(panels - 1) * sides * lanes])
    last = F.pad(last, (0, 0, 0, sides * lanes - len(last)))
    for own, part in ((tiles[:-1], whole), (tiles[-1:], last)):
        own.view(torch.int32).copy_(part.reshape(own.shape).view(torch.int32))
    return tiles


def _scratch(c: CDLL, x: Tensor, bytes_each: int) -> Tensor:
    """With room for the rows and inputs that fill up the last tiles."""
    rows = min(len(x), constant(c, "cached_rows")) + TILE_ROWS
    return torch.empty(rows * (x.shape[1] + TILE_BYTES) * bytes_each, dtype=torch.uint8)
