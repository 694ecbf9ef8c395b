"""DiffusionGemma's text network. Context rows and canvas rows share all weights but a few."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.attention.layer import Attention, Heads, Rotation
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.mixture.experts import ExpertSizes
from dllm_backend.kernels.mixture.router import RoutingRule
from dllm_backend.kernels.residual import BranchScales, JoinBranches, Sandwich
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.kernels.tempering import Softcap
from dllm_backend.models.layers import GatedMlp, Rotary, qk_gain, rms_norm, router
from dllm_backend.models.network import CachedLayer, ModelInput, Network, Sizes
from dllm_backend.models.slices import Section
from dllm_backend.models.weights import Weights

DECODER, ENCODER = "model.decoder", "model.encoder.language_model"


class SelfAttention:
    def __init__(
        self, config: Any, weights: Weights, layer: int, norm: RmsNorm, rotary: Rotary
    ) -> None:
        name, own = f"{DECODER}.layers.{layer}.self_attn", config.per_layer_config[layer]
        heads, kv_heads, size = config.num_attention_heads, own.num_key_value_heads, own.head_dim
        slides = config.layer_types[layer] == "sliding_attention"
        q, kv = Section(heads, size), Section(kv_heads, size)
        parts = {f"{name}.q_proj": [q], f"{name}.k_proj": [kv]}
        if slides:
            parts[f"{name}.v_proj"] = [kv]
        self._qkv = weights.column_linear(parts, config.hidden_size, neighbours=Neighbours(norm))
        self._out = weights.row_linear(f"{name}.o_proj", config.hidden_size, q)
        heads, kv_heads = weights.share(q).units, weights.share(kv).units
        self.heads = Heads(
            heads,
            kv_heads,
            size,
            rotary.pairs,
            scale=1.0,
            window=config.sliding_window if slides else 0,
            gain=qk_gain(weights, name, heads, kv_heads, size),
            eps=config.rms_norm_eps,
            values="normed" if slides else "normed keys",
        )
        self._attend = Attention(weights.kernels, layer, self.heads)

    def __call__(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> Tensor:
        qkv = self._qkv(x).unflatten(1, (-1, self.heads.size))
        return self._out(self._attend(qkv, rotation, inputs.context))


class Layer:
    """Attention, and then a dense MLP beside the experts. Each has a norm before and after."""

    def __init__(self, config: Any, weights: Weights, layer: int, rotary: Rotary) -> None:
        name, hidden, eps = f"{DECODER}.layers.{layer}", config.hidden_size, config.rms_norm_eps
        kernels, count, top_k = weights.kernels, config.num_experts, config.top_k_experts

        def norm(part: str) -> RmsNorm:
            return rms_norm(weights, f"{name}.{part}", hidden, eps)

        self.kind = config.layer_types[layer]
        self.attention = SelfAttention(config, weights, layer, norm("input_layernorm"), rotary)
        router_gain = weights.tensor(f"{name}.router.scale", hidden, scale=hidden**-0.5)
        before = [norm(f"pre_feedforward_layernorm{end}") for end in ("", "_2")]
        before.append(RmsNorm(kernels, router_gain, eps))
        self._add_attention = Sandwich(kernels, norm("post_attention_layernorm"), before)

        self._mlp = GatedMlp(
            weights, f"{name}.mlp", hidden, config.intermediate_size, activation="gelu"
        )
        sizes = ExpertSizes(count, top_k, hidden, config.moe_intermediate_size)
        expert_scales = weights.tensor(f"{name}.router.per_expert_scale", count)
        rule = RoutingRule(top_k, expert_scales=expert_scales)
        self._route = router(weights, f"{name}.router.proj", sizes, rule)
        self._experts = weights.experts(f"{name}.experts", sizes, "gelu")

        after = [norm(f"post_feedforward_layernorm{end}") for end in ("_1", "_2", "")]
        scales = BranchScales(
            canvas=weights.tensor(f"{name}.layer_scalar", 1),
            context=weights.tensor(f"{ENCODER}.layers.{layer}.layer_scalar", 1),
        )
        self._ranks = weights.ranks
        self._join = JoinBranches(kernels, after, scales, top_k if self._ranks.size == 1 else 1)

    def update_(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> None:
        assert inputs.in_canvas is not None
        attended = self.attention(x, rotation, inputs)
        for_mlp, for_experts, for_router = self._add_attention(x, attended)
        parts = self._experts(for_experts, self._route(for_router, inputs.positions))
        if self._ranks.size > 1:
            parts = self._ranks.sum_(parts.sum(1, keepdim=True))
        self._join(x, self._mlp(for_mlp), parts, inputs.in_canvas)


class GemmaDecoder(Network):
    def __init__(self, config: Any, weights: Weights) -> None:
        """`config` is transformers' DiffusionGemmaTextConfig."""
        hidden, precision = config.hidden_size, weights.precision
        self._dtype, self._eps = precision.dtype, config.rms_norm_eps
        weights.stored.merge_ties(ENCODER, DECODER, keep=("layer_scalar",))
        weights.stored.merge_ties("lm_head.", f"{DECODER}.embed_tokens.")
        self._embed, project, mix = weights.tied(
            f"{DECODER}.embed_tokens.weight", config.vocab_size, hidden, soft=True
        )
        self._scale = torch.tensor(hidden**0.5).to(self._dtype).item()  # rounded, as in training
        cap = Softcap(weights.kernels, config.vocab_size, config.final_logit_softcapping)
        dtype, scale = self._dtype, self._scale
        assert mix
        self.head = lambda x: cap(project(x))
        self.soft_embed = lambda probabilities: mix(probabilities.to(dtype)) * scale

        name = f"{DECODER}.self_conditioning"
        self._conditioning_norm = rms_norm(weights, f"{name}.pre_norm", hidden, self._eps)
        self._conditioning = GatedMlp(
            weights, name, hidden, config.intermediate_size, activation="gelu"
        )
        kinds = config.layer_types
        sizes = {kind: config.per_layer_config[i].head_dim for i, kind in enumerate(kinds)}
        self._rotaries = {
            kind: Rotary(config.rope_parameters[kind], size, 0, precision)
            for kind, size in sizes.items()
        }
        self._layers = [
            Layer(config, weights, i, self._rotaries[kinds[i]])
            for i in range(config.num_hidden_layers)
        ]
        self._norm = rms_norm(weights, f"{DECODER}.norm", hidden, self._eps)
        self.heads = [layer.attention.heads for layer in self._layers]
        weights.tie(ENCODER, DECODER)
        weights.skip("model.encoder.vision_tower.", "model.encoder.embed_vision.")

    def __call__(self, inputs: ModelInput) -> Tensor:
        assert inputs.in_canvas is not None and inputs.conditioning is not None
        x = inputs.with_images(self._embed(inputs.tokens).to(self._dtype) * self._scale)
        signal = self._conditioning(self._conditioning_norm(inputs.conditioning.to(self._dtype)))
        x = F.rms_norm(x + signal, x.shape[-1:], eps=self._eps).where(inputs.in_canvas, x)
        rotations = {kind: rotary.at(inputs.positions) for kind, rotary in self._rotaries.items()}
        for layer in self._layers:
            layer.update_(x, rotations[layer.kind], inputs)
        return self._norm(x)


def gemma_sizes(config: Any) -> Sizes:
    hidden, dense = config.hidden_size, 3 * config.intermediate_size
    widths, layers = dense, []  # the first is the MLP for self-conditioning
    for index, kind in enumerate(config.layer_types):
        own, slides = config.per_layer_config[index], kind == "sliding_attention"
        heads = 2 * config.num_attention_heads + (1 + slides) * own.num_key_value_heads
        widths += (
            heads * own.head_dim + dense + 3 * config.num_experts * config.moe_intermediate_size
        )
        layers.append(
            CachedLayer(own.num_key_value_heads, own.head_dim, config.sliding_window * slides)
        )
    others = len(layers) * hidden * (8 + config.num_experts)
    experts = 3 * config.num_experts * config.moe_intermediate_size
    adapted = widths + len(layers) * (7 * hidden - experts) + 4 * hidden + config.vocab_size
    return Sizes(hidden * widths, others, True, layers, has_soft_embedding=True, adapted=adapted)
