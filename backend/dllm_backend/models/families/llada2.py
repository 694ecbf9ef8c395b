"""LLaDA2: sigmoid-routed experts beside a shared one, on a grid of 32."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.layout import Layout
from dllm_backend.models.config import Config, DecoderConfig, require
from dllm_backend.models.decoder import Mlp
from dllm_backend.models.family import Family
from dllm_backend.models.layers import Experts, GatedMlp
from dllm_backend.models.weights import Weights


class Mixture:
    def __init__(self, config: DecoderConfig, weights: Weights, name: str) -> None:
        raw, hidden = config.raw, config.hidden_size
        count, size = raw["num_experts"], raw["moe_intermediate_size"]
        # float32 whatever the model computes in: near-tied scores decide which experts run.
        self._router = weights.tensor(f"{name}.gate.weight", count, hidden, dtype=torch.float32)
        self._bias = weights.tensor(f"{name}.gate.expert_bias", count, dtype=torch.float32)
        self._top_k, self._scale = raw["num_experts_per_tok"], raw["routed_scaling_factor"]
        self._experts = Experts(weights, f"{name}.experts", count, self._top_k, hidden, size)
        shared = size * raw["num_shared_experts"]
        self._shared = GatedMlp(weights, f"{name}.shared_experts", hidden, shared)
        self._capacity, self._block = raw.get("expert_capacity"), raw.get("block_size", 32)
        self._groups = (1, 1) if self._capacity else (raw["n_group"], raw["topk_group"])

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        scores = F.linear(x.float(), self._router).sigmoid_()
        biased = scores + self._bias
        allowed = self._by_block(biased, positions) if self._capacity else self._by_group(biased)
        chosen = biased.masked_fill_(~allowed, -torch.inf).topk(self._top_k).indices
        shares = scores.gather(1, chosen)
        if self._top_k > 1:
            shares /= shares.sum(-1, keepdim=True) + 1e-20
        return self._experts(x, chosen, shares * self._scale).add_(self._shared(x))

    def _by_group(self, biased: Tensor) -> Tensor:
        count, kept = self._groups
        groups = biased.unflatten(1, (count, -1))
        is_kept = _is_among_best(groups.topk(2).values.sum(-1), kept)
        return is_kept[..., None].expand_as(groups).flatten(1)

    def _by_block(self, biased: Tensor, positions: Tensor) -> Tensor:
        """A pass holds whole blocks, so a row at a multiple of the block size starts one."""
        assert self._capacity
        block = ((positions % self._block == 0).cumsum(0) - 1)[:, None].expand_as(biased)
        best = torch.full_like(biased, -torch.inf).scatter_reduce_(0, block, biased, "amax")
        return _is_among_best(best, self._capacity).gather(0, block)


def _is_among_best(scores: Tensor, count: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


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
    def read_config(cls, config: Config) -> DecoderConfig:
        require(config, "score_function", "sigmoid")
        require(config, "norm_topk_prob", True)
        require(config, "norm_head", False)
        if bool(config.get("expert_capacity")) != issubclass(cls, Llada22):
            raise StartupError(
                f"the setting family names {cls.name}, but LLaDA2.2, and no other, "
                "has expert_capacity in config.json; correct the setting or remove it"
            )
        rotary = {}
        if config.get("rotary_dim") and config.get("head_dim"):
            rotary = {"partial_rotary_factor": config["rotary_dim"] / config["head_dim"]}
        return DecoderConfig.read(
            {**rotary, **config, "use_sliding_window": False},  # its own code ignores the window
            qk_norm=config.get("use_qk_norm", True),
            qkv_bias=config.get("use_qkv_bias", False),
            output_bias=config.get("use_bias", False),
        )

    @classmethod
    def mixture(cls, config: DecoderConfig, weights: Weights, name: str, layer: int) -> Mlp | None:
        is_dense = layer < config.raw["first_k_dense_replace"]
        return None if is_dense else Mixture(config, weights, name)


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
