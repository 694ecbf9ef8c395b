"""RMS normalization."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def make_rms_norm(weight: Tensor, eps: float) -> Callable[..., Tensor]:
    """Returns norm(x, out=None), over the last axis. `weight` broadcasts against x."""
    size = weight.shape[-1]
    if not weight.is_cpu or weight.dtype != torch.float32:

        def fused(x: Tensor, out: Tensor | None = None) -> Tensor:
            if weight.ndim == 1 and out is None:
                return F.rms_norm(x, [size], weight, eps)
            return torch.mul(F.rms_norm(x, [size], eps=eps), weight, out=out)

        return fused

    # On a CPU F.rms_norm is a dozen operators, and a small pass pays for each one.
    floor, scale = torch.tensor((size * eps) ** 0.5), weight * size**0.5

    def in_four_steps(x: Tensor, out: Tensor | None = None) -> Tensor:
        length = torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor)
        return torch.div(x, length, out=out).mul_(scale)

    return in_four_steps
