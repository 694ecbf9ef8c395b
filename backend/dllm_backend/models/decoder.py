"""The Llama-like decoder that most families share."""

from collections.abc import Sequence

from torch import Tensor

from dllm_backend.kernels.attention.layer import Attention, Heads, Rotation
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.layers import GatedMlp, Mixture, MixtureConfig, Rotary, qk_gain, rms_norm
from dllm_backend.models.network import CachedLayer, ModelInput, Network, Sizes
from dllm_backend.models.slices import Section
from dllm_backend.models.weights import Weights


class SelfAttention:
    def __init__(
        self, config: DecoderConfig, weights: Weights, layer: int, norm: RmsNorm, rotary: Rotary
    ) -> None:
        name, hidden = f"model.layers.{layer}.self_attn", config.hidden_size
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_dim
        q, kv = Section(heads, size), Section(kv_heads, size)
        parts = {f"{name}.q_proj": [q], f"{name}.k_proj": [kv], f"{name}.v_proj": [kv]}
        if weights.has(f"{name}.qkv_proj.weight"):
            parts = {f"{name}.qkv_proj": [q, kv, kv]}
        self._qkv = weights.column_linear(
            parts, hidden, bias=config.qkv_bias, neighbours=Neighbours(norm)
        )
        self._out = weights.row_linear(
            f"{name}.o_proj", hidden, q, bias=config.output_bias, adds=True
        )
        heads, kv_heads = weights.share(q).units, weights.share(kv).units
        gain = qk_gain(weights, name, heads, kv_heads, size) if config.qk_norm else None
        self.heads = Heads(
            heads, kv_heads, size, rotary.pairs, size**-0.5, gain=gain, eps=config.norm_eps
        )
        self._attend = Attention(weights.kernels, layer, self.heads)

    def update_(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> None:
        """x += attention(norm(x))."""
        qkv = self._qkv(x).view(x.shape[0], -1, self.heads.size)
        self._out(self._attend(qkv, rotation, inputs.context), x)


class Layer:
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        layer: int,
        rotary: Rotary,
        mixture: MixtureConfig | None,
    ) -> None:
        name, hidden, eps = f"model.layers.{layer}", config.hidden_size, config.norm_eps
        attention_norm = rms_norm(weights, f"{name}.input_layernorm", hidden, eps)
        self.attention = SelfAttention(config, weights, layer, attention_norm, rotary)
        self._mlp_norm = rms_norm(weights, f"{name}.post_attention_layernorm", hidden, eps)
        name += ".mlp"
        self._mlp: Mixture | GatedMlp
        if mixture:
            self._mlp = Mixture(weights, name, mixture)
        else:
            size, norm = config.mlp_size, self._mlp_norm
            self._mlp = GatedMlp(
                weights, name, hidden, size, bias=config.mlp_bias, norm=norm, adds=True
            )

    def update_(self, x: Tensor, rotation: Rotation, inputs: ModelInput) -> None:
        self.attention.update_(x, rotation, inputs)
        if isinstance(self._mlp, GatedMlp):
            self._mlp(x, x)
        else:
            self._mlp.add_to(x, self._mlp_norm(x), inputs.positions)


class Decoder(Network):
    def __init__(
        self, config: DecoderConfig, weights: Weights, mixtures: Sequence[MixtureConfig | None]
    ) -> None:
        """`mixtures` has each layer's, or None for a dense one."""
        self._dtype = weights.precision.dtype
        self._rotary = Rotary(config.rope, config.head_dim, config.max_positions, weights.precision)
        shape = (config.vocab_size, config.hidden_size)
        # A tied checkpoint may store either or both. If they differ, transformers keeps both.
        head, table = map(weights.own_name, ("lm_head.", "model.embed_tokens."))
        if config.tied_head and not weights.stored.differ(head, table):
            weights.stored.merge_ties(head, table)
        if config.tied_head and not weights.has("lm_head.weight"):
            self._embed, self.head, _ = weights.tied("model.embed_tokens.weight", *shape)
        else:
            self.head = weights.head("lm_head.weight", *shape)
            self._embed = weights.embedding("model.embed_tokens.weight", *shape)
        self._layers = [
            Layer(config, weights, layer, self._rotary, own) for layer, own in enumerate(mixtures)
        ]
        self.heads = [layer.attention.heads for layer in self._layers]
        self._norm = rms_norm(weights, "model.norm", config.hidden_size, config.norm_eps)

    def __call__(self, inputs: ModelInput) -> Tensor:
        x = inputs.with_images(self._embed(inputs.tokens).to(self._dtype))
        rotation = self._rotary.at(inputs.positions)
        for layer in self._layers:
            layer.update_(x, rotation, inputs)
        return self._norm(x)


def decoder_sizes(config: DecoderConfig, mixtures: Sequence[MixtureConfig | None]) -> Sizes:
    hidden, head = config.hidden_size, config.head_dim
    widths = (
        own.sizes.experts * own.sizes.inner + own.shared if own else config.mlp_size
        for own in mixtures
    )
    dense = (own.shared if own else config.mlp_size for own in mixtures)
    attention = 2 * (config.heads + config.kv_heads) * head
    return Sizes(
        matrices=hidden * sum(attention + 3 * width for width in widths),
        others=hidden * sum(2 + (own.sizes.experts if own else 0) for own in mixtures),
        is_tied=config.tied_head,
        adapted=sum(4 * hidden + attention + 3 * (hidden + own) * bool(own) for own in dense)
        + hidden
        + config.vocab_size,
        layers=[CachedLayer(config.kv_heads, head)] * config.layers,
    )
