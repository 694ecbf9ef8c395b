"""LLaDA-MoE: softmax-routed experts under full attention."""

from typing import ClassVar

from dllm_backend.kernels.mixture.experts import ExpertSizes
from dllm_backend.kernels.mixture.router import RoutingRule
from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, DecoderConfig, number, require, size
from dllm_backend.models.family import Family
from dllm_backend.models.layers import MixtureConfig


class LladaMoe2(Family):
    name = "LLaDA-MoE v2"
    architectures: ClassVar[tuple[str, ...]] = ("LLaDAMoEv2ModelLM",)
    layouts = {"masks": Layout("full")}
    block_size = 32
    algorithm = "fixed_steps"
    mask_token_id = 156895
    stop_token_ids = (156892, 156900)
    renames = {"mlp.shared_experts": "shared_expert"}

    @classmethod
    def read_config(cls, config: Config) -> DecoderConfig:
        for key in ("clip_qkv", "router_num_group"):
            require(config, key)
        require(config, "moe_router_score_function", "softmax")
        require(config, "moe_router_enable_expert_bias", False)
        require(config, "partial_rotary_factor", 1)
        dense = {"intermediate_size": size(config, "dense_intermediate_size")}
        read = {"rms_norm_eps": 1e-5, **config, **dense}
        return DecoderConfig.read(read, qk_norm=bool(config.get("qk_layernorm")))

    @classmethod
    def mixture(cls, config: DecoderConfig, layer: int) -> MixtureConfig | None:
        raw = config.raw
        if not raw["moe_layer_freq"][layer]:
            return None
        top_k, width = size(raw, "num_experts_per_tok"), size(raw, "expert_intermediate_size")
        sizes = ExpertSizes(size(raw, "num_experts"), top_k, config.hidden_size, width)
        scale = number(raw, "routed_scaling_factor", 1)
        rule = RoutingRule(top_k, normalizes=bool(raw.get("norm_topk_prob")), scale=scale)
        return MixtureConfig(sizes, rule, raw.get("shared_expert_intermediate_size") or 0)


class LladaMoe(LladaMoe2):
    name = "LLaDA-MoE"
    architectures = ("LLaDAMoEModel", "LLaDAMoEModelLM")

    @classmethod
    def read_config(cls, config: Config) -> DecoderConfig:
        # Its code neither normalizes nor scales, whatever the config says.
        return super().read_config({**config, "norm_topk_prob": False, "routed_scaling_factor": 1})
