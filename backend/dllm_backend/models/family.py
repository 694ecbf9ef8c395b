"""What a family declares, and the facts about a checkpoint that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from dllm_backend.algorithms.base import CanvasKind
from dllm_backend.discovery import find_subclasses
from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.decoder import Decoder
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings


class Family:
    name: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]]
    layout: ClassVar[Layout]
    block_size: ClassVar[int]
    canvas_kind: ClassVar[CanvasKind] = "masks"
    algorithm: ClassVar[str] = "low_confidence"
    mask_token_id: ClassVar[int | None] = None
    stop_token_ids: ClassVar[tuple[int, ...]] = ()  # for checkpoints that list too few
    renames: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def read_config(cls, config: Mapping[str, Any]) -> DecoderConfig:
        return DecoderConfig.read(config)

    @classmethod
    def build(cls, config: DecoderConfig, weights: Weights) -> Decoder:
        return Decoder(config, weights)


@dataclass(frozen=True)
class ModelInfo:
    family: type[Family]
    config: DecoderConfig
    block_size: int
    mask_token_id: int | None
    stop_token_ids: frozenset[int]


def describe(checkpoint: Checkpoint, settings: Settings) -> ModelInfo:
    raw = checkpoint.read_json("config.json")
    family = _find_family(checkpoint.name, raw.get("architectures") or [])
    config = family.read_config(raw)

    def chosen(key: str) -> Any:
        candidates = (getattr(settings, key), raw.get(key), getattr(family, key))
        return next((value for value in candidates if value is not None), None)

    mask_token_id = chosen("mask_token_id") if family.canvas_kind == "masks" else None
    if mask_token_id is None and settings.mask_token_id is not None:
        raise StartupError(f"setting mask_token_id does not apply: {family.name} uses no masks")
    if mask_token_id is not None and not 0 <= mask_token_id < config.vocab_size:
        raise StartupError(
            f"mask_token_id is {mask_token_id}, outside the vocabulary of {config.vocab_size}"
        )
    listed = checkpoint.read_json("generation_config.json", optional=True).get("eos_token_id")
    stops = _as_list(listed) or [*_as_list(raw.get("eos_token_id")), *family.stop_token_ids]
    stop_token_ids = frozenset(token for token in stops if 0 <= token < config.vocab_size)
    return ModelInfo(family, config, chosen("block_size"), mask_token_id, stop_token_ids)


def _find_family(model: str, architectures: list[str]) -> type[Family]:
    families = find_subclasses("dllm_backend.models.families", Family).values()
    known = {name: family for family in families for name in family.architectures}
    for name in architectures:
        if name in known:
            return known[name]
    raise StartupError(
        f"{model} has the unsupported architecture {', '.join(architectures) or '(none named)'}; "
        f"supported: {', '.join(sorted(known))}"
    )


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []
