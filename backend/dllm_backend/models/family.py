"""What a family declares, and the facts about a checkpoint that follow from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dllm_backend.algorithms.base import CanvasKind
from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config, DecoderConfig, ModelConfig, require
from dllm_backend.models.decoder import Decoder, Mlp
from dllm_backend.models.network import Network
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings


class Family:
    """As it stands, a network with Llama's layers and names. Override what differs."""

    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    layouts: ClassVar[Mapping[CanvasKind, Layout]]  # they must agree on how a prompt attends
    block_size: ClassVar[int]
    block_size_key: ClassVar[str] = "block_size"
    has_one_width: ClassVar[bool] = False
    algorithm: ClassVar[str] = "low_confidence"
    algorithm_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}  # by algorithm
    template_defaults: ClassVar[Mapping[str, Any]] = {}
    mask_token_id: ClassVar[int | None] = None
    stop_token_ids: ClassVar[tuple[int, ...]] = ()  # for checkpoints that list too few
    closing_tokens: ClassVar[int] = 0  # those that the tokenizer appends; they follow the answer
    renames: ClassVar[Mapping[str, str]] = {}  # parts of Llama's tensor names -> the family's
    fixed: ClassVar[Mapping[str, Any]] = {}  # DecoderConfig's fields that its code decides

    @classmethod
    def claims(cls, config: Config, model_name: str) -> bool:
        """Of the families that claim a checkpoint, the most derived one gets it."""
        return True

    @classmethod
    def read_config(cls, config: Config) -> ModelConfig:
        return DecoderConfig.read(config, **cls.fixed)

    @classmethod
    def read_algorithm_defaults(
        cls, config: Config, generation_config: Config
    ) -> Mapping[str, Mapping[str, Any]]:
        return cls.algorithm_defaults

    @classmethod
    def mixture(cls, config: DecoderConfig, weights: Weights, name: str, layer: int) -> Mlp | None:
        return None

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights) -> Network:
        assert isinstance(config, DecoderConfig)
        return Decoder(config, weights, cls.mixture)


@dataclass(frozen=True)
class ModelInfo:
    family: type[Family]
    config: ModelConfig
    block_size: int
    mask_token_id: int | None
    stop_token_ids: frozenset[int]
    algorithm_defaults: Mapping[str, Mapping[str, Any]]

    @property
    def layout(self) -> Layout:
        return next(iter(self.family.layouts.values()))


def describe(
    checkpoint: Checkpoint, settings: Settings, families: Iterable[type[Family]]
) -> ModelInfo:
    raw = checkpoint.read_json("config.json")
    generation = checkpoint.read_json("generation_config.json", optional=True)
    family = _find_family(checkpoint.name, raw, list(families))
    if settings.worker == "torch":
        require(raw, "quantization_config")
    config = family.read_config(raw)

    own_size = raw.get(family.block_size_key) or raw.get("block_size") or family.block_size
    if family.has_one_width and settings.block_size not in (None, own_size):
        raise StartupError(
            f"setting block_size is {settings.block_size}: {family.name} works only at {own_size}"
        )
    mask_token_id = None
    if "masks" in family.layouts:
        candidates = (settings.mask_token_id, raw.get("mask_token_id"), family.mask_token_id)
        mask_token_id = next((token for token in candidates if token is not None), None)
        if mask_token_id not in range(config.vocab_size):
            raise StartupError(
                f"mask_token_id is {mask_token_id}, outside the vocabulary of {config.vocab_size}"
            )
    elif settings.mask_token_id is not None:
        raise StartupError(f"setting mask_token_id does not apply: {family.name} uses no masks")
    stops = _as_list(generation.get("eos_token_id"))
    stops = stops or [*_as_list(raw.get("eos_token_id")), *family.stop_token_ids]
    return ModelInfo(
        family,
        config,
        settings.block_size or own_size,
        mask_token_id,
        frozenset(token for token in stops if 0 <= token < config.vocab_size),
        family.read_algorithm_defaults(raw, generation),
    )


def _find_family(model: str, config: Config, families: list[type[Family]]) -> type[Family]:
    named = config.get("architectures") or []
    fitting = [f for f in families if set(named) & set(f.architectures) and f.claims(config, model)]
    if not fitting:
        supported = sorted({name for family in families for name in family.architectures})
        raise StartupError(
            f"{model} has the unsupported architecture {', '.join(named) or '(none named)'}; "
            f"supported: {', '.join(supported)}"
        )
    return max(fitting, key=lambda family: len(family.__mro__))


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
