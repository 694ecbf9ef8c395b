"""Matrix products. On a CPU, weights are packed once for the fastest exact kernel it has."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.c import bfloat16, int8, library

LEAST_PEAK = 1e-12  # a row of zeros still needs a scale

Linear = Callable[[Tensor], Tensor]  # [rows, in] -> [rows, out]


@dataclass(frozen=True, slots=True)
class Precision:
    device: torch.device
    dtype: torch.dtype
    quantization: str = "none"


def make_linear(weight: Tensor, bias: Tensor | None, precision: Precision) -> Linear:
    """`weight` is [out, in], in the checkpoint's own type."""
    device, dtype = precision.device, precision.dtype
    bias = None if bias is None else bias.to(device, dtype)
    if device.type == "cpu" and dtype == torch.float32:
        weight = weight.contiguous()
        if precision.quantization == "int8":
            return int8_linear(weight, bias)
        has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if weight.dtype == torch.bfloat16 and has_avx and library.build():
            return bfloat16_linear(weight, bias)
        if _has_fbgemm() and _fits_half(weight):
            return half_weight_linear(weight, bias)
        if torch.backends.mkldnn.is_available():
            return onednn_linear(weight, bias)
    return plain_linear(weight.to(device, dtype), bias)


def make_head(weight: Tensor, precision: Precision) -> Linear:
    """Gives float32. Rounded to bfloat16, logits near 20 would tie within an eighth."""
    if precision.device.type == "cuda" and precision.dtype != torch.float32:
        columns = weight.to(precision.device, precision.dtype).T
        return lambda x: torch.mm(x, columns, out_dtype=torch.float32)
    product = make_linear(weight, None, precision)
    return lambda x: product(x).float()


def plain_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    return lambda x: F.linear(x, weight, bias)


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


def bfloat16_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    c = library.build()
    assert c
    return _with_bias(bfloat16.product(c, weight), bias)


def half_weight_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """FBGEMM reads float16 weights and sums in float32: half the bytes of a memory-bound pass."""
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: product(x, packed)


def int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """Lossy: weights have a scale an output, and inputs a scale a row."""
    weight = weight.float()
    steps = weight.abs().amax(1).clamp_(min=LEAST_PEAK) / 127
    if c := library.build():
        rounded = (weight / steps[:, None]).round_().to(torch.int8)
        return _with_bias(int8.product(c, rounded, steps, LEAST_PEAK), bias)
    return _with_bias(_fbgemm_int8_product(weight, steps.double()), bias)


def _with_bias(product: Linear, bias: Tensor | None) -> Linear:
    return product if bias is None else lambda x: product(x).add_(bias)


def _fbgemm_int8_product(weight: Tensor, steps: Tensor) -> Linear:
    if not _has_fbgemm():
        raise StartupError(
            "setting quantization is 'int8', which needs gcc, or a torch with FBGEMM"
        )
    with warnings.catch_warnings(action="ignore"):
        rounded = torch.quantize_per_channel(weight, steps, (0 * steps).long(), 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(rounded, None)
    product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    # Without VNNI, sums of two products are held in 16 bits, so inputs give up one bit.
    levels = 127 if torch.cpu._is_vnni_supported() else 63

    def multiply(x: Tensor) -> Tensor:
        peaks = x.abs().amax(1, keepdim=True).clamp_(min=LEAST_PEAK)
        y: Tensor = product(x / peaks, 1 / levels, levels + 1, packed)
        return y.mul_(peaks)

    return multiply


def _has_fbgemm() -> bool:
    # torch is retiring its quantized operators.
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )


def _fits_half(weight: Tensor) -> bool:
    """float16 holds a bfloat16 value exactly from 2^-17 up, and smaller ones to within 2^-25."""
    if weight.element_size() != 2:
        return False
    least, most = weight.aminmax()
    return max(-float(least), float(most)) <= torch.finfo(torch.float16).max
