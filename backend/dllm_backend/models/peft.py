"""Reads a LoRA adapter, as PEFT saves it."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.models.checkpoint import Checkpoint, WeightFiles
from dllm_backend.models.config import Config
from dllm_backend.validation import brief

CONFIG_FILE, WEIGHT_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
MERGE = "merge it into its base with PEFT's merge_and_unload, and serve that"
# The keys that we follow, that the tensors tell again, or that only concern training. Any other
# that is set names a variant of LoRA, whose arithmetic may differ.
KNOWN_KEYS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("base_model_name_or_path", "revision", "init_lora_weights", "bias", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "task_type"),
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
# The others, such as PiSSA, change the base's weights as well.
PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


class LowRank(NamedTuple):
    """What is added to a layer's matrix: scale * up @ down."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    """On the host, and never changed. A request keeps its own, whatever is unloaded meanwhile."""

    source: Checkpoint
    key: bytes  # tells its content from any other's
    layers: Mapping[str, LowRank]  # by the checkpoint's names
    whole: Mapping[str, Tensor]  # weights that it holds in full, as from `modules_to_save`

    @property
    def rank(self) -> int:
        return max((len(own.down) for own in self.layers.values()), default=0)

    def refusal(self, cause: str) -> StartupError:
        return _refusal(self.source, cause)


def is_adapter(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / CONFIG_FILE).is_file()


def base_of(adapter: Checkpoint, *, with_code: bool) -> Checkpoint:
    """A folder that holds a whole model too is its own base."""
    if (adapter.folder / "config.json").is_file() and adapter.has_weights():
        return adapter
    config = adapter.read_json(CONFIG_FILE)
    way_out = "serve its base as the model, and name the adapter in lora_modules"
    if not isinstance(name := config.get("base_model_name_or_path"), str) or not name:
        raise _refusal(adapter, f"{CONFIG_FILE} has no base_model_name_or_path; {way_out}")
    try:
        return Checkpoint.open(name, config.get("revision"), with_code=with_code)
    except StartupError as error:
        raise _refusal(adapter, f"{error}. If its base has moved, {way_out}") from None


def read_adapter(source: Checkpoint) -> Adapter:
    config = source.read_json(CONFIG_FILE)
    _check_kind(source, config)
    if not (file := source.fetch(WEIGHT_FILE)).is_file():
        raise _refusal(source, f"it has no {WEIGHT_FILE}, and only safetensors load")
    digest = hashlib.sha256((source.folder / CONFIG_FILE).read_bytes())
    pairs: dict[str, dict[str, Tensor]] = {}
    whole = {}
    for stored, shard in sorted(WeightFiles(file.parent, [file.name], {}).open().items()):
        tensor, name = shard.get_tensor(stored), stored.removeprefix(PREFIX)
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy())
        if found := FACTOR.fullmatch(name):
            pairs.setdefault(found[1], {})[found[2]] = tensor
        elif "lora_" in name:
            raise _refusal(source, f"the tensor {brief(name)} is no linear layer's factor; {MERGE}")
        else:
            whole[name.replace(".base_layer.", ".")] = tensor
    if not pairs:
        raise _refusal(source, f"{WEIGHT_FILE} has no lora_A or lora_B")
    layers = {name: _low_rank(source, config, name, pair) for name, pair in pairs.items()}
    return Adapter(source, digest.digest(), layers, whole)


def _check_kind(source: Checkpoint, config: Config) -> None:
    unusual = [key for key, value in config.items() if value and key not in KNOWN_KEYS]
    if config.get("init_lora_weights") not in PLAIN_STARTS:
        unusual.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        unusual.insert(0, "peft_type")
    for key in unusual:
        setting = f"{CONFIG_FILE} sets {brief(key)} to {brief(config.get(key))}"
        raise _refusal(source, f"{setting}, and only plain LoRA is supported; {MERGE}")


def _low_rank(source: Checkpoint, config: Config, name: str, pair: dict[str, Tensor]) -> LowRank:
    rank = _by_pattern(source, config, "r", "rank_pattern", name)
    alpha = _by_pattern(source, config, "lora_alpha", "alpha_pattern", name)
    for factor, axis in (("A", 0), ("B", 1)):
        tensor, label = pair.get(factor), f"the tensor {name:.200}.lora_{factor}"
        if tensor is None:
            raise _refusal(source, f"{label} is missing")
        if tensor.ndim != 2 or tensor.shape[axis] != rank or not tensor.is_floating_point():
            found = f"{tensor.dtype} {list(tensor.shape)}"
            raise _refusal(source, f"{label} is {found}, and no factor of rank {rank:g}")
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return LowRank(pair["A"], pair["B"], alpha / divisor)


def _by_pattern(source: Checkpoint, config: Config, key: str, patterns: str, name: str) -> float:
    """The first pattern that matches the end of a layer's name overrules the key."""
    try:
        own = dict(config.get(patterns) or {})
        matching = (own[pattern] for pattern in own if re.fullmatch(rf"(.*\.)?({pattern})", name))
        value = next(matching, config.get(key))
    except (re.error, TypeError, ValueError) as error:
        raise _refusal(source, f"{patterns} in {CONFIG_FILE} can't be read: {error}") from None
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise _refusal(source, f"{key} in {CONFIG_FILE} is {brief(value)}: write a number above 0")
    return value


def _refusal(source: Checkpoint, cause: str) -> StartupError:
    return StartupError(f"can't use the adapter {source.name!r}: {cause}")
