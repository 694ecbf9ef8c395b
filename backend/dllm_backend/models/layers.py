"""The layers that decoders share: norms, gated MLPs and mixtures of them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.routing import Routing
from dllm_backend.kernels.rowwise import RmsNorm, SiluGate
from dllm_backend.models.weights import Section, Weights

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
        self._activation = None if gate else activation
        self._adds = norm is not None
        inner = Section(size)
        parts = {f"{name}.gate_proj": [inner], f"{name}.up_proj": [inner]}
        self._gate_up = weights.column_linear(
            parts, hidden, bias=bias, neighbours=Neighbours(norm, gate)
        )
        self._down = weights.row_linear(
            f"{name}.down_proj", hidden, inner, bias=bias, adds=self._adds
        )

    def __call__(self, x: Tensor) -> Tensor:
        inner = self._gate_up(x)
        if self._activation:
            inner = gated(inner, self._activation)
        return self._down(inner, x if self._adds else None)


class Experts:
    """A mixture of experts, less its router: each family brings its own."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        count: int,
        top_k: int,
        hidden: int,
        size: int,
        activation: Activation = F.silu,
    ) -> None:
        kernels = weights.kernels
        self._gate_up, self._down = weights.experts(name, count, top_k, hidden, size)
        self._routing = Routing(kernels, count, top_k, hidden)
        self._gate: Activation = (
            SiluGate(kernels, size)
            if activation is F.silu
            else partial(gated, activation=activation)
        )

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x: [rows, hidden]; chosen and their float32 shares: [rows, k]."""
        counts, sources, places = self._routing.route(chosen)
        inner = self._gate(self._gate_up(x.index_select(0, sources), counts))
        return self._routing.mix(self._down(inner, counts), places, shares)


def rms_norm(weights: Weights, name: str, size: int, eps: float) -> RmsNorm:
    return RmsNorm(weights.kernels, weights.tensor(f"{name}.weight", size), eps)


def qk_gain(weights: Weights, name: str, heads: int, kv_heads: int, size: int) -> Tensor:
    """[heads + kv_heads, size]: the gains of both norms, so that one call applies them."""
    precision = weights.precision
    gain = torch.empty(heads + kv_heads, size, dtype=precision.dtype, device=precision.device)
    weights.fill(gain[:heads], f"{name}.q_norm.weight", size)
    weights.fill(gain[heads:], f"{name}.k_norm.weight", size)
    return gain
