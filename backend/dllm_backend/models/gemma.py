"""DiffusionGemma's text network. Context rows and canvas rows share all weights but a few."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.attention.layer import Attention, Heads, Rotation
from dllm_backend.models.layers import Activation, Experts, GatedMlp, Rotary, qk_gain, rms_norm
from dllm_backend.models.network import ModelInput, Network
from dllm_backend.models.weights import Section, Weights

DECODER, ENCODER = "model.decoder", "model.encoder.language_model"
gelu = partial(F.gelu, approximate="tanh")


class SelfAttention:
    def __init__(self, config: Any, weights: Weights, layer: int, rotary: Rotary) -> None:
        name, own = f"{DECODER}.layers.{layer}.self_attn", config.per_layer_config[layer]
        heads, kv_heads, size = config.num_attention_heads, own.num_key_value_heads, own.head_dim
        slides = config.layer_types[layer] == "sliding_attention"
        self.kv_shape = kv_heads, size
        self._heads, self._eps, self._slides = heads, config.rms_norm_eps, slides
        q, kv = Section(heads, size), Section(kv_heads, size, may_repeat=True)
        parts = {f"{name}.q_proj": [q], f"{name}.k_proj": [kv]}
        if slides:  # a global layer's values come from its raw keys
            parts[f"{name}.v_proj"] = [kv]
        self._qkv = weights.column_linear(parts, config.hidden_size)
        self._out = weights.row_linear(f"{name}.o_proj", config.hidden_size, q)
        self._qk_norm = qk_gain(weights, name, heads, kv_heads, size)
        window = config.sliding_window if slides else 0
        own_heads = Heads(heads, kv_heads, size, rotary.pairs, scale=1.0, window=window)
        self._attend = Attention(weights.kernels, layer, own_heads)

    def __call__(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> Tensor:
        (kv_heads, size), heads = self.kv_shape, self._heads
        qkv = F.rms_norm(self._qkv(x).unflatten(1, (-1, size)), [size], eps=self._eps)
        if not self._slides:
            qkv = torch.cat([qkv, qkv[:, heads:]], 1)
        qkv[:, : heads + kv_heads].mul_(self._qk_norm)
        return self._out(self._attend(qkv, rotation, inputs.context))


class Mixture:
    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        hidden, count, size = config.hidden_size, config.num_experts, config.moe_intermediate_size
        self._chosen, self._eps = config.top_k_experts, config.rms_norm_eps
        self._scale = weights.tensor(f"{name}.router.scale", hidden, scale=hidden**-0.5)
        self._router = weights.tensor(f"{name}.router.proj.weight", count, hidden)
        self._expert_scale = weights.tensor(f"{name}.router.per_expert_scale", count)
        self._experts = Experts(weights, f"{name}.experts", count, self._chosen, hidden, size, gelu)
        self._norm = rms_norm(weights, f"{name}.pre_feedforward_layernorm_2", hidden, self._eps)

    def __call__(self, x: Tensor) -> Tensor:
        scores = F.linear(F.rms_norm(x, x.shape[-1:], self._scale, self._eps), self._router)
        best, chosen = scores.float().topk(self._chosen)
        return self._experts(self._norm(x), chosen, best.softmax(-1) * self._expert_scale[chosen])


class Layer:
    def __init__(self, config: Any, weights: Weights, layer: int, rotary: Rotary) -> None:
        name, hidden = f"{DECODER}.layers.{layer}", config.hidden_size

        def norm(part: str) -> Activation:
            return rms_norm(weights, f"{name}.{part}", hidden, config.rms_norm_eps)

        self.kind = config.layer_types[layer]
        self.attention = SelfAttention(config, weights, layer, rotary)
        self._before_attention = norm("input_layernorm")
        self._after_attention = norm("post_attention_layernorm")
        self._mlp = GatedMlp(
            weights, f"{name}.mlp", hidden, config.intermediate_size, activation=gelu
        )
        self._mixture = Mixture(config, weights, name)
        self._before_mlp = norm("pre_feedforward_layernorm")
        self._after_mlp = norm("post_feedforward_layernorm_1")
        self._after_mixture = norm("post_feedforward_layernorm_2")
        self._after_both = norm("post_feedforward_layernorm")
        self._canvas_scale = weights.tensor(f"{name}.layer_scalar", 1)
        self._context_scale = weights.tensor(f"{ENCODER}.layers.{layer}.layer_scalar", 1)

    def __call__(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> Tensor:
        assert inputs.in_canvas is not None
        x += self._after_attention(self.attention(self._before_attention(x), rotation, inputs))
        dense = self._after_mlp(self._mlp(self._before_mlp(x)))
        x += self._after_both(dense + self._after_mixture(self._mixture(x)))
        return x.mul_(torch.where(inputs.in_canvas, self._canvas_scale, self._context_scale))


class GemmaDecoder(Network):
    def __init__(self, config: Any, weights: Weights) -> None:
        """`config` is transformers' DiffusionGemmaTextConfig."""
        hidden, precision = config.hidden_size, weights.precision
        self._dtype, self._eps = precision.dtype, config.rms_norm_eps
        self._embed, (project, mix) = weights.tied(
            f"{DECODER}.embed_tokens.weight", config.vocab_size, hidden, soft=True
        )
        self._scale = torch.tensor(hidden**0.5).to(self._dtype).item()  # rounded, as in training
        cap, dtype, scale = config.final_logit_softcapping, self._dtype, self._scale
        self.head = lambda x: project(x).div_(cap).tanh_().mul_(cap)
        self.soft_embed = lambda probabilities: mix(probabilities.to(dtype)) * scale

        name = f"{DECODER}.self_conditioning"
        self._conditioning_norm = rms_norm(weights, f"{name}.pre_norm", hidden, self._eps)
        self._conditioning = GatedMlp(
            weights, name, hidden, config.intermediate_size, activation=gelu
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
        self.kv_shapes = [layer.attention.kv_shape for layer in self._layers]
        weights.skip("model.encoder.vision_tower.", "model.encoder.embed_vision.")

    def __call__(self, inputs: ModelInput) -> Tensor:
        assert inputs.in_canvas is not None and inputs.conditioning is not None
        x = inputs.with_images(self._embed(inputs.tokens).to(self._dtype) * self._scale)
        signal = self._conditioning(self._conditioning_norm(inputs.conditioning.to(self._dtype)))
        x = F.rms_norm(x + signal, x.shape[-1:], eps=self._eps).where(inputs.in_canvas, x)
        rotations = {kind: rotary.at(inputs.positions) for kind, rotary in self._rotaries.items()}
        for layer in self._layers:
            x = layer(x, rotations[layer.kind], inputs)
        return self._norm(x)
