"""SDAR: Qwen3's layers, dense or with experts, trained to fill masked blocks on a grid."""

import re

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.layout import Layout
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.decoder import Mlp
from dllm_backend.models.families.causal import QWEN3
from dllm_backend.models.family import Family
from dllm_backend.models.layers import Experts
from dllm_backend.models.weights import Weights


class Sdar(Family):
    name = "SDAR"
    architectures = ("SDARForCausalLM",)
    layouts = {"masks": Layout("grid")}
    block_size = 4
    mask_token_id = 151669
    stop_token_ids = (151645, 151643)
    fixed = QWEN3

    @classmethod
    def block_size_in(cls, model_name: str) -> int | None:
        """As in SDAR-4B-Chat-b16."""
        found = re.search(r"[-_]b(4|8|16|32|64)(?![^-_.])", model_name.lower())
        return int(found[1]) if found else None


class SdarMoe(Sdar):
    name = "SDAR-MoE"
    architectures = ("SDARMoeForCausalLM",)

    @classmethod
    def mixture(cls, config: DecoderConfig, weights: Weights, name: str, layer: int) -> Mlp | None:
        raw, hidden = config.raw, config.hidden_size
        if layer in (raw.get("mlp_only_layers") or ()):
            return None
        if (layer + 1) % raw.get("decoder_sparse_step", 1):
            return None
        count, top_k = raw["num_experts"], raw["num_experts_per_tok"]
        size = raw["moe_intermediate_size"]
        router = weights.tensor(f"{name}.gate.weight", count, hidden)
        experts = Experts(weights, f"{name}.experts", count, top_k, hidden, size)

        def mix(x: Tensor, positions: Tensor) -> Tensor:
            shares, chosen = F.linear(x, router).float().softmax(-1).topk(top_k)
            if raw.get("norm_topk_prob"):
                shares /= shares.sum(-1, keepdim=True)
            return experts(x, chosen, shares)

        return mix
