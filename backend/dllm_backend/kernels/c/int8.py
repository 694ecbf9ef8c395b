"""Packs weights for int8.c, and calls it."""

from collections.abc import Callable
from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.c.library import constant


def product(
    c: CDLL, weight: Tensor, steps: Tensor, least_peak: float
) -> Callable[[Tensor], Tensor]:
    """weight: [out, in], int8; steps: [out], float32, what one unit of each output's weights is."""
    (outputs, size), panel, tile = weight.shape, constant(c, "panel"), constant(c, "int8_tile")
    # The padding is zeros, so whatever the scratch holds beside a row adds nothing.
    padded = F.pad(weight, (0, size % 2, 0, -outputs % panel))
    width = padded.shape[1]
    panels = padded.view(-1, panel, width // 2, 2).transpose(1, 2).contiguous()

    def multiply(x: Tensor) -> Tensor:
        x, (rows, given) = x.contiguous(), x.shape
        assert given == size and x.dtype is torch.float32
        out = x.new_empty(rows, outputs)
        scratch = x.new_empty(rows + -rows % tile, width, dtype=torch.int16)
        addresses = (tensor.data_ptr() for tensor in (x, scratch, panels, steps, out))
        c.int8_product(*addresses, rows, size, outputs, least_peak)
        return out

    return multiply
