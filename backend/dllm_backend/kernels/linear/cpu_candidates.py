"""A linear layer's fast kernels on a CPU. Each packs the weights its own way, so one is kept."""

from collections.abc import Callable, Iterator
from ctypes import CDLL
from functools import partial

import torch
from torch import Tensor

from dllm_backend.kernels.cpu import library
from dllm_backend.kernels.linear import amx, cpu
from dllm_backend.kernels.linear.base import InFloat32, LinearSpec, Matmul, Projection
from dllm_backend.kernels.linear.quantized import QuantizedWeight
from dllm_backend.kernels.operation import Candidate
from dllm_backend.kernels.target import Target

INPUTS_IN_16_BITS, INPUTS_IN_8_BITS = 1e-3, 5e-2  # the tolerances of kernels that round them

Option = tuple[str, Callable[[], Matmul], float]  # a name, a builder and a tolerance


def cpu_candidates(spec: LinearSpec, target: Target) -> Iterator[Candidate[Projection]]:
    weight, c = spec.weight, target.c
    is_paired = target.dtype == torch.bfloat16 and cpu.PairedLinear.can_hold(weight)
    # With AMX, torch's own bfloat16 matmul uses that unit, which ours does not.
    if c and is_paired and not library.has_amx(c):
        assert isinstance(weight, Tensor)
        build = partial(cpu.PairedLinear, c, weight, spec.bias, spec.out_dtype)
        yield spec.unfused("C-bfloat16", build)
    elif spec.out_dtype == torch.float32:
        for name, option, tolerance in _in_float32(spec, target):
            is_cast = target.dtype != torch.float32
            yield spec.unfused(name, partial(_cast, option) if is_cast else option, tolerance)
    elif c and isinstance(weight, QuantizedWeight):
        for name, option, tolerance in _quantized(c, weight, spec.bias, target):
            yield spec.unfused(name, option, tolerance)


def _in_float32(spec: LinearSpec, target: Target) -> Iterator[Option]:
    weight, bias, c = spec.weight, spec.bias, target.c
    if isinstance(weight, Tensor):
        if c and weight.dtype == torch.bfloat16 and library.has_amx(c):
            yield "C-AMX", partial(amx.AmxBfloat16Linear, c, weight, bias), 0
        if c and weight.dtype in (torch.bfloat16, torch.float32):
            yield "C", partial(cpu.PanelLinear, c, weight, bias), 0
        if cpu.Float16Linear.can_hold(weight):
            yield "FBGEMM", partial(cpu.Float16Linear, weight, bias), 0
    elif c:
        if cpu.Int8Linear.can_hold(weight) and library.has_amx(c):
            yield "C-AMX-int8", partial(amx.AmxInt8Linear, c, weight, bias), INPUTS_IN_16_BITS
        if cpu.Int8Linear.can_hold(weight):
            yield "C-int8", partial(cpu.Int8Linear, c, weight, bias), INPUTS_IN_16_BITS
        yield from _quantized(c, weight, bias, target)


def _quantized(
    c: CDLL, weight: QuantizedWeight, bias: Tensor | None, target: Target
) -> Iterator[Option]:
    """These take inputs of any type."""
    if target.quantization == "int4" and cpu.Int4Linear.can_hold(weight):
        yield "C-int4", partial(cpu.Int4Linear, c, weight, bias), INPUTS_IN_8_BITS
    yield "C-dequantizing", partial(cpu.DequantizingLinear, c, weight, bias), 0


def _cast(build: Callable[[], Matmul]) -> Matmul:
    return InFloat32(build())
