"""The shape of a decoder, read from config.json under transformers' usual names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dllm_backend.errors import StartupError

Config = Mapping[str, Any]  # a JSON file of the checkpoint


@dataclass(frozen=True)
class ModelConfig:
    raw: Config
    vocab_size: int
    hidden_size: int
    max_positions: int


@dataclass(frozen=True)
class DecoderConfig(ModelConfig):
    layers: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Mapping[str, Any]  # transformers' rope_parameters
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False

    @classmethod
    def read(cls, config: Config, **fixed: Any) -> "DecoderConfig":
        """`fixed` holds what a family's code decides, whatever its config says."""
        require(config, "hidden_act", "silu")
        require(config, "use_sliding_window", False)
        rope = {
            "rope_theta": config.get("rope_theta", 10000.0),
            "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
            **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
        }
        rope.setdefault("rope_type", rope.get("type", "default"))
        heads = config["num_attention_heads"]
        values = {
            "vocab_size": config["vocab_size"],
            "layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "mlp_size": config["intermediate_size"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
            "max_positions": config["max_position_embeddings"],
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope": rope,
            "tied_head": config.get("tie_word_embeddings", False),
            "qkv_bias": config.get("attention_bias", False),
            "output_bias": config.get("attention_bias", False),
            "mlp_bias": config.get("mlp_bias", False),
        }
        return cls(config, **values | fixed)


def require(config: Config, key: str, *supported: object) -> None:
    """A feature that we don't implement must not load as a silently different model."""
    if config.get(key) is not None and config[key] not in supported:
        raise StartupError(f"the checkpoint sets {key} to {config[key]!r}, which is not supported")
