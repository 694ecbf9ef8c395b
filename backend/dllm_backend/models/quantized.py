"""Loads checkpoints that are stored quantized, and refuses by name the formats that we can't load.

A layer's own tensors show whether it is quantized, so the config's list of ignored layers is not
read. Nor are its settings for activations and the KV cache, since we don't use their scales.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import (
    FP4,
    FP8,
    INT4,
    INT8,
    Code,
    QuantizedWeight,
    pack_nibbles,
    whole_row,
)
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config
from dllm_backend.validation import brief

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is the older name
WHOLE = 0  # in a block's size: all rows, or all columns
CODES = {("int", 4): INT4, ("int", 8): INT8, ("float", 4): FP4, ("float", 8): FP8}
FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized"]
FORMATS += ["nvfp4-pack-quantized", "mixed-precision"]
UNQUANTIZED_SCALE_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16")

# Scales for quantized activations or a quantized KV cache, which we don't use.
UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "output_scale"}
UNUSED |= {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "activation_scale"}
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn)


@dataclass(frozen=True, slots=True)
class Scheme:
    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    is_symmetric: bool = True
    scale: str = "weight_scale"
    global_scale: str | None = None
    global_scale_divides: bool = False

    @property
    def bytes_per_weight(self) -> float:
        """Each row holds its own copy of a block's scale."""
        scale = 1 if self.global_scale else 2 + (not self.is_symmetric)
        return self.code.bits / 8 + (scale / self.block[1] if self.block[1] else 0)


@dataclass(frozen=True, slots=True)
class Schemes:
    targets: dict[str, Scheme]  # by a layer's name, by `re:` and a pattern, or by a class's name

    def of(self, layer: str) -> Scheme:
        if layer in self.targets:
            return self.targets[layer]
        for target, scheme in self.targets.items():
            if target.startswith("re:") and re.match(target[3:], layer):
                return scheme
        return self.targets.get("Linear") or next(iter(self.targets.values()))


def as_dequantized(config: Config) -> dict[str, Any]:
    """For transformers, when it is handed the weights already dequantized."""
    return {key: value for key, value in config.items() if key not in CONFIG_KEYS}


def read_schemes(checkpoint: Checkpoint) -> Schemes | None:
    """None for a checkpoint that is not quantized. A folder of new weights may have no config."""
    config = checkpoint.read_json("config.json", optional=True)
    parts = config, config.get("text_config") or {}
    own = next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), None)
    if not own:
        older = checkpoint.read_json("hf_quant_config.json", optional=True).get("quantization")
        return _modelopt(_Section(older, "quantization in hf_quant_config.json")) if older else None
    section = _Section(own, "quantization_config in config.json")
    readers = {"compressed-tensors": _compressed_tensors, "modelopt": _modelopt, "fp8": _fp8}
    return readers[section.choice("quant_method", *readers)](section)


class _Section:
    def __init__(self, values: object, place: str) -> None:
        if not isinstance(values, dict):
            raise StartupError(f"{place} is {brief(values)}: it must be a JSON object")
        self.values: Config = values
        self._place = place

    def inner(self, key: str) -> "_Section":
        return _Section(self.values.get(key), f"{key} of {self._place}")

    def choice(self, key: str, *allowed: Any) -> Any:
        """A missing key counts as None."""
        if self.values.get(key) not in allowed:
            named = [repr(value) for value in allowed if value]
            raise self.refusal(key, " or ".join(named) or "none")
        return self.values.get(key)

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case int(columns) if columns > 0 and columns % 8 == 0:
                return 1, columns
            case [int(rows), int(columns)] if min(rows, columns) > 0 and columns % 8 == 0:
                return rows, columns
        raise self.refusal(key, "a width that is a multiple of 8")

    def refusal(self, key: str, supported: str) -> StartupError:
        return StartupError(
            f"{self._place} sets {key} to {brief(self.values.get(key))}, and the torch worker "
            f"takes {supported}; serve another checkpoint, or a 16-bit one with --quantization"
        )


def _compressed_tensors(section: _Section) -> Schemes:
    section.choice("format", *FORMATS)
    section.choice("transform_config", None, {})
    if section.values.get("sparsity_config"):
        section.inner("sparsity_config").choice("format", "dense")
    groups = section.inner("config_groups")
    targets: dict[str, Scheme] = {}
    for group in map(groups.inner, groups.values):
        if group.values.get("weights"):  # else it is about inputs alone
            group.choice("format", None, *FORMATS)
            names = group.values.get("targets") or ["Linear"]
            targets |= dict.fromkeys(map(str, names), _weights_scheme(group.inner("weights")))
    if not targets:
        raise section.refusal("config_groups", "groups with weights")
    return Schemes(targets)


def _weights_scheme(weights: _Section) -> Scheme:
    code = CODES[weights.choice("type", "int", "float"), weights.choice("num_bits", 4, 8)]
    weights.choice("actorder", None, False, "weight", "static")  # the others reorder the columns
    weights.choice("scale_dtype", None, "torch.float8_e4m3fn", *UNQUANTIZED_SCALE_DTYPES)
    strategy = weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block")
    if strategy in ("tensor", "channel"):
        block = WHOLE if strategy == "tensor" else 1, WHOLE
    else:
        block = weights.block("block_structure" if strategy == "block" else "group_size")
    allowed = (None, True) if code.mantissa_bits else (None, True, False)
    return Scheme(
        code,
        block,
        weights.choice("symmetric", *allowed) is not False,
        global_scale="weight_global_scale" if strategy == "tensor_group" else None,
        global_scale_divides=True,
    )


def _modelopt(section: _Section) -> Schemes:
    if section.choice("quant_algo", "FP8", "NVFP4") == "FP8":
        return Schemes({"Linear": Scheme(FP8, (WHOLE, WHOLE))})
    section.choice("group_size", None, 16)
    return Schemes({"Linear": Scheme(FP4, (1, 16), global_scale="weight_scale_2")})


def _fp8(section: _Section) -> Schemes:
    section.choice("fmt", None, "e4m3")
    if section.values.get("weight_block_size") is None:
        return Schemes({"Linear": Scheme(FP8, (WHOLE, WHOLE))})
    block = section.block("weight_block_size")
    return Schemes({"Linear": Scheme(FP8, block, scale="weight_scale_inv")})


class Stored(Protocol):
    def holds(self, name: str) -> bool: ...

    def take(self, name: str) -> Tensor: ...


def read_quantized(
    stored: Stored, layer: str, scheme: Scheme, inputs: int | None
) -> QuantizedWeight:
    """Without `inputs`, the codes say how many there are."""
    if stored.holds(f"{layer}.weight_g_idx"):
        raise StartupError(
            f"the tensor {layer}.weight_g_idx reorders columns, which is not supported"
        )
    codes, inputs = _read_codes(stored, layer, scheme.code, inputs)
    outputs = len(codes)
    rows, columns = scheme.block
    rows, columns = rows or outputs, min(columns or whole_row(inputs), whole_row(inputs))
    grid = -(-outputs // rows), -(-inputs // columns)

    def by_row(by_block: Tensor) -> Tensor:
        return by_block.repeat_interleave(rows, 0)[:outputs]

    # Despite its name, the second multiplies too.
    names = [f"{layer}.weight_scale", f"{layer}.weight_scale_inv"]
    scale = next(filter(stored.holds, names), f"{layer}.{scheme.scale}")
    scales = _take(stored, scale, grid, SCALE_TYPES)
    if not scales.float().isfinite().all():
        raise StartupError(f"the tensor {scale} is damaged: it is not finite")
    if scales.dtype == torch.float8_e4m3fn:
        scales = scales.view(torch.uint8)
    else:  # bfloat16 if that holds them exactly, else float32
        scales = scales.float()
        scales = scales.bfloat16() if torch.equal(scales.bfloat16().float(), scales) else scales
    row_scales = torch.ones(outputs)
    if scheme.global_scale:
        overall = _take(stored, f"{layer}.{scheme.global_scale}", (1, 1), SCALE_TYPES).float()[0]
        row_scales = row_scales / overall if scheme.global_scale_divides else row_scales * overall
    zeros = _read_zeros(stored, f"{layer}.weight_zero_point", scheme, grid)
    zeros = None if zeros is None else by_row(zeros)
    return QuantizedWeight(
        code=scheme.code,
        inputs=inputs,
        group=columns,
        codes=codes,
        scales=by_row(scales),
        row_scales=row_scales,
        zeros=zeros,
    )


def _read_codes(stored: Stored, layer: str, code: Code, inputs: int | None) -> tuple[Tensor, int]:
    name = f"{layer}.weight_packed" if stored.holds(f"{layer}.weight_packed") else f"{layer}.weight"
    codes = stored.take(name)
    kinds = {FP8: [torch.float8_e4m3fn], FP4: [torch.uint8]}.get(code, [torch.int8, torch.int32])
    if codes.dtype not in kinds or codes.ndim != 2:
        raise StartupError(
            f"the tensor {name} is {codes.dtype} of shape {list(codes.shape)}, "
            f"but by the quantization config it is a matrix of {kinds[0]}"
        )
    per_element = 1 if codes.dtype == torch.int8 else 8 * codes.element_size() // code.bits
    if stored.holds(f"{layer}.weight_shape"):
        declared = int(stored.take(f"{layer}.weight_shape")[-1])
        inputs = inputs or declared
    inputs = inputs or codes.shape[1] * per_element
    if codes.shape[1] != -(-inputs // per_element):
        raise StartupError(
            f"the tensor {name} has shape {list(codes.shape)}, "
            f"which is not {inputs} inputs of {code.bits} bits; see that config.json belongs to it"
        )
    if codes.dtype != torch.int8:
        return codes.view(torch.uint8), inputs
    unsigned = codes.view(torch.uint8) + code.middle  # which wraps around
    return pack_nibbles(unsigned) if code == INT4 else unsigned, inputs


def _read_zeros(stored: Stored, name: str, scheme: Scheme, grid: tuple[int, int]) -> Tensor | None:
    if scheme.is_symmetric:
        if stored.holds(name) and stored.take(name).float().any():  # older files store zeros
            raise StartupError(f"the tensor {name} is not 0, but the quantization is symmetric")
        return None
    zeros = stored.take(name)
    bits = scheme.code.bits
    if zeros.dtype == torch.int32:  # packed down the rows
        packed = _checked(zeros, name, (-(-grid[0] * bits // 32), grid[1]), [torch.int32])
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]
        return torch.stack(fields, 1).flatten(0, 1)[: grid[0]].to(torch.uint8)
    return _checked(zeros, name, grid, [torch.int8]).view(torch.uint8) + scheme.code.middle


def _take(
    stored: Stored, name: str, shape: tuple[int, int], kinds: Sequence[torch.dtype]
) -> Tensor:
    return _checked(stored.take(name), name, shape, kinds)


def _checked(
    tensor: Tensor, name: str, shape: tuple[int, int], kinds: Sequence[torch.dtype]
) -> Tensor:
    """A lone value may be stored with any shape."""
    has_shape = tensor.shape == shape or tensor.numel() == shape[0] * shape[1] == 1
    if not has_shape or tensor.dtype not in kinds:
        raise StartupError(
            f"the tensor {name} is {tensor.dtype} of shape {list(tensor.shape)}, "
            f"but by the quantization config it is {kinds[0]} of shape {list(shape)}, or the like"
        )
    return tensor.view(shape)
