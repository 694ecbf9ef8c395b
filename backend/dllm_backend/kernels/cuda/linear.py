"""A matmul of a few rows, with the norm before it and the gating or the residual after it.

A program takes all the rows and a few outputs, so that every multiprocessor streams weights. Each
of its warps takes a part of the inputs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda.rowwise import activate
from dllm_backend.kernels.cuda.weights import WeightTensors, format_of, load_weights, scale_outputs

MAX_ROWS = 16


class Tile(NamedTuple):
    rows: int
    warps: int
    columns: int  # with gating, half are gates and half are ups
    depth: int  # inputs per warp, per iteration
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


# (rows, is quantized) -> the tile for few outputs, and the one for many. They were tuned on an
# H100, and each fits the 99 KB of shared memory that many cards have.
TILES = {
    (8, False): (Tile(8, 4, 16, 128, 4), Tile(8, 2, 32, 128, 4)),
    (8, True): (Tile(8, 4, 16, 128, 4), Tile(8, 4, 32, 128, 3)),
    (16, False): (Tile(16, 4, 16, 64, 4), Tile(16, 2, 32, 128, 4)),
    (16, True): (Tile(16, 4, 32, 128, 3), Tile(16, 2, 32, 128, 3)),
}
FEW_OUTPUTS = 4096


def tiles_for(max_rows: int, outputs: int, is_quantized: bool, dtype: torch.dtype) -> list[Tile]:
    """The default comes first."""
    rows = 8 if max_rows <= 8 else 16
    if dtype.itemsize == 4:
        return [Tile(rows, 4, 16, 32, 2)]
    for_few, for_many = TILES[rows, is_quantized]
    return [for_few, for_many] if outputs <= FEW_OUTPUTS else [for_many, for_few]


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: tl.tensor,  # [rows, inputs]
    weights: WeightTensors,  # with a GATE, OUTPUTS gates and then that many ups
    bias: tl.tensor,  # or None
    gain: tl.tensor,  # [inputs]: the norm's, or None for no norm
    out: tl.tensor,  # [rows, OUTPUTS]
    rows: int,
    eps: float,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,  # an activation's name, or empty
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    own: tl.constexpr = COLUMNS // 2 if GATE != "" else COLUMNS
    first, lane, row = tl.program_id(0) * own, tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    output = tl.minimum(first + lane % own, OUTPUTS - 1) + lane // own * OUTPUTS

    # The weights are the left operand, since a tensor core takes 16 rows but only 8 columns.
    sums = tl.zeros([WARPS, COLUMNS, ROWS], tl.float32)
    squares = tl.zeros([WARPS, ROWS, DEPTH // 8], tl.float32)
    for offset in tl.range(0, FORMAT.inputs, WARPS * DEPTH, num_stages=STAGES):
        start = offset + tl.arange(0, WARPS)[:, None, None] * DEPTH
        left = load_weights(
            weights, output[None, :, None], start, FORMAT, DEPTH, x.dtype.element_ty
        )
        k = start + tl.arange(0, DEPTH)
        exists = (row < rows)[None, :, None] & (k < FORMAT.inputs)
        right = tl.load(x + row[None, :, None] * FORMAT.inputs + k, exists, 0.0)
        if gain is not None:
            as_float32 = tl.reshape(right.to(tl.float32), [WARPS, ROWS, DEPTH // 8, 8])
            squares += tl.sum(as_float32 * as_float32, 3)
            right *= tl.load(gain + k, k < FORMAT.inputs, 0.0)
        sums = tl.dot(left, tl.permute(right, 0, 2, 1), sums, input_precision="ieee")

    total = scale_outputs(tl.sum(sums, 0), weights, output[:, None], FORMAT)
    if gain is not None:  # a row's norm is one number, so it can be applied after the sums
        total *= tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / FORMAT.inputs + eps)[None, :]
    if bias is not None:
        total += tl.load(bias + output)[:, None]
    if GATE != "":
        gate, up = tl.split(tl.permute(tl.reshape(total, [2, own, ROWS]), 1, 2, 0))
        total = activate(gate, GATE) * up
    column = first + tl.arange(0, own)[:, None]
    place, is_real = out + row * OUTPUTS + column, (row < rows) & (column < OUTPUTS)
    if ADDS:
        total += tl.load(place, is_real, 0.0)
        tl.debug_barrier()  # several warps may hold one element, and all must read it first
    tl.store(place, total, is_real)


@torch.library.custom_op("dllm::fused_linear", mutates_args=["out"])
def fused_linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    coding: list[int],
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    out: Tensor,
    gate: str,
    adds: bool,
    tile: list[int],
) -> None:
    assert x.is_contiguous() and out.is_contiguous()
    rows, inputs = x.shape
    weights = WeightTensors(codes, scales, zeros, row_scales)
    format = format_of(codes, coding, inputs)
    own = Tile(*tile)
    assert rows <= own.rows
    linear_kernel[(triton.cdiv(len(codes), own.columns),)](
        *(x, weights, bias, gain, out, rows, eps, format, out.shape[1], gate, adds, *own),
        num_warps=own.warps,
    )
