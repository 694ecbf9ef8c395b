"""Quantizes a checkpoint's files with compressed-tensors, which also says what they stand for."""

import json
import re
import shutil

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from support.engine import Engine, ask
from support.oracle import random_prompt
from support.published import edit

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
FP8 = {"type": "float", "num_bits": 8}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
NVFP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
# The format on disk, and the weights' arguments.
FORMATS = {
    "fp8": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8 by tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by block": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [8, 8]}),
    "int8": ("int-quantized", {"type": "int", "num_bits": 8, "strategy": "channel"}),
    "int8 with zeros": ("int-quantized", INT4 | {"num_bits": 8, "symmetric": False}),
    "int8 packed": ("pack-quantized", INT4 | {"num_bits": 8, "symmetric": False}),
    "int4": ("pack-quantized", INT4),
    "int4 with zeros": ("pack-quantized", INT4 | {"symmetric": False}),
    "nvfp4": ("nvfp4-pack-quantized", NVFP4),
}
PROJECTIONS = r".*(_proj|dense|query_key_value|attn_out|\d\.ff_out)$"
TOLERANCE = 0.005  # in log-probabilities
SMALL = {"max_batch_tokens": 64, "max_running_requests": 2}


def scores(folder, **settings):
    """Of some tokens at the first position, which depend on no choice."""
    options = {"max_tokens": 1, "logprob_token_ids": list(range(5, 200)), "seed": 0}
    with Engine(folder, **SMALL | settings) as engine:
        if engine.build.info.family.algorithm != "jacobi":
            options["diffusion_max_steps"] = 1
        outputs = engine.run([ask(random_prompt(n, n), **options) for n in (3, 20)])
    return torch.tensor([[v for _, v in o.samples[0].logprobs[0].alternatives] for o in outputs])


def distance(first, second):
    return float((first - second).abs().max())


def compress(matrices, format_name):
    """Returns the stored tensors, the config, and the matrices that the library reads back."""
    layout, arguments = FORMATS[format_name]
    model = torch.nn.ModuleList(
        torch.nn.Linear(*m.shape[::-1], bias=False) for m in matrices.values()
    )
    group = {"targets": ["Linear"], "weights": arguments, "format": layout}
    config = QuantizationConfig(config_groups={"group_0": group}, format=layout)
    generator = torch.Generator().manual_seed(0)
    for layer, matrix in zip(model, matrices.values(), strict=True):
        # Rows and groups differ in size, or a misplaced scale would go unseen.
        rows, columns = (2 ** (1.5 * torch.rand(n, generator=generator) - 1) for n in matrix.shape)
        layer.weight.data = matrix * rows[:, None] * columns[torch.arange(len(columns)) // 8]
    apply_quantization_config(model, config, show_progress=False)
    for layer in model:
        _calibrate(layer)
    compressor = ModelCompressor(quantization_config=config)
    compressor.compress_model(model)
    stored = {
        f"{name}.{key}": tensor.detach().clone().contiguous()
        for name, layer in zip(matrices, model, strict=True)
        for key, tensor in layer.state_dict().items()
    }
    described = json.loads(json.dumps(config.model_dump(), default=str))
    compressor.decompress_model(model)
    widened = {name: layer.weight.data.float() for name, layer in zip(matrices, model, strict=True)}
    return stored, described, widened


def _calibrate(layer):
    weight, arguments = layer.weight.data, layer.quantization_scheme.weights
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
    layer.weight_scale.data = scale.view_as(layer.weight_scale).to(layer.weight_scale.dtype)
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)


def unstacked(tensors):
    """As published quantized checkpoints store their experts."""
    for name in [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        stem, _, joined = name.rpartition(".")
        parts = ["gate", "up"] if "gate" in joined else ["down"]
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, own in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{stem}.{expert}.{part}_proj.weight"] = own.clone()
    return tensors


def quantize(source, formats):
    """Makes two siblings of the folder: the quantized checkpoint, and the same one widened.

    `formats` is a format's name, or several by patterns of layers.
    """
    formats = {PROJECTIONS: formats} if isinstance(formats, str) else formats
    plain = unstacked({k: v for f in source.glob("*.safetensors") for k, v in load_file(f).items()})
    narrow, groups = dict(plain), {}
    for number, (pattern, name) in enumerate(formats.items()):
        layers = [k.removesuffix(".weight") for k, v in narrow.items() if v.ndim == 2]
        chosen = [k for k in layers if re.match(pattern, k) and "vision" not in k]
        matrices = {layer: narrow.pop(f"{layer}.weight").float() for layer in chosen}
        stored, config, widened = compress(matrices, name)
        groups[f"group_{number}"] = config["config_groups"]["group_0"] | {
            "targets": [f"re:{pattern}"]
        }
        config["config_groups"] = groups
        narrow |= stored
        plain |= {f"{layer}.weight": matrix for layer, matrix in widened.items()}
    folders = source.with_name(f"{source.name}-narrow"), source.with_name(f"{source.name}-wide")
    for folder, tensors in zip(folders, (narrow, plain), strict=True):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    mixed = {"format": "mixed-precision"} if len(formats) > 1 else {}
    edit(folders[0] / "config.json", quantization_config=config | mixed)
    return folders
