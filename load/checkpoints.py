"""Random SDAR checkpoints of realistic shapes, stored as bfloat16 as real ones are."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dllm_backend.settings import BUNDLED_MODEL

BLOCK = 4
ROPE_THETA = 10000.0


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    mask: int = 1
    experts: int = 0  # with 8 chosen, each of width `mlp`
    block: int = BLOCK

    def products(self) -> list[tuple[int, int]]:
        """[out, in] of a dense model's matmuls. QKV and gate/up are fused; the head is last."""
        inner = self.heads * self.head_dim
        fused = (self.heads + 2 * self.kv_heads) * self.head_dim
        hidden = self.hidden
        layer = [(fused, hidden), (hidden, inner), (2 * self.mlp, hidden), (hidden, self.mlp)]
        return [*layer * self.layers, (self.vocab, hidden)]


BENCH = Shape(30, 576, 9, 3, 64, 1536, 49152)
BENCH_EXPERTS = Shape(12, 576, 9, 3, 64, 192, 49152, experts=64)
SDAR_1_7B = Shape(28, 2048, 16, 8, 128, 6144, 151936)
# LLaDA2.0-mini's layers. The vocabulary is cut as the layers are, so the experts keep their share.
MIXTURE = Shape(3, 2048, 16, 4, 128, 512, 24576, experts=256, block=32)


def write(shape: Shape, folder: Path, device: str = "cpu") -> Path:
    generator = torch.Generator(device).manual_seed(0)
    hidden = shape.hidden
    tensors = {}

    def matrix(name: str, outputs: int, inputs: int, gain: float = 1.0) -> None:
        values = (
            torch.randn(outputs, inputs, generator=generator, device=device) * gain / inputs**0.5
        )
        tensors[f"{name}.weight"] = values.bfloat16().cpu()

    def norm(name: str, size: int) -> None:
        tensors[f"{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)

    matrix("model.embed_tokens", shape.vocab, hidden, hidden**0.5)
    matrix("lm_head", shape.vocab, hidden, 2)
    tensors["lm_head.weight"][shape.mask] = 0  # SGLang would write the mask, and stall on it
    norm("model.norm", hidden)
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        for x, heads in zip("qkv", (shape.heads, shape.kv_heads, shape.kv_heads), strict=True):
            matrix(f"{layer}.self_attn.{x}_proj", heads * shape.head_dim, hidden)
        matrix(f"{layer}.self_attn.o_proj", hidden, shape.heads * shape.head_dim)
        for mlp in [f"mlp.experts.{index}" for index in range(shape.experts)] or ["mlp"]:
            matrix(f"{layer}.{mlp}.gate_proj", shape.mlp, hidden)
            matrix(f"{layer}.{mlp}.up_proj", shape.mlp, hidden)
            matrix(f"{layer}.{mlp}.down_proj", hidden, shape.mlp)
        if shape.experts:
            matrix(f"{layer}.mlp.gate", shape.experts, hidden)
        for name in ("input_layernorm", "post_attention_layernorm"):
            norm(f"{layer}.{name}", hidden)
        for name in ("q_norm", "k_norm"):
            norm(f"{layer}.self_attn.{name}", shape.head_dim)

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(BUNDLED_MODEL / name, folder)
    (folder / "config.json").write_text(json.dumps(config(shape)), "utf-8")
    return folder


def write_adapter(model: Path, folder: Path, rank: int, seed: int, layers: str = "") -> Path:
    """In PEFT's format, for each projection whose name has this pattern."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, weight in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight") and re.search(layers, name):
            stem, (outputs, inputs) = (
                "base_model.model." + name.removesuffix(".weight"),
                weight.shape,
            )
            down, up = (torch.randn(n, rank, generator=generator) for n in (inputs, outputs))
            factors[f"{stem}.lora_A.weight"] = down.T.contiguous() / inputs**0.5
            factors[f"{stem}.lora_B.weight"] = up * 0.3 / rank**0.5
    folder.mkdir(parents=True)
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings), "utf-8")
    return folder


def config(shape: Shape) -> dict[str, object]:
    mixture = {
        "architectures": ["SDARMoeForCausalLM"],
        "model_type": "sdar_moe",
        "num_experts": shape.experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": shape.mlp,
        "norm_topk_prob": True,
    }
    return {
        "architectures": ["SDARForCausalLM"],
        "model_type": "sdar",
        "vocab_size": shape.vocab,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": ROPE_THETA,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "mask_token_id": shape.mask,
        "block_size": shape.block,
        "eos_token_id": 0,
        **(mixture if shape.experts else {}),
    }
