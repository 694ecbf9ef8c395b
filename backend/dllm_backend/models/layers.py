"""The layers that decoders share: norms, rotary embeddings, gated MLPs and mixtures of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention.layer import Rotation
from dllm_backend.kernels.experts import Routing
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.rowwise import RmsNorm, SiluGate
from dllm_backend.kernels.target import Precision
from dllm_backend.models.weights import Section, Weights

Activation = Callable[[Tensor], Tensor]
# The others change their frequencies with the sequence's length, which no cache can follow.
SCALED_TYPES = ("linear", "llama3", "yarn")
WHOLE_HEAD = {"rope_type": "default", "partial_rotary_factor": 1.0}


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
        self._gate: Activation = partial(gated, activation=activation)
        if activation is F.silu:
            self._gate = SiluGate(kernels, size)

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


class Rotary:
    def __init__(
        self, rope: Mapping[str, Any], head_dim: int, max_positions: int, precision: Precision
    ) -> None:
        frequencies, self._scale = _frequencies(rope, head_dim, max_positions)
        self._frequencies = frequencies.to(precision.device)
        self._rope = rope
        self.pairs = len(frequencies)

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self._frequencies
        query_scale = None
        if beta := self._rope.get("llama_4_scaling_beta"):
            laps = positions[:, None, None] // self._rope["original_max_position_embeddings"]
            query_scale = 1 + beta * laps.log1p()
        cos, sin = angles.cos(), angles.sin()
        if self._scale != 1:
            cos, sin = cos * self._scale, sin * self._scale
        return Rotation(cos, sin, query_scale)


def _frequencies(
    rope: Mapping[str, Any], head_dim: int, max_positions: int
) -> tuple[Tensor, float]:
    kind = rope["rope_type"]
    if kind == "default":
        size = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    if kind == "proportional":  # the frequencies of a whole head, of which only the first rotate
        frequencies, _ = _frequencies({**rope, **WHOLE_HEAD}, head_dim, max_positions)
        frequencies[int(head_dim * rope.get("partial_rotary_factor", 1.0)) // 2 :] = 0
        return frequencies / rope.get("factor", 1.0), 1.0
    if kind not in SCALED_TYPES:
        raise StartupError(
            f"config.json sets the RoPE type {kind!r}, which is not supported; "
            f"rope_scaling or rope_parameters may name {', '.join(SCALED_TYPES)} or none"
        )
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {key: value for key, value in rope.items() if key != "llama_4_scaling_beta"}
    values = {
        "head_dim": head_dim,
        "max_position_embeddings": max_positions,
        "rope_scaling": scaling,
    }
    try:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](LlamaConfig.from_dict(values))
    except Exception as error:  # transformers checks these with several kinds of error
        raise StartupError(f"correct the RoPE scaling in config.json: {error}") from None
    return frequencies, scale
