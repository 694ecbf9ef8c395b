"""Loads a checkpoint into the model of transformers that has the same arithmetic."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from dllm_backend.check.reference import Reference
from dllm_backend.errors import StartupError
from dllm_backend.models.quantized.schemes import as_dequantized
from dllm_backend.models.stored import StoredTensors

NOT_THE_TWINS = ["model_type", "architectures", "auto_map", "attn_implementation"]


def load_twin(reference: Reference, dtype: torch.dtype) -> Any:
    recipe, raw = reference.recipe, reference.config
    assert recipe.twin
    values = {key: value for key, value in as_dequantized(raw).items() if key not in NOT_THE_TWINS}
    values |= {new: raw[old] for new, old in recipe.config_keys.items() if raw.get(old) is not None}
    model_class = getattr(transformers, recipe.twin)
    config = model_class.config_class.from_dict({**recipe.config_defaults, **values})

    tensors: dict[str, Tensor] = {}
    for name, tensor in StoredTensors(reference.checkpoint).take_all_dequantized():
        for pattern, replacement in recipe.renames.items():
            name = re.sub(pattern, replacement, name)
        tensors |= _split(name, tensor, config)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise StartupError(f"transformers' {recipe.twin} finds no tensor for {min(missing)}")
    if capacity := raw.get("expert_capacity"):
        for layer in model.model.layers[config.first_k_dense_replace :]:
            layer.mlp = RoutedByBlock(layer.mlp, config, capacity, reference.block_size)
    return model


def _split(name: str, tensor: Tensor, config: Any) -> dict[str, Tensor]:
    """Takes apart what some checkpoints store joined."""
    if "query_key_value" in name:
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        parts = tensor.split([len(tensor) * count // sum(heads) for count in heads])
        return {
            name.replace("query_key_value", f"{x}_proj"): p
            for x, p in zip("qkv", parts, strict=True)
        }
    stem, _, part = name.rpartition(".")
    if stem.endswith(".mlp.experts"):
        halves = {"gate_proj": 0, "up_proj": 1} if part == "gate_up_proj" else {part: 0}
        return {
            f"{stem}.{expert}.{own}.weight": matrix.chunk(len(halves))[half]
            for expert, matrix in enumerate(tensor)
            for own, half in halves.items()
        }
    return {name: tensor}


class RoutedByBlock(torch.nn.Module):
    """LLaDA2.2's router, which transformers lacks: each block picks its experts first."""

    def __init__(self, mixture: Any, config: Any, capacity: int, block_size: int) -> None:
        super().__init__()
        self.mixture, self.config = mixture, config
        self.capacity, self.block_size = capacity, block_size

    def forward(self, batch: Tensor) -> Tensor:
        mixture, config, outputs = self.mixture, self.config, []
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
