"""The networks that `check` compares the server with. Each runs a whole sequence, with no cache.

In order of preference: the checkpoint's own code, its twin (the model in transformers that has the
same arithmetic), and our own layers.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor

from dllm_backend.check.reference import LLADA_MOE, Reference
from dllm_backend.engine.describe import describe
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention.context import sample_rows
from dllm_backend.kernels.target import Precision
from dllm_backend.models.family import Family
from dllm_backend.models.quantized.schemes import as_dequantized
from dllm_backend.models.stored import StoredTensors
from dllm_backend.settings import Settings
from dllm_backend.workers.torch_runner import TorchRunner

logger = logging.getLogger(__name__)

LOADERS = ("AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModel")

DROPPED_CONFIG_KEYS = ["model_type", "architectures", "auto_map", "attn_implementation"]


class ReferenceNetwork(Protocol):
    description: str

    def logits(self, tokens: list[int], visible_until: list[int]) -> Tensor:
        """[rows, vocab]. Row i attends to the positions before `visible_until[i]`."""


def load_network(
    reference: Reference, settings: Settings, precision: Precision
) -> ReferenceNetwork:
    offered = reference.config.get("auto_map") or {}
    if settings.trust_remote_code and (loader := next((x for x in LOADERS if x in offered), None)):
        try:
            model = getattr(transformers, loader).from_pretrained(
                reference.checkpoint.weight_files().folder,
                dtype=precision.dtype,
                trust_remote_code=True,
            )
            return Transformers(model, "the checkpoint's own code", reference, precision)
        except Exception as error:
            logger.warning("the checkpoint's model code does not run here: %.300r", error)
    if twin := reference.recipe.twin:
        model = load_twin(reference, precision.dtype)
        return Transformers(model, f"transformers' {twin}", reference, precision)
    return OurLayers(reference, settings, precision)


class Transformers:
    def __init__(
        self, model: Any, description: str, reference: Reference, precision: Precision
    ) -> None:
        self.description, self._precision = description, precision
        self._model = model.to(precision.device).eval()
        self._recipe = recipe = reference.recipe
        self._as_mask: Callable[[Tensor], Tensor | None] = lambda sees: None
        if type(model).__module__.startswith("transformers."):
            self._as_mask = self._additive
        elif recipe.layout.context == "full" or recipe.is_left_to_right:
            self.logits([0], [1])  # it needs no mask, but code that can't run should say so now
        elif not recipe.starts_from_noise:
            self._find_mask_convention()

    def logits(self, tokens: list[int], visible_until: list[int]) -> Tensor:
        device = self._precision.device
        ids = torch.tensor([tokens], device=device)
        if self._recipe.starts_from_noise:
            start = visible_until.index(len(tokens))
            canvas: Tensor = self._model(ids[:, :start], decoder_input_ids=ids[:, start:]).logits[0]
            return torch.nn.functional.pad(canvas.float(), [0, 0, start, 0])
        sees = torch.arange(len(tokens)) < torch.tensor(visible_until)[:, None]
        mask = self._as_mask(sees.to(device)[None, None])
        logits: Tensor = self._model(input_ids=ids, attention_mask=mask).logits
        return logits[0].float()

    def _additive(self, sees: Tensor) -> Tensor:
        dtype = self._precision.dtype
        return torch.zeros_like(sees, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)

    def _find_mask_convention(self) -> None:
        """Some code adds its mask to the scores, and some reads it as booleans."""
        for convention in (self._additive, Tensor.bool):
            self._as_mask = convention
            first, own_block_changed, next_block_changed = (
                self.logits([i * (i != changed) for i in range(64)], [32] * 32 + [64] * 32)[0]
                for changed in (0, 9, 40)
            )
            if (next_block_changed - first).norm() < 0.1 * (own_block_changed - first).norm():
                return
        raise ValueError("it does not honour a block attention mask")


class OurLayers:
    """For a plugin's family, which nothing else can run."""

    description = "our own layers, since transformers has no model of this architecture"

    def __init__(self, reference: Reference, settings: Settings, precision: Precision) -> None:
        kept = {"tokenizer", "family", "trust_remote_code", "max_total_tokens"}
        plain = Settings(**settings.model_dump(include=kept), kernels="plain", cuda_graphs=False)
        info, _ = describe(
            reference.checkpoint, plain, PluginCatalog(settings.plugins).find(Family).values()
        )
        self._runner = TorchRunner(reference.checkpoint, info, plain, precision)

    def logits(self, tokens: list[int], visible_until: list[int]) -> Tensor:
        runner = self._runner
        rows = sample_rows([0], [len(tokens)], len(tokens), runner.capacity.page_size)
        rows = replace(rows, visible_until=np.array(visible_until))
        pool = runner.pool_for(rows)
        inputs = runner.inputs_for(torch.tensor(tokens, device=runner.device), rows, pool)
        return runner.run(inputs, inputs.positions)[0]


def load_twin(reference: Reference, dtype: torch.dtype) -> Any:
    recipe, raw = reference.recipe, reference.config
    assert recipe.twin
    values = {k: v for k, v in as_dequantized(raw).items() if k not in DROPPED_CONFIG_KEYS}
    values |= {new: raw[old] for new, old in recipe.config_keys.items() if raw.get(old) is not None}
    if kinds := raw.get("moe_layer_freq") if recipe is LLADA_MOE else None:
        is_v2 = "v2" in str(raw.get("architectures"))
        values["mlp_only_layers"] = [index for index, kind in enumerate(kinds) if not kind]
        values["norm_topk_prob"] = is_v2 and bool(raw.get("norm_topk_prob"))
        values["routed_scaling_factor"] = raw.get("routed_scaling_factor", 1) if is_v2 else 1
    model_class = getattr(transformers, recipe.twin)
    config = model_class.config_class.from_dict({**recipe.config_defaults, **values})

    tensors: dict[str, Tensor] = {}
    for name, tensor in StoredTensors(reference.checkpoint).take_all_dequantized():
        for pattern, replacement in recipe.renames.items():
            name = re.sub(pattern, replacement, name)
        tensors |= _split(name, tensor, config)
    if recipe.starts_from_noise:
        _stack_experts(tensors)
    shared = {name: tensors.pop(name) for name in list(tensors) if ".shared_expert." in name}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise StartupError(f"transformers' {recipe.twin} finds no tensor for {min(missing)}")
    if capacity := raw.get("expert_capacity"):
        for layer in model.model.layers[config.first_k_dense_replace :]:
            layer.mlp = RoutedByBlock(layer.mlp, config, capacity, reference.block_size)
    for index, layer in enumerate(model.model.layers if kinds else ()):
        if kinds and kinds[index]:
            own = {k.split(".")[-2]: v.to(dtype) for k, v in shared.items() if f".{index}." in k}
            layer.mlp = BesideSharedExpert(layer.mlp, config.routed_scaling_factor, own)
    return model


def _split(name: str, tensor: Tensor, config: Any) -> dict[str, Tensor]:
    """Splits the fused QKV matrices and stacked experts that some checkpoints store."""
    if "query_key_value" in name:
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        parts = tensor.split([len(tensor) * count // sum(heads) for count in heads])
        names = [name.replace("query_key_value", f"{x}_proj") for x in "qkv"]
        return dict(zip(names, parts, strict=True))
    stem, _, part = name.rpartition(".")
    if stem.endswith(".mlp.experts"):
        halves = {"gate_proj": 0, "up_proj": 1} if part == "gate_up_proj" else {part: 0}
        return {
            f"{stem}.{expert}.{own}.weight": matrix.chunk(len(halves))[half]
            for expert, matrix in enumerate(tensor)
            for own, half in halves.items()
        }
    return {name: tensor}


def _stack_experts(tensors: dict[str, Tensor]) -> None:
    """Quantizers store DiffusionGemma's one by one, which transformers does not expect."""
    first = ".0.down_proj.weight"
    for stem in [name.removesuffix(first) for name in tensors if name.endswith(f"experts{first}")]:
        count = sum(name.startswith(stem) and "down_proj" in name for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 1), f"{stem}.down_proj": down}


class RoutedByBlock(torch.nn.Module):
    """LLaDA2.2's router, which transformers lacks: each block picks its experts first."""

    def __init__(self, mixture: Any, config: Any, capacity: int, block_size: int) -> None:
        super().__init__()
        self.mixture, self.config = mixture, config
        self.capacity, self.block_size = capacity, block_size

    def forward(self, batch: Tensor) -> Tensor:
        mixture, config = self.mixture, self.config
        outputs = []
        for block in batch[0].split(self.block_size):
            scores = (block.float() @ mixture.gate.weight.float().T).sigmoid()
            ranking = scores + mixture.gate.e_score_correction_bias
            allowed = ranking.amax(0).topk(self.capacity).indices
            chosen = allowed[ranking[:, allowed].topk(config.num_experts_per_tok).indices]
            shares = scores.gather(1, chosen)
            if config.num_experts_per_tok > 1:
                shares = shares / shares.sum(1, keepdim=True)
            routed = mixture.experts(block, chosen, shares * config.routed_scaling_factor)
            outputs.append(routed + mixture.shared_experts(block))
        return torch.cat(outputs)[None]


class BesideSharedExpert(torch.nn.Module):
    """What LLaDA-MoE has beyond transformers' mixture: a scale, and an expert with no gate."""

    def __init__(self, mixture: Any, scale: float, shared: dict[str, Tensor]) -> None:
        super().__init__()
        self.mixture, self.scale, self.shared = mixture, scale, torch.nn.ParameterDict(shared)

    def forward(self, x: Tensor) -> Tensor:
        routed: Tensor = self.scale * self.mixture(x)
        if not self.shared:
            return routed
        gate, up, down = (self.shared[f"{part}_proj"].detach().T for part in ("gate", "up", "down"))
        return routed + (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down  # type: ignore[no-any-return]
