"""The small layers that every decoder is made of."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.rowwise import RmsNorm, SiluGate
from dllm_backend.models.weights import Weights

Activation = Callable[[Tensor], Tensor]


def gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate).mul_(up)


class GatedMlp:
    """With a norm, it computes x + mlp(norm(x)) in place. The linear layers fuse what they can."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        hidden: int,
        size: int,
        *,
        bias: bool = False,
        activation: Activation = F.silu,
        norm: RmsNorm | None = None,
    ) -> None:
        gate = SiluGate(weights.kernels, size) if activation is F.silu else None
        self._activation, self._adds = None if gate else activation, norm is not None
        parts = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self._gate_up = weights.linear(parts, hidden, bias=bias, neighbours=Neighbours(norm, gate))
        self._down = weights.linear(
            {f"{name}.down_proj": hidden}, size, bias=bias, neighbours=Neighbours(adds=self._adds)
        )

    def __call__(self, x: Tensor) -> Tensor:
        inner = self._gate_up(x)
        if self._activation:
            inner = gated(inner, self._activation)
        return self._down(inner, x if self._adds else None)


def rms_norm(weights: Weights, name: str, size: int, eps: float) -> RmsNorm:
    return RmsNorm(weights.kernels, weights.tensor(f"{name}.weight", size), eps)
