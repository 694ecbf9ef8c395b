"""The layers that decoders share: norms, rotary embeddings, gated MLPs and mixtures of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention.layer import Rotation
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.mixture.experts import ExpertSizes
from dllm_backend.kernels.mixture.router import Router, RoutingRule
from dllm_backend.kernels.residual import AddParts
from dllm_backend.kernels.rowwise import Activation, Gate, RmsNorm
from dllm_backend.kernels.target import Precision
from dllm_backend.models.slices import Section
from dllm_backend.models.weights import Weights

# The others change their frequencies with the sequence's length, which no cache can follow.
SCALED_TYPES = ("linear", "llama3", "yarn")
WHOLE_HEAD = {"rope_type": "default", "partial_rotary_factor": 1.0}


class GatedMlp:
    """The linear layers fuse what they can of the norm, the gating and the sum."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        hidden: int,
        size: int,
        *,
        bias: bool = False,
        activation: Activation = "silu",
        norm: RmsNorm | None = None,
        adds: bool = False,
        sums: bool = True,
    ) -> None:
        inner = Section(size)
        around = Neighbours(norm, Gate(weights.kernels, weights.share(inner).size, activation))
        parts = {f"{name}.gate_proj": [inner], f"{name}.up_proj": [inner]}
        self._gate_up = weights.column_linear(parts, hidden, bias=bias, neighbours=around)
        self._down = weights.row_linear(
            f"{name}.down_proj", hidden, inner, bias=bias, adds=adds, sums=sums
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """One that `adds` does so to `residual`, in place."""
        return self._down(self._gate_up(x), residual)


class MixtureConfig(NamedTuple):
    sizes: ExpertSizes
    rule: RoutingRule
    shared: int = 0  # the width of an expert that every row goes to
    has_bias: bool = False  # on the router's choice


class Mixture:
    """A router and its experts, and perhaps a shared expert."""

    def __init__(self, weights: Weights, name: str, config: MixtureConfig) -> None:
        sizes, rule, shared, has_bias = config
        if has_bias:
            bias = weights.tensor(f"{name}.gate.expert_bias", sizes.experts, dtype=torch.float32)
            rule = replace(rule, bias=bias)
        self._route = router(weights, f"{name}.gate", sizes, rule)
        self._experts = weights.experts(f"{name}.experts", sizes, "silu")
        self._add = AddParts(weights.kernels, sizes.hidden, sizes.top_k)
        self._ranks, self._shared = weights.ranks, None
        if shared:
            name += ".shared_experts"
            self._shared = GatedMlp(weights, name, sizes.hidden, shared, adds=True, sums=False)

    def add_to(self, residual: Tensor, x: Tensor, positions: Tensor) -> None:
        self._ranks.keep_once_(residual)
        self._add(residual, self._experts(x, self._route(x, positions)))
        if self._shared:
            self._shared(x, residual)
        self._ranks.sum_(residual)


def router(weights: Weights, name: str, sizes: ExpertSizes, rule: RoutingRule) -> Router:
    weight = weights.tensor(f"{name}.weight", sizes.experts, sizes.hidden, dtype=torch.float32)
    return Router(weights.kernels, weight, rule)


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
