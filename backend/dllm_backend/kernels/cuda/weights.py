"""How a kernel reads a matrix, whatever its format. Weights are dequantized in registers.

Beyond about four instructions per 4-bit weight, a kernel is no longer bound by memory. So codes
are moved into the bits of 16-bit floats, two at a time, and never converted from integers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels import target
from dllm_backend.kernels.linear.quantized import Matrix

DEQUANTIZED_OUTPUTS, DEQUANTIZED_INPUTS = 16, 512  # per program
IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no assembly
# $4 holds four bytes, and $0 to $3 get a word for each. `prmt` puts a byte's low code in the word's
# low half and its high code in the high half. `lop3` with 0xEA is (word & mask) | $5.
SPREAD_NIBBLES = tl.constexpr(
    "{ .reg .b32 high, word; shr.u32 high, $4, 4; "
    + "".join(
        f"prmt.b32 word, $4, high, 0x0{4 + n}0{n}; lop3.b32 ${n}, word, 0x000F000F, $5, 0xEA; "
        for n in range(4)
    )
    + "}"
)


class WeightTensors(NamedTuple):
    """A `QuantizedWeight`'s tensors. A matrix that is not quantized has only `codes`."""

    codes: tl.tensor
    scales: tl.tensor  # or None
    zeros: tl.tensor  # or None
    row_scales: tl.tensor  # or None


@dataclass(frozen=True)
class Format:
    """What a kernel is compiled for."""

    bits: int
    mantissa_bits: int
    group: int
    inputs: int
    stride: int  # between two outputs' codes
    groups: int
    converts_fp8: bool  # the card has an instruction for it


def operands(
    matrix: Matrix,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, list[int]]:
    """A matrix as a torch operator's arguments: its tensors, and [bits, mantissa bits, group]."""
    if isinstance(matrix, Tensor):
        return matrix, None, None, None, [8 * matrix.itemsize, 0, matrix.shape[-1]]
    tensors = matrix.codes, matrix.scales, matrix.zeros, matrix.row_scales
    return *tensors, [*matrix.code, matrix.group]


def format_of(codes: Tensor, coding: list[int], inputs: int) -> Format:
    assert codes.is_contiguous()
    bits, mantissa_bits, group = coding
    return Format(
        bits=bits,
        mantissa_bits=mantissa_bits,
        group=group,
        inputs=inputs,
        stride=codes.shape[-1],
        groups=triton.cdiv(inputs, group),
        converts_fp8=target.capability(codes.device) >= target.ADA,
    )


@triton.jit
def _spread_nibbles(byte: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """A byte's two codes in the halves of a word, or-ed with BITS. The assembly is shorter."""
    if IS_COMPILED:
        bits = tl.full(byte.shape, BITS, tl.uint32)
        return tl.inline_asm_elementwise(
            SPREAD_NIBBLES,
            "=&r,=&r,=&r,=&r,r,r,r,r,r",
            [byte, bits],
            tl.uint32,
            is_pure=True,
            pack=4,
        )
    return byte.to(tl.uint32) * 0x1001 & 0x000F000F | BITS


@triton.jit
def _dequantize_nibbles(byte: tl.tensor, IS_FLOAT: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """[..., n] -> [..., n, 2], exactly."""
    fraction: tl.constexpr = HALF.fp_mantissa_width
    if IS_FLOAT:
        pair = _spread_nibbles(byte, 0)
        # The 3 magnitude bits straddle the exponent and the mantissa. The sign goes to the top bit.
        pair = (pair & 0x00070007) << fraction - 1 | (pair & 0x00080008) << 12
    else:  # in this power of two, the last mantissa bit is worth 1
        pair = _spread_nibbles(byte, 0x00010001 * (HALF.exponent_bias + fraction << fraction))
    halves = tl.join(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(HALF, bitcast=True)
    if IS_FLOAT:
        return halves * tl.full([], 2.0 ** (HALF.exponent_bias - 1), HALF)
    return halves - tl.full([], (1 << fraction) + 8, HALF)


@triton.jit
def _dequantize_fp8(byte: tl.tensor, CONVERTS: tl.constexpr) -> tl.tensor:
    """To float32."""
    if CONVERTS:  # straight to bfloat16, it would take an instruction a quarter as fast
        return byte.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    # The sign, exponent and mantissa move to float32's places, whose exponent's bias is 120 more.
    signed = byte.to(tl.int8, bitcast=True).to(tl.uint32)
    return (signed << 20 & 0x87F00000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _load_scales(
    weights: WeightTensors, place: tl.tensor, exists: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    scales = tl.load(weights.scales + place, exists, 0)
    if scales.dtype == tl.uint8:
        scales = _dequantize_fp8(scales, FORMAT.converts_fp8)
    return scales


@triton.jit
def load_weights(
    weights: WeightTensors,
    output: tl.tensor,  # [..., 1]
    start: tl.tensor,  # the first input, a multiple of DEPTH
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """[..., DEPTH], each rounded once. `scale_outputs` applies the scales of whole rows."""
    per_code: tl.constexpr = 2 if FORMAT.bits == 4 else 1
    k = start // per_code + tl.arange(0, DEPTH // per_code)
    values = tl.load(weights.codes + output * FORMAT.stride + k, k < FORMAT.stride, 0)
    if weights.scales is not None:
        if FORMAT.bits == 4:
            half: tl.constexpr = TYPE if TYPE.is_bf16() else tl.float16
            dequantized = _dequantize_nibbles(values, FORMAT.mantissa_bits > 0, half)
        elif FORMAT.mantissa_bits:
            dequantized = _dequantize_fp8(values, FORMAT.converts_fp8)
        else:  # 0x4B000000 is the float 2**23, whose last mantissa bit is worth 1
            dequantized = (values.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (
                2**23 + 128
            )

        run: tl.constexpr = min(FORMAT.group & -FORMAT.group, DEPTH)  # inputs that share a scale
        outputs: tl.constexpr = values.shape[:-1]
        dequantized = tl.reshape(dequantized, outputs + [DEPTH // run, run])  # noqa: RUF005
        group = (start // run + tl.arange(0, DEPTH // run)) // (FORMAT.group // run)
        place, exists = output * FORMAT.groups + group, group < FORMAT.groups
        if weights.zeros is not None:
            zeros = tl.load(weights.zeros + place, exists, 0).to(tl.int32) - (1 << FORMAT.bits - 1)
            dequantized -= tl.expand_dims(zeros.to(dequantized.dtype), -1)
        if FORMAT.groups > 1:
            scales = _load_scales(weights, place, exists, FORMAT)
            stored: tl.constexpr = weights.scales.dtype.element_ty
            is_exact: tl.constexpr = dequantized.dtype == TYPE and (
                stored == TYPE or stored == tl.uint8
            )
            compute_type: tl.constexpr = TYPE if is_exact else tl.float32
            dequantized = dequantized.to(compute_type) * tl.expand_dims(scales.to(compute_type), -1)
        values = tl.reshape(dequantized.to(TYPE), outputs + [DEPTH])  # noqa: RUF005
    return values


@triton.jit
def scale_outputs(
    sums: tl.tensor, weights: WeightTensors, output: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """sums: float32 [outputs, n]. output: [outputs, 1]."""
    if weights.scales is not None:
        scales = tl.load(weights.row_scales + output)
        if FORMAT.groups == 1:
            scales *= _load_scales(weights, output, True, FORMAT).to(tl.float32)
        sums *= scales
    return sums


@triton.jit
def dequantizing_kernel(
    weights: WeightTensors,
    out: tl.tensor,  # [OUTPUTS, inputs]
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    output = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    output, start = tl.minimum(output, OUTPUTS - 1), tl.program_id(0) * DEPTH
    values = load_weights(weights, output, start, FORMAT, DEPTH, tl.float32)
    k = start + tl.arange(0, DEPTH)
    values = scale_outputs(values, weights, output, FORMAT)
    tl.store(out + output * FORMAT.inputs + k, values, k < FORMAT.inputs)


@torch.library.custom_op("dllm::dequantize", mutates_args=["out"])
def dequantize(
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    coding: list[int],
    out: Tensor,
) -> None:
    outputs, inputs = out.shape
    grid = triton.cdiv(inputs, DEQUANTIZED_INPUTS), triton.cdiv(outputs, DEQUANTIZED_OUTPUTS)
    dequantizing_kernel[grid](
        *(WeightTensors(codes, scales, zeros, row_scales), out, format_of(codes, coding, inputs)),
        *(outputs, DEQUANTIZED_OUTPUTS, DEQUANTIZED_INPUTS),
    )
