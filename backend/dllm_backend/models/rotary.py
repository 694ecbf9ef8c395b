"""Rotary position embeddings, half-split, over all or the first part of each head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.c import rowwise
from dllm_backend.kernels.choice import c_kernels
from dllm_backend.kernels.linear import Precision

# The others change their frequencies with the sequence's length, which no cache can follow.
SCALED_TYPES = ("linear", "llama3", "yarn")
WHOLE_HEAD = {"rope_type": "default", "partial_rotary_factor": 1.0}


@dataclass(frozen=True, slots=True)
class Rotation:
    cos: Tensor  # [rows, 1, rotary_dim]
    signed_sin: Tensor  # the same, with its first half negated
    query_scale: Tensor | None  # [rows, 1, 1]

    def apply_(self, x: Tensor) -> None:
        """Turns x, [rows, heads, head_dim], in place."""
        if c := c_kernels(x):
            rowwise.rotate_(c, x, self.cos, self.signed_sin)
            return
        size = self.cos.shape[-1]
        if size < x.shape[-1]:
            x = x[..., :size]
        swapped = x.roll(size // 2, -1)
        x.mul_(self.cos).addcmul_(swapped, self.signed_sin)


class Rotary:
    def __init__(
        self, rope: Mapping[str, Any], head_dim: int, max_positions: int, precision: Precision
    ) -> None:
        frequencies, self._scale = _frequencies(rope, head_dim, max_positions)
        self._signed_frequencies = torch.cat([-frequencies, frequencies]).to(precision.device)
        self._rope, self._dtype = rope, precision.dtype

    def at(self, positions: Tensor) -> Rotation:
        positions, query_scale = positions[:, None, None], None
        if beta := self._rope.get("llama_4_scaling_beta"):
            laps = positions // self._rope["original_max_position_embeddings"]
            query_scale = (1 + beta * laps.log1p()).to(self._dtype)
        angles = positions * self._signed_frequencies
        cos, sin = ((x * self._scale).to(self._dtype) for x in (angles.cos(), angles.sin()))
        return Rotation(cos, sin, query_scale)


def _frequencies(
    rope: Mapping[str, Any], head_dim: int, max_positions: int
) -> tuple[Tensor, float]:
    kind = rope["rope_type"]
    if kind == "default":
        size = int(head_dim * rope.get("partial_rotary_factor", 1.0))
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    if kind == "proportional":  # the frequencies of a whole head, of which only the first turn
        frequencies, _ = _frequencies({**rope, **WHOLE_HEAD}, head_dim, max_positions)
        frequencies[int(head_dim * rope.get("partial_rotary_factor", 1.0)) // 2 :] = 0
        return frequencies / rope.get("factor", 1.0), 1.0
    if kind not in SCALED_TYPES:
        raise StartupError(f"config.json sets the RoPE type {kind!r}, which is not supported")
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    scaling = {key: value for key, value in rope.items() if key != "llama_4_scaling_beta"}
    carrier = LlamaConfig.from_dict(
        {"head_dim": head_dim, "max_position_embeddings": max_positions, "rope_scaling": scaling}
    )
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](carrier)
    return frequencies, scale
