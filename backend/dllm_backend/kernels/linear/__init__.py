"""Linear layers. Each format of weights is a subclass of `Linear`, and is chosen here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dllm_backend.kernels.c import library
from dllm_backend.kernels.choice import uses_triton
from dllm_backend.kernels.linear import amx, cpu, narrow
from dllm_backend.kernels.linear.base import AsFloat32, Joined, Linear
from dllm_backend.kernels.linear.dense import DenseLinear, Float32Head
from dllm_backend.kernels.linear.quantized import Matrix, QuantizedWeight, join_rows
from dllm_backend.kernels.linear.rounding import quantize

__all__ = ["Linear", "Precision", "make_fused", "make_head", "make_linear", "make_tied"]


@dataclass(frozen=True, slots=True)
class Precision:
    device: torch.device
    dtype: torch.dtype
    quantization: str = "none"  # what 16-bit matrices are rounded to

    def convert(self, weight: Matrix) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            return weight.to(self.device)
        if self.quantization == "none":
            return weight.to(self.device, self.dtype)
        return quantize(weight.to(self.device), self.quantization)

    def for_vocabulary(self) -> "Precision":
        """Errors in these matrices reach the logits directly, so they are rounded less."""
        is_rounded = self.quantization != "none" and self.dtype == torch.float32
        return replace(self, quantization="int8" if is_rounded else "none")


def make_linear(weight: Matrix, bias: Tensor | None, precision: Precision) -> Linear:
    """`weight` is [out, in], in the checkpoint's own type."""
    bias = None if bias is None else bias.to(precision.device, precision.dtype)
    if not uses_triton(precision.device):
        return _for_cpu(weight, bias, precision)
    from dllm_backend.kernels.linear.cuda import make_cuda_linear  # imports triton

    may_round = (precision.quantization, precision.dtype) == ("fp8", torch.bfloat16)
    return make_cuda_linear(precision.convert(weight), bias, may_round=may_round)


def make_fused(parts: Sequence[Matrix], bias: Tensor | None, precision: Precision) -> Linear:
    """One layer with the outputs of all. It is one matmul, unless their formats differ."""
    if (joined := join_rows(parts)) is not None:
        return make_linear(joined, bias, precision)
    biases = [None] * len(parts) if bias is None else bias.split([p.shape[0] for p in parts])
    return Joined([make_linear(*pair, precision) for pair in zip(parts, biases, strict=True)])


def make_head(weight: Matrix, precision: Precision) -> Linear:
    """Gives float32. Rounded to bfloat16, logits near 20 would tie within an eighth."""
    if precision.dtype == torch.float32:
        return make_linear(weight, None, precision.for_vocabulary())
    if isinstance(weight, Tensor):
        weight = weight.to(precision.device, precision.dtype)
        return _paired(weight, None, torch.float32) or Float32Head(weight)
    if not uses_triton(precision.device):
        return AsFloat32(make_linear(weight, None, replace(precision, dtype=torch.float32)))
    from dllm_backend.kernels.linear.cuda import NarrowHead

    return NarrowHead(weight.to(precision.device))


def make_tied(table: Tensor, precision: Precision) -> tuple[Callable[[Tensor], Tensor], Linear]:
    """An embedding's lookup, and the head of the same matrix. They share memory where they can."""
    head = make_head(table := table.to(precision.device), precision)
    if isinstance(head, cpu.ExactLinear):
        return head.weight_rows, head
    return partial(table.index_select, 0), head


def _for_cpu(weight: Matrix, bias: Tensor | None, precision: Precision) -> Linear:
    c, is_float32 = library.build(), precision.dtype == torch.float32
    if isinstance(weight, Tensor):
        if precision.quantization == "none" and is_float32:
            return _wide_for_cpu(weight, bias)
        if precision.quantization == "none":
            weight = weight.to(precision.dtype)
            return _paired(weight, bias, weight.dtype) or DenseLinear(weight, bias)
        if precision.quantization == "int8" and is_float32 and not c:
            return cpu.FbgemmInt8Linear(weight.contiguous(), bias)
        weight = quantize(weight, precision.quantization)
    if c and is_float32 and cpu.Int8Linear.can_hold(weight):
        return amx.int8_kind(c)(c, weight, bias)
    if not c:
        return narrow.PlainNarrowLinear(weight, bias)
    if precision.quantization == "int4" and narrow.Int4Linear.can_hold(weight):
        return narrow.Int4Linear(c, weight, bias)
    return narrow.CpuNarrowLinear(c, weight, bias)


def _paired(weight: Tensor, bias: Tensor | None, gives: torch.dtype) -> Linear | None:
    """None where torch's matmul is the better one, as it is with AMX."""
    c = None if uses_triton(weight.device) else library.build()
    if c and _has_avx() and not library.has_amx(c) and cpu.PairedLinear.can_hold(weight):
        return cpu.PairedLinear(c, weight, bias, gives)
    return None


def _has_avx() -> bool:
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _wide_for_cpu(weight: Tensor, bias: Tensor | None) -> Linear:
    weight, c, has_avx = weight.contiguous(), library.build(), _has_avx()
    if weight.dtype == torch.bfloat16 and has_avx and c:
        return amx.bfloat16_kind(c)(c, weight, bias)
    if cpu.Float16Linear.can_hold(weight):
        return cpu.Float16Linear(weight, bias)
    if has_avx and c:
        return cpu.PanelLinear(c, weight.float(), bias)
    if torch.backends.mkldnn.is_available():
        return cpu.OneDnnLinear(weight, bias)
    return DenseLinear(weight.float(), bias)
