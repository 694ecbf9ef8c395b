"""RMS normalization."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.c import rowwise
from dllm_backend.kernels.choice import c_kernels


def make_rms_norm(weight: Tensor, eps: float) -> Callable[..., Tensor]:
    """Returns norm(x, out=None), over the last axis of x, which is [rows, *weight.shape]."""
    if c := c_kernels(weight):
        return partial(rowwise.rms_norm, c, weight.contiguous(), eps)
    size = weight.shape[-1]

    def norm(x: Tensor, out: Tensor | None = None) -> Tensor:
        if weight.ndim == 1 and out is None:
            return F.rms_norm(x, [size], weight, eps)
        return torch.mul(F.rms_norm(x, [size], eps=eps), weight, out=out)

    return norm
