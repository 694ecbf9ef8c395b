"""The main models' real shapes, with random weights that are made on the device as they are read.

As files they would take 100 GB, and minutes to write.
"""

import contextlib
import gc
import json
import math
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from dllm_backend.models.checkpoint import WeightFiles
from dllm_backend.settings import BUNDLED_MODEL
from load import checkpoints
from load.bench.local import Direct
from load.standin import cuda_path

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    experts: int = 0  # with 8 chosen
    expert_mlp: int = 0


TINY = Sizes(2, 64, 4, 2, 16, 128, 400, experts=16, expert_mlp=32)


@dataclass(frozen=True)
class Model:
    describe: Callable[[Sizes], tuple[Config, Shapes]]
    sizes: Sizes
    width: int  # of a canvas
    crowds: tuple[int, ...]  # how many requests are timed at once
    parameters: dict[str, Any] = field(default_factory=dict)  # these fix the passes per canvas
    quantization: str = "none"

    def with_layers(self, layers: int) -> "Model":
        return replace(self, sizes=replace(self.sizes, layers=layers))

    @property
    def stored_bytes(self) -> int:
        return 2 * sum(map(math.prod, self.describe(self.sizes)[1].values()))


def _mlp(name: str, hidden: int, size: int) -> Shapes:
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    return {f"{name}.{part}_proj.weight": shape for part, shape in shapes.items()}


def _vectors(name: str, parts: str, size: int) -> Shapes:
    return {f"{name}.{part}.weight": (size,) for part in parts.split()}


def _decoder(s: Sizes) -> tuple[Config, Shapes]:
    """What SDAR and LLaDA2 share."""
    shape = checkpoints.Shape(s.layers, s.hidden, s.heads, s.kv_heads, s.head_dim, s.mlp, s.vocab)
    shapes: Shapes = {"lm_head.weight": (s.vocab, s.hidden), "model.norm.weight": (s.hidden,)}
    for layer in range(s.layers):
        norms = "input_layernorm post_attention_layernorm"
        shapes |= _vectors(f"model.layers.{layer}", norms, s.hidden)
    return checkpoints.config(shape), shapes


def _sdar(s: Sizes) -> tuple[Config, Shapes]:
    config, shapes = _decoder(s)
    shapes["model.embed_tokens.weight"] = s.vocab, s.hidden
    for name in (f"model.layers.{layer}" for layer in range(s.layers)):
        for part, heads in zip("qkv", (s.heads, s.kv_heads, s.kv_heads), strict=True):
            shapes[f"{name}.self_attn.{part}_proj.weight"] = heads * s.head_dim, s.hidden
        shapes[f"{name}.self_attn.o_proj.weight"] = s.hidden, s.heads * s.head_dim
        shapes |= _vectors(f"{name}.self_attn", "q_norm k_norm", s.head_dim)
        shapes |= _mlp(f"{name}.mlp", s.hidden, s.mlp)
    return config, shapes


def _llada2(s: Sizes) -> tuple[Config, Shapes]:
    config, shapes = _decoder(s)
    config |= {"architectures": ["LLaDA2MoeModelLM"], "model_type": "llada2_moe", "block_size": 32}
    config |= {"num_experts": s.experts, "moe_intermediate_size": s.expert_mlp}
    config |= {"num_experts_per_tok": 8, "num_shared_experts": 1, "first_k_dense_replace": 1}
    config |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    config |= {"partial_rotary_factor": 0.5}
    shapes["model.word_embeddings.weight"] = s.vocab, s.hidden
    for layer in range(s.layers):
        attention, mlp = f"model.layers.{layer}.attention", f"model.layers.{layer}.mlp"
        fused = (s.heads + 2 * s.kv_heads) * s.head_dim
        shapes[f"{attention}.query_key_value.weight"] = fused, s.hidden
        shapes[f"{attention}.dense.weight"] = s.hidden, s.heads * s.head_dim
        shapes |= _vectors(attention, "query_layernorm key_layernorm", s.head_dim)
        if layer == 0:
            shapes |= _mlp(mlp, s.hidden, s.mlp)
            continue
        shapes[f"{mlp}.gate.weight"] = s.experts, s.hidden
        shapes[f"{mlp}.gate.expert_bias"] = (s.experts,)
        for expert in ["shared_experts", *(f"experts.{n}" for n in range(s.experts))]:
            shapes |= _mlp(f"{mlp}.{expert}", s.hidden, s.expert_mlp)
    return config, shapes


def _diffusion_gemma(s: Sizes) -> tuple[Config, Shapes]:
    """Every sixth layer is global, and so is the last. Those have half as many, larger heads."""
    is_global = [n % 6 == 5 or n == s.layers - 1 for n in range(s.layers)]
    global_kv_heads = max(1, s.kv_heads // 4)
    text = {key: value for key, value in _decoder(s)[0].items() if key.startswith("num_")}
    text |= {"vocab_size": s.vocab, "hidden_size": s.hidden, "intermediate_size": s.mlp}
    text |= {"head_dim": s.head_dim, "global_head_dim": 2 * s.head_dim, "sliding_window": 1024}
    text |= {"num_global_key_value_heads": global_kv_heads, "final_logit_softcapping": 30.0}
    text |= {"num_experts": s.experts, "top_k_experts": 8, "moe_intermediate_size": s.expert_mlp}
    text["layer_types"] = ["full_attention" if own else "sliding_attention" for own in is_global]
    config = {"architectures": ["DiffusionGemmaForBlockDiffusion"], "eos_token_id": 0}
    config |= {"model_type": "diffusion_gemma", "text_config": text, "canvas_length": 256}

    root = "model.decoder"
    shapes: Shapes = {f"{root}.embed_tokens.weight": (s.vocab, s.hidden)}
    shapes |= _vectors(root, "norm self_conditioning.pre_norm", s.hidden)
    shapes |= _mlp(f"{root}.self_conditioning", s.hidden, s.mlp)
    for layer, own in enumerate(is_global):
        name = f"{root}.layers.{layer}"
        size = s.head_dim * (1 + own)
        kv_heads = {"k": global_kv_heads} if own else {"k": s.kv_heads, "v": s.kv_heads}
        for part, heads in {"q": s.heads, **kv_heads}.items():
            shapes[f"{name}.self_attn.{part}_proj.weight"] = heads * size, s.hidden
        shapes[f"{name}.self_attn.o_proj.weight"] = s.hidden, s.heads * size
        shapes |= _vectors(f"{name}.self_attn", "q_norm k_norm", size)
        shapes |= _vectors(name, "input_layernorm post_attention_layernorm", s.hidden)
        for norm in ("pre_{}", "pre_{}_2", "post_{}", "post_{}_1", "post_{}_2"):
            shapes |= _vectors(name, norm.format("feedforward_layernorm"), s.hidden)
        shapes |= _mlp(f"{name}.mlp", s.hidden, s.mlp) | {
            f"{name}.router.scale": (s.hidden,),
            f"{name}.router.proj.weight": (s.experts, s.hidden),
            f"{name}.router.per_expert_scale": (s.experts,),
            f"{name}.experts.gate_up_proj": (s.experts, 2 * s.expert_mlp, s.hidden),
            f"{name}.experts.down_proj": (s.experts, s.hidden, s.expert_mlp),
            f"{name}.layer_scalar": (1,),
            f"model.encoder.language_model.layers.{layer}.layer_scalar": (1,),
        }
    return config, shapes


_SDAR_8B = Model(_sdar, Sizes(36, 4096, 32, 8, 128, 12288, 151936), 4, (1, 16, 128))
_GEMMA_SIZES = Sizes(30, 2816, 16, 8, 256, 2112, 262144, experts=128, expert_mlp=704)
_GEMMA = Model(
    _diffusion_gemma, _GEMMA_SIZES, 256, (1, 8), {"steps": 16, "confidence_threshold": 0}
)
MODELS = {
    "sdar-1.7b": replace(_SDAR_8B, sizes=Sizes(28, 2048, 16, 8, 128, 6144, 151936)),
    "sdar-8b": _SDAR_8B,
    "sdar-8b-int4": replace(_SDAR_8B, quantization="int4"),
    "llada2-mini": Model(
        _llada2, Sizes(20, 2048, 16, 4, 128, 5120, 157184, 256, 512), 32, (1, 16, 64)
    ),
    "diffusion-gemma": _GEMMA,
    "diffusion-gemma-fp8": replace(_GEMMA, quantization="fp8"),
}


def find(name: str, device: str) -> Model:
    model = MODELS[name]
    return model if device == "cuda" else replace(model, sizes=TINY, width=8, crowds=(2,))


class _RandomFile:
    """Stands where an open safetensors file would. A name always gives the same values."""

    def __init__(self, shapes: Shapes, device: str) -> None:
        self._shapes = shapes
        self._generator = torch.Generator(device)

    def get_tensor(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        generator = self._generator.manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        if len(shape) > 1:
            return values.normal_(0, shape[-1] ** -0.5, generator=generator)
        if name.endswith("bias"):
            return values.zero_()
        values.normal_(1, 0.1, generator=generator)
        is_unscaled = "decoder" in name and "q_norm" in name  # DiffusionGemma's attention
        return values.mul_(shape[0] ** -0.5) if is_unscaled else values

    borrow = get_tensor

    def unmap(self) -> None:
        pass


@contextlib.contextmanager
def random_checkpoint(model: Model, device: str) -> Iterator[Path]:
    """A folder that loads, within this context, as if it held the weights."""
    config, shapes = model.describe(model.sizes)
    tensors = dict.fromkeys(shapes, _RandomFile(shapes, device))
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(WeightFiles, "open", lambda _: dict(tensors)),  # noqa: PT008
        mock.patch.object(WeightFiles, "nbytes", model.stored_bytes),
    ):
        (folder := Path(name)).joinpath("config.json").write_text(json.dumps(config), "utf-8")
        (folder / "model.safetensors").touch()
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(BUNDLED_MODEL / file, folder)
        yield folder


@contextlib.contextmanager
def started(model: Model, device: str, **settings: Any) -> Iterator[Direct]:
    """Its memory is free afterwards. On a CPU, the stand-in runs the CUDA path's code."""
    settings = {"block_size": model.width, "quantization": model.quantization} | settings
    if model.describe is _llada2:
        settings["family"] = "llada2.0"  # which its config shares with 2.1
    if device == "cpu":
        settings |= {"max_batch_tokens": 64, "max_running_requests": 2}
    with (
        random_checkpoint(model, device) as folder,
        cuda_path() if device == "cpu" else contextlib.nullcontext(),
    ):
        system = Direct(folder, device=device, max_images=0, **settings)
        runner = weakref.ref(system.worker.runner)
        yield system
        system.close()
    gc.collect()
    torch.cuda.empty_cache()
    assert runner() is None, "the next model would not fit beside this one"
