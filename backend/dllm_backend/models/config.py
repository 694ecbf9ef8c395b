"""The shape of a decoder, read from config.json under transformers' usual names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dllm_backend.errors import StartupError
from dllm_backend.validation import brief

Config = Mapping[str, Any]  # a JSON file of the checkpoint


@dataclass(frozen=True)
class ModelConfig:
    raw: Config
    vocab_size: int
    hidden_size: int
    max_positions: int

    @property
    def position_limit(self) -> int:
        """What `max_model_len` may be raised to."""
        return self.max_positions

    @property
    def rank_counts(self) -> list[int]:
        """The values of `tensor_parallel_size` that divide it."""
        return [1]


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

    @property
    def position_limit(self) -> int:
        """Model cards say to add YaRN's keys, and to leave max_position_embeddings as it is."""
        if self.rope["rope_type"] not in ("yarn", "linear"):
            return self.max_positions
        trained = self.rope.get("original_max_position_embeddings") or self.max_positions
        return max(self.max_positions, int(trained * (self.rope.get("factor") or 1)))

    @property
    def rank_counts(self) -> list[int]:
        return counts_that_divide(self.heads, [self.kv_heads])

    @classmethod
    def read(cls, config: Config, **fixed: Any) -> "DecoderConfig":
        """`fixed` holds what a family's code decides, whatever its config says."""
        require(config, "hidden_act", "silu")
        require(config, "use_sliding_window", False)
        heads = size(config, "num_attention_heads")
        values = {
            "vocab_size": size(config, "vocab_size"),
            "layers": size(config, "num_hidden_layers"),
            "hidden_size": size(config, "hidden_size"),
            "mlp_size": size(config, "intermediate_size"),
            "heads": heads,
            "kv_heads": size(config, "num_key_value_heads", heads),
            "head_dim": size(config, "head_dim", size(config, "hidden_size") // heads),
            "max_positions": size(config, "max_position_embeddings"),
            "norm_eps": number(config, "rms_norm_eps", 1e-6),
            "rope": _read_rope(config),
            "tied_head": config.get("tie_word_embeddings", False),
            "qkv_bias": config.get("attention_bias", False),
            "output_bias": config.get("attention_bias", False),
            "mlp_bias": config.get("mlp_bias", False),
        }
        return cls(config, **values | fixed)


def counts_that_divide(heads: int, kv_heads: Sequence[int]) -> list[int]:
    """A key head may be repeated on several ranks."""
    counts = (count for count in range(1, heads + 1) if heads % count == 0)
    return [n for n in counts if all(kv % n == 0 or n % kv == 0 for kv in kv_heads)]


def _read_rope(config: Config) -> dict[str, Any]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key) or {}, dict):
        raise StartupError(f"{key} in config.json is {brief(given)}: write a JSON object, or null")
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        "rope_type": given.get("type", "default"),
        **given,
    }
    if original := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original  # as in transformers, this one wins
    lengths = "factor", "original_max_position_embeddings"
    for name in ("rope_theta", "partial_rotary_factor", *lengths):
        number(rope, name, 1)
    return rope


def number(config: Config, key: str, default: float) -> float:
    if (value := config.get(key)) is None:
        return default
    if type(value) not in (int, float):
        raise StartupError(f"{key} in config.json is {brief(value)}: write a number, unquoted")
    return float(value)


def size(config: Config, key: str, default: int | None = None) -> int:
    if (value := config.get(key) or default) is None:
        raise KeyError(key)
    if type(value) is not int or value < 1:
        raise StartupError(f"{key} in config.json is {brief(value)}: write a whole number above 0")
    return value


def require(config: Config, key: str, *supported: object, file: str = "config.json") -> None:
    """A feature that we don't implement must not load as a silently different model."""
    if config.get(key) is not None and config[key] not in supported:
        wanted = f"where it is {supported[0]!r}" if supported else "without it"
        raise StartupError(
            f"{file} sets {key} to {brief(config[key])}, which is not supported; "
            f"serve a checkpoint {wanted}"
        )
