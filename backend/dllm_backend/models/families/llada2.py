"""LLaDA2: sigmoid-routed experts beside a shared one, on a grid of 32."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from dllm_backend.errors import StartupError
from dllm_backend.kernels.mixture.experts import ExpertSizes
from dllm_backend.kernels.mixture.router import RoutingRule
from dllm_backend.layout import Layout
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config, DecoderConfig, require
from dllm_backend.models.family import Family
from dllm_backend.models.layers import MixtureConfig


class Llada20(Family):
    name = "LLaDA2.0"
    architectures = ("LLaDA2MoeModelLM",)
    layouts = {"masks": Layout("grid")}
    block_size = 32
    mask_token_id = 156895
    stop_token_ids = (156892, 156900)
    renames = {
        "embed_tokens": "word_embeddings",
        "self_attn.qkv_proj": "attention.query_key_value",
        "self_attn.q_norm": "attention.query_layernorm",
        "self_attn.k_norm": "attention.key_layernorm",
        "self_attn.o_proj": "attention.dense",
    }

    @classmethod
    def doubt(cls, checkpoint: Checkpoint, model_name: str) -> str | None:
        edits = "delete_token_id" in checkpoint.read_json("config.json")
        if (edits or "llada2.2" in model_name.lower()) and not issubclass(cls, Llada22):
            return "it looks like LLaDA2.2, but config.json has no expert_capacity"
        return None

    @classmethod
    def read_config(cls, config: Config) -> DecoderConfig:
        require(config, "score_function", "sigmoid")
        require(config, "norm_topk_prob", True)
        require(config, "norm_head", False)
        if bool(config.get("expert_capacity")) != issubclass(cls, Llada22):
            raise StartupError(
                f"the setting family names {cls.name}, but LLaDA2.2, and no other, "
                "has expert_capacity in config.json; correct the setting or remove it"
            )
        rotary = {"partial_rotary_factor": 0.5}  # as its class has it
        if config.get("rotary_dim") and config.get("head_dim"):
            rotary = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]}
        return DecoderConfig.read(
            {**rotary, **config, "use_sliding_window": False},  # its own code ignores the window
            qk_norm=config.get("use_qk_norm", True),
            qkv_bias=config.get("use_qkv_bias", False),
            output_bias=config.get("use_bias", False),
        )

    @classmethod
    def mixture(cls, config: DecoderConfig, layer: int) -> MixtureConfig | None:
        raw = config.raw
        if layer < raw["first_k_dense_replace"]:
            return None
        count, top_k = raw["num_experts"], raw["num_experts_per_tok"]
        if capacity := raw.get("expert_capacity"):
            limits = {"block": raw.get("block_size", 32), "capacity": capacity}
        else:
            limits = {"groups": raw["n_group"], "kept_groups": raw["topk_group"]}
        rule = RoutingRule(
            top_k,
            "sigmoid",
            normalizes=top_k > 1,
            scale=float(raw["routed_scaling_factor"]),
            **limits,
        )
        sizes = ExpertSizes(count, top_k, config.hidden_size, raw["moe_intermediate_size"])
        return MixtureConfig(sizes, rule, sizes.inner * raw["num_shared_experts"], has_bias=True)


class Llada21(Llada20):
    name = "LLaDA2.1"
    algorithm = "joint_threshold"
    algorithm_defaults = {"joint_threshold": {"threshold": 0.7, "edit_threshold": 0.5}}

    @classmethod
    def claims(cls, config: Config, model_name: str) -> bool:
        return "llada2.1" in PurePath(model_name).name.lower()  # its config is that of 2.0


class Llada22(Llada21):
    name = "LLaDA2.2"
    algorithm = "joint_threshold_indel"
    has_one_width = True

    @classmethod
    def claims(cls, config: Config, model_name: str) -> bool:
        return bool(config.get("expert_capacity"))

    @classmethod
    def read_algorithm_defaults(
        cls, config: Config, generation_config: Config
    ) -> Mapping[str, Mapping[str, Any]]:
        ids = {"delete_token_id": 156930, "split_token_id": 156931}
        return {cls.algorithm: {key: config.get(key, ids[key]) for key in ids}}
