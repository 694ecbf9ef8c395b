"""SDAR: Qwen3's layers, dense or with experts, trained to fill masked blocks on a grid."""

import re

from dllm_backend.kernels.mixture.experts import ExpertSizes
from dllm_backend.kernels.mixture.router import RoutingRule
from dllm_backend.layout import Layout
from dllm_backend.models.config import DecoderConfig, size
from dllm_backend.models.families.causal import QWEN3
from dllm_backend.models.family import Family
from dllm_backend.models.layers import MixtureConfig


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
    def mixture(cls, config: DecoderConfig, layer: int) -> MixtureConfig | None:
        raw, hidden = config.raw, config.hidden_size
        if layer in (raw.get("mlp_only_layers") or ()):
            return None
        if (layer + 1) % raw.get("decoder_sparse_step", 1):
            return None
        top_k = raw["num_experts_per_tok"]
        count = size(raw, "num_experts", raw.get("num_local_experts"))  # as transformers 5 saves it
        sizes = ExpertSizes(count, top_k, hidden, raw["moe_intermediate_size"])
        rule = RoutingRule(top_k, normalizes=bool(raw.get("norm_topk_prob")))
        return MixtureConfig(sizes, rule)
