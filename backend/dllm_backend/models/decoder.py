"""The decoder that most families share. Every activation is [rows, ...], with no batch axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.attention import PagedAttention
from dllm_backend.models.config import DecoderConfig
from dllm_backend.models.rotary import Rotary, Rotation
from dllm_backend.models.weights import Weights


class Attention:
    def __init__(self, config: DecoderConfig, weights: Weights, layer: int) -> None:
        name = f"model.layers.{layer}.self_attn"
        heads, kv_heads, size = config.heads, config.kv_heads, config.head_dim
        self._config, self._layer = config, layer
        parts = {
            f"{name}.{x}_proj": n * size
            for x, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        }
        self._qkv = weights.linear(parts, config.hidden_size, bias=config.qkv_bias)
        self._out = weights.linear(
            {f"{name}.o_proj": config.hidden_size}, heads * size, bias=config.output_bias
        )
        self._qk_norm = None  # [heads + kv_heads, head_dim], so one call serves both
        if config.qk_norm:
            q, k = (weights.tensor(f"{name}.{x}_norm.weight", size) for x in "qk")
            self._qk_norm = torch.cat([q.expand(heads, -1), k.expand(kv_heads, -1)])

    def __call__(self, x: Tensor, rotation: Rotation, attend: PagedAttention) -> Tensor:
        config = self._config
        qkv = self._qkv(x).unflatten(1, (-1, config.head_dim))
        qk = qkv[:, : config.heads + config.kv_heads]
        if self._qk_norm is not None:
            torch.mul(F.rms_norm(qk, [config.head_dim], eps=config.norm_eps), self._qk_norm, out=qk)
        rotation.apply_(qk)
        q, kv = qkv.tensor_split([config.heads], 1)
        return self._out(attend(self._layer, q, kv, config.head_dim**-0.5))


class GatedMlp:
    def __init__(self, weights: Weights, name: str, hidden: int, size: int, bias: bool) -> None:
        parts = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        self._gate_up = weights.linear(parts, hidden, bias=bias)
        self._down = weights.linear({f"{name}.down_proj": hidden}, size, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self._gate_up(x).chunk(2, -1)
        return self._down(F.silu(gate).mul_(up))


class RmsNorm:
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight, self._eps = weights.tensor(f"{name}.weight", size), eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self._weight, self._eps)


class Layer:
    def __init__(self, config: DecoderConfig, weights: Weights, layer: int) -> None:
        name, hidden, eps = f"model.layers.{layer}", config.hidden_size, config.norm_eps
        self._attention_norm = RmsNorm(weights, f"{name}.input_layernorm", hidden, eps)
        self._attention = Attention(config, weights, layer)
        self._mlp_norm = RmsNorm(weights, f"{name}.post_attention_layernorm", hidden, eps)
        self._mlp = GatedMlp(weights, f"{name}.mlp", hidden, config.mlp_size, config.mlp_bias)

    def __call__(self, x: Tensor, rotation: Rotation, attend: PagedAttention) -> Tensor:
        x += self._attention(self._attention_norm(x), rotation, attend)
        x += self._mlp(self._mlp_norm(x))
        return x


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.kv_shapes = [(config.kv_heads, config.head_dim)] * config.layers
        self._dtype = weights.dtype
        self._rotary = Rotary(config.rope, config.head_dim, config.max_positions, weights.device)
        shape = (config.vocab_size, config.hidden_size)
        # Left in the stored type: only a few of its rows are read in a pass.
        self._embedding = weights.read("model.embed_tokens.weight", *shape).to(weights.device)
        # A tied checkpoint may store the head as well. Then transformers uses that, and so do we.
        stored_head = not config.tied_head or weights.has("lm_head.weight")
        self.head = weights.pack(
            weights.read("lm_head.weight", *shape) if stored_head else self._embedding
        )
        self._layers = [Layer(config, weights, layer) for layer in range(config.layers)]
        self._norm = RmsNorm(weights, "model.norm", config.hidden_size, config.norm_eps)

    def __call__(self, tokens: Tensor, positions: Tensor, attend: PagedAttention) -> Tensor:
        """[rows] -> the final hidden states, [rows, hidden]."""
        x = self._embedding.index_select(0, tokens).to(self._dtype)
        rotation = self._rotary.at(positions, self._dtype)
        for layer in self._layers:
            x = layer(x, rotation, attend)
        return self._norm(x)
