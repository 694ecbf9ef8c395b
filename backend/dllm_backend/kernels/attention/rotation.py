"""The rotary embedding of one pass's rows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Rotation:
    """Element i of a head is paired with i + pairs."""

    cos: Tensor  # float32 [rows, pairs]
    sin: Tensor
    query_scale: Tensor | None = None  # [rows, 1, 1]

    def scale_(self, q: Tensor) -> Tensor:
        return q if self.query_scale is None else q.mul_(self.query_scale)


def plain_rotate_(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> None:
    """Normalizes each head of x, [rows, heads, size], if there is a weight, and turns it."""
    if weight is not None:
        torch.mul(F.rms_norm(x, x.shape[-1:], eps=eps), weight, out=x)
    cos, sin, turned = cos[:, None], sin[:, None], x[..., : 2 * cos.shape[1]]
    first, second = turned.chunk(2, -1)
    turned.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
