"""Rotary position embeddings, half-split, over all or the first part of each head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention.layer import Rotation
from dllm_backend.kernels.target import Precision

# The others change their frequencies with the sequence's length, which no cache can follow.
SCALED_TYPES = ("linear", "llama3", "yarn")
WHOLE_HEAD = {"rope_type": "default", "partial_rotary_factor": 1.0}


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
