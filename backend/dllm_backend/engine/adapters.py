"""The adapters that a model starts with, the room that they need, and whether one fits."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import dequantize
from dllm_backend.models.adapters import USUAL_RANK, AdapterRoom
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family
from dllm_backend.models.peft import CONFIG_FILE, MERGE, WEIGHT_FILE, Adapter, read_adapter
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.updates import TensorUpdate
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers.torch_runner import TorchRunner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FirstAdapters:
    own: Adapter | None  # served as the model
    named: dict[str, Adapter]
    drafting: Adapter | None
    room: AdapterRoom | None

    @classmethod
    def read(
        cls, served: Checkpoint | None, base: Checkpoint, family: type[Family], settings: Settings
    ) -> "FirstAdapters":
        own = read_adapter(served) if served else None
        if own and settings.worker != "torch":
            raise own.refusal("adapters need the torch worker")
        if own and settings.lora_settings:
            raise own.refusal(
                f"it is the model, so {settings.lora_settings[0]} does not apply; serve its base "
                "as the model, and name each adapter in lora_modules"
            )
        named = {k: read_adapter(Checkpoint.open(v)) for k, v in settings.lora_modules.items()}
        drafting = None if own or settings.enable_lora is False else _drafting_adapter(base, family)
        return cls(own, named, drafting, _room(own, named, drafting, settings))

    def fit(self, runner: TorchRunner) -> None:
        """On the worker's thread. Raises StartupError."""
        weights = runner.weights
        for adapter in filter(None, [*self.named.values(), self.drafting]):
            check_adapter(adapter, weights)
        if self.own and (changed := _check_layers(self.own, weights)):
            for name in changed:
                for other in set(weights.names_of(weights.find(name) or name)) - changed.keys():
                    cause = f"it replaces {name} but not {other}, and this model ties them"
                    raise self.own.refusal(f"{cause}; {MERGE} with tie_word_embeddings false")
            try:
                (update := TensorUpdate(changed)).check(weights)
            except ValueError as error:
                raise self.own.refusal(str(error)) from None
            update.apply(weights, runner.load_weight)


def check_adapter(adapter: Adapter, weights: Weights) -> None:
    """For one that shares the model. On the worker's thread. Raises StartupError."""
    for name in _check_layers(adapter, weights):
        raise adapter.refusal(
            f"it replaces the whole of {name!r:.200}, which all requests share; "
            "serve it as the model"
        )
    made_for = adapter.source.read_json(CONFIG_FILE).get("base_model_name_or_path")
    served = weights.stored.checkpoint.published_name
    if isinstance(made_for, str) and PurePath(made_for).name not in ("", PurePath(served).name):
        logger.warning(
            "the adapter %r fits, but names the base %.200r", adapter.source.name, made_for
        )


def _check_layers(adapter: Adapter, weights: Weights) -> dict[str, Tensor]:
    """Returns its whole weights, less the copies of the checkpoint's that PEFT saves."""
    assert weights.adapters
    weights.adapters.check(adapter, weights.named)
    changed = {}
    for name, tensor in adapter.whole.items():
        try:
            target = weights.find(name)
        except ValueError as error:
            raise adapter.refusal(str(error)) from None
        if target and not _is_stored(tensor, target, weights.stored.checkpoint):
            changed[name] = tensor
    return changed


def _is_stored(tensor: Tensor, name: str, checkpoint: Checkpoint) -> bool:
    with contextlib.suppress(StartupError):  # its files may be gone by now
        stored = dequantize(StoredTensors(checkpoint).take_matrix(name))
        return torch.equal(stored.to(tensor.dtype), tensor)
    return False


def _drafting_adapter(base: Checkpoint, family: type[Family]) -> Adapter | None:
    folder = family.drafting_adapter
    if not folder or not (base.folder / folder / CONFIG_FILE).is_file():
        return None
    base.fetch(f"{folder}/{WEIGHT_FILE}")
    return read_adapter(base.part(folder))


def _room(
    own: Adapter | None, named: Mapping[str, Adapter], drafting: Adapter | None, settings: Settings
) -> AdapterRoom | None:
    if not settings.lora_settings:
        known = own or drafting
        return AdapterRoom(int(bool(own)), known.rank, known.layers, drafting) if known else None
    count = settings.adapters_per_pass
    rank = settings.max_lora_rank or max((one.rank for one in named.values()), default=USUAL_RANK)
    for adapter in named.values():
        if adapter.rank > rank:  # said before the weights are fetched
            raise adapter.refusal(f"its rank is {adapter.rank}, and max_lora_rank is {rank}")
    return AdapterRoom(count, max(rank, drafting.rank if drafting else 0), None, drafting)
