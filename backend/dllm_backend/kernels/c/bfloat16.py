"""Packs weights for bfloat16.c, and calls it."""

from collections.abc import Callable
from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.c.library import constant


def product(c: CDLL, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """weight: [out, in], bfloat16."""
    (outputs, size), lanes, panel = weight.shape, constant(c, "lanes"), constant(c, "panel")
    padded = F.pad(weight, (0, 0, 0, -outputs % panel)).view(
        -1, panel // lanes // 2, 2, lanes, size
    )
    panels = padded.permute(0, 4, 1, 3, 2).contiguous()

    def multiply(x: Tensor) -> Tensor:
        x, (rows, given) = x.contiguous(), x.shape
        assert given == size and x.dtype is torch.float32
        out = x.new_empty(rows, outputs)
        c.bfloat16_product(x.data_ptr(), panels.data_ptr(), out.data_ptr(), rows, size, outputs)
        return out

    return multiply
