"""Reads a quantization config, and refuses by name the formats that we can't load.

A layer's own tensors show whether it is quantized, so the config's list of ignored layers is not
read. Nor are its settings for activations and the KV cache, since we don't use their scales.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import FP4, FP8, INT4, INT8, Code
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.config import Config
from dllm_backend.validation import brief

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is the older name
WHOLE = 0  # in a block's size: all rows, or all columns
CODES = {("int", 4): INT4, ("int", 8): INT8, ("float", 4): FP4, ("float", 8): FP8}
FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized"]
FORMATS += ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"]
SCALE_DTYPES = [f"torch.{name}" for name in ("float32", "bfloat16", "float16", "float8_e4m3fn")]
EXPONENTS = "torch.uint8"
GPTQ_VERSIONS = ["gptq", "gptq_v2"]

Packing = Literal["by row", "paired rows", "gptq", "gptq_v2", "awq"]


@dataclass(frozen=True, slots=True)
class Scheme:
    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    is_symmetric: bool = True
    packing: Packing = "by row"
    is_reordered: bool = False  # each layer must then say which group each column is in
    scales_are_exponents: bool = False
    global_scale: str | None = None
    global_scale_divides: bool = False

    @property
    def bytes_per_weight(self) -> float:
        """Each row holds its own copy of a block's scale."""
        scale = 1 if self.global_scale else 2 + (not self.is_symmetric)
        return self.code.bits / 8 + (scale / self.block[1] if self.block[1] else 0)


NVFP4 = Scheme(FP4, (1, 16), global_scale="weight_scale_2")
MXFP4 = Scheme(FP4, (1, 32), scales_are_exponents=True)
# By quant_algo. Those that differ only in their activations are the same to us.
MODELOPT = {
    "FP8": Scheme(FP8, (WHOLE, WHOLE)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, (1, WHOLE)),
    "FP8_PB_WO": Scheme(FP8, (128, 128)),
    "MXFP8": replace(MXFP4, code=FP8),
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "NVFP4_AWQ"], NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], MXFP4),
    **dict.fromkeys(["W8A16", "W8A8_SQ_PER_CHANNEL"], Scheme(INT8, (1, WHOLE))),
    **dict.fromkeys(["W4A16_AWQ", "W4A8_AWQ"], Scheme(INT4, (1, 128), packing="paired rows")),
}


@dataclass(frozen=True, slots=True)
class Schemes:
    targets: dict[str, Scheme]  # by a module's name, by `re:` and a pattern, or by a class's name

    def for_layer(self, layer: str) -> list[Scheme]:
        """Those that it may have, the likeliest first. Its tensors then decide.

        A file does not say a layer's class, and a tied layer may be stored under another name.
        """
        is_table = re.search("embed|wte|lm_head", layer)
        classes = [k for k in self.targets if k[:1].isupper() and (is_table or "Embed" not in k)]
        found = (
            [k for k in self.targets if f"{layer}.".startswith(f"{k}.")]
            or [k for k in self.targets if k.startswith("re:") and re.match(k[3:], layer)]
            or sorted(classes, key=lambda target: target != "Linear")
            or self.targets
        )
        return list(dict.fromkeys(self.targets[target] for target in found))


def as_dequantized(config: Config) -> dict[str, Any]:
    """For transformers, when it is handed the weights already dequantized."""
    return {key: value for key, value in config.items() if key not in CONFIG_KEYS}


def read_schemes(checkpoint: Checkpoint) -> Schemes | None:
    """None for a checkpoint that is not quantized. A folder of new weights may have no config."""
    config = checkpoint.read_json("config.json", optional=True)
    parts = config, config.get("text_config") or {}
    if own := next((part[key] for part in parts for key in CONFIG_KEYS if part.get(key)), None):
        section = _Section(own, "quantization_config in config.json")
        return READERS[section.choice("quant_method", *READERS)](section)
    if older := checkpoint.read_json("hf_quant_config.json", optional=True).get("quantization"):
        return _modelopt(_Section(older, "quantization in hf_quant_config.json"))
    if older := checkpoint.read_json("quantize_config.json", optional=True):
        return _gptq(_Section(older, "quantize_config.json"))
    return None


class _Section:
    def __init__(self, values: object, place: str) -> None:
        if not isinstance(values, dict):
            raise StartupError(f"{place} is {brief(values)}: it must be a JSON object")
        self.values: Config = values
        self.place = place

    def inner(self, key: str) -> "_Section":
        return _Section(self.values.get(key), f"{key} of {self.place}")

    def choice(self, key: str, *allowed: Any) -> Any:
        """A missing key counts as None."""
        if self.values.get(key) not in allowed:
            named = [repr(value) for value in allowed if value]
            raise self.refusal(key, " or ".join(named) or "none")
        return self.values.get(key)

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case -1:
                return 1, WHOLE
            case int(columns) if columns > 0 and columns % 8 == 0:
                return 1, columns
            case [int(rows), int(columns)] if min(rows, columns) > 0 and columns % 8 == 0:
                return rows, columns
        raise self.refusal(key, "a width that is a multiple of 8")

    def pattern(self, key: str, target: str) -> str:
        """The target, once it is known to be a name or a valid pattern."""
        try:
            re.compile(target[3:] if target.startswith("re:") else "")
        except re.error:
            raise self.refusal(key, "valid regular expressions") from None
        return target

    def refusal(self, key: str, supported: str) -> StartupError:
        return StartupError(
            f"{self.place} sets {key} to {brief(self.values.get(key))}, and the torch worker "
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
            names = [group.pattern("targets", str(name)) for name in names]
            targets |= dict.fromkeys(names, _weights_scheme(group.inner("weights")))
    if not targets:
        raise section.refusal("config_groups", "groups with weights")
    return Schemes(targets)


def _weights_scheme(weights: _Section) -> Scheme:
    code = CODES[weights.choice("type", "int", "float"), weights.choice("num_bits", 4, 8)]
    strategy = weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block")
    if strategy in ("tensor", "channel"):
        block = WHOLE if strategy == "tensor" else 1, WHOLE
    else:
        block = weights.block("block_structure" if strategy == "block" else "group_size")
    allowed = (None, True) if code.mantissa_bits else (None, True, False)
    scale_dtype = weights.choice("scale_dtype", None, *SCALE_DTYPES, EXPONENTS)
    return Scheme(
        code,
        block,
        is_symmetric=weights.choice("symmetric", *allowed) is not False,
        is_reordered=weights.values.get("actorder") in ("group", "dynamic", True),
        scales_are_exponents=scale_dtype == EXPONENTS,
        global_scale="weight_global_scale" if strategy == "tensor_group" else None,
        global_scale_divides=True,
    )


def _modelopt(section: _Section) -> Schemes:
    if section.choice("quant_algo", *MODELOPT, "MIXED_PRECISION") in MODELOPT:
        return Schemes({"Linear": _modelopt_scheme(section)})
    layers = section.inner("quantized_layers")
    if not layers.values:
        raise section.refusal("quantized_layers", "at least one layer")
    return Schemes({name: _modelopt_scheme(layers.inner(name)) for name in layers.values})


def _modelopt_scheme(section: _Section) -> Scheme:
    scheme = MODELOPT[section.choice("quant_algo", *MODELOPT)]
    section.choice("has_zero_point", None, False)
    rows, columns = scheme.block
    if columns == WHOLE or not section.values.get("group_size"):
        return scheme
    _, size = section.block("group_size")
    return replace(scheme, block=(size if rows == columns else rows, size))


def _fp8(section: _Section) -> Schemes:
    section.choice("fmt", None, "e4m3")
    has_blocks = section.values.get("weight_block_size") is not None
    block = section.block("weight_block_size") if has_blocks else (WHOLE, WHOLE)
    return Schemes({"Linear": Scheme(FP8, block)})


def _gptq(section: _Section) -> Schemes:
    """`dynamic` changes the settings of the layers that its patterns match."""
    targets = {"Linear": _gptq_scheme(section)}
    changes = _Section(section.values.get("dynamic") or {}, f"dynamic of {section.place}")
    for pattern in changes.values:
        if not pattern.startswith("-:"):  # those are left unquantized
            own = changes.inner(pattern)
            target = section.pattern("dynamic", f"re:{pattern.removeprefix('+:')}")
            targets[target] = _gptq_scheme(_Section({**section.values, **own.values}, own.place))
    return Schemes(targets)


def _gptq_scheme(section: _Section) -> Scheme:
    section.choice("pack_dtype", None, "int32")
    section.choice("rotation", None)
    older = section.choice("checkpoint_format", None, *GPTQ_VERSIONS)
    version = section.choice("format", None, *([older] if older else GPTQ_VERSIONS)) or older
    return Scheme(
        CODES["int", section.choice("bits", 4, 8)],
        section.block("group_size"),
        is_symmetric=section.choice("sym", None, True, False) is not False,
        packing="gptq_v2" if version == "gptq_v2" else "gptq",
        is_reordered=section.values.get("desc_act") is True,
    )


def _awq(section: _Section) -> Schemes:
    section.choice("bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        if str(section.values.get(key)).lower() != "gemm":
            section.choice(key, None, "gemm")
    block = section.block("group_size")
    return Schemes({"Linear": Scheme(INT4, block, is_symmetric=False, packing="awq")})


READERS = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
}
