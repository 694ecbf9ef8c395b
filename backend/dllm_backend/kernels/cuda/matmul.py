"""A tiled matmul, for a dense layer or for all experts at once, with no count read by the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda.weights import (
    WeightTensors,
    format_of,
    load_weights,
    operands,
    scale_outputs,
)
from dllm_backend.kernels.linear.quantized import Matrix

IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)  # the interpreter has no assembly


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


def tiles_for(rows: int, dtype: torch.dtype) -> list[Tile]:
    """For a dense layer's rows, or an expert's on average. The default comes first."""
    height = min(128, max(16, triton.next_power_of_2(rows)))
    if dtype.itemsize == 4:
        return [Tile(min(height, 64), 64, 32, 2)]
    # A smaller tile makes more programs, for a matrix that would leave multiprocessors idle.
    lower = Tile(height // 2, 64, 128, 3) if height > 16 else Tile(height, 32, 128, 3)
    return [Tile(height, 128, 64, 3) if height == 128 else Tile(height, 64, 128, 3), lower]


@triton.jit
def _find_tile(
    counts: tl.tensor, experts: int, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's rows are cut into tiles. Gives this program's expert, rows, and which exist."""
    tile, ids = tl.program_id(0), tl.arange(0, EXPERTS)
    count = tl.load(counts + ids, ids < experts, 0)
    tiles = (count + ROWS - 1) // ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int64), 0)
    first_row = tl.sum(tl.where(is_before, count, 0), 0)
    within = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_row = within < tl.sum(tl.where(ids == expert, count, 0), 0)
    return expert, (first_row + within)[:, None], is_row[:, None]


@triton.jit
def _wait_for(sums: tl.tensor) -> tl.tensor:
    """Hopper's matmul is asynchronous, and Triton before 3.9 lets the next iteration overwrite
    registers that it is still reading (triton-lang/triton#9433). A use of the sums prevents that.
    """
    if IS_COMPILED:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=False, pack=1)
    return sums


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,  # [rows, inputs], sorted by expert
    weights: WeightTensors,  # one expert's outputs after another's
    bias: tl.tensor,  # [OUTPUTS], or None
    counts: tl.tensor,  # [experts], or None for a dense layer
    out: tl.tensor,  # [rows, OUTPUTS]
    rows: int,
    experts: int,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    output = tl.minimum(column, OUTPUTS - 1).to(tl.int64)[:, None]
    if counts is None:
        row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        is_row = row < rows
    else:
        expert, row, is_row = _find_tile(counts, experts, EXPERTS, ROWS)
        if expert >= experts:
            return
        output += expert * OUTPUTS

    # The weights are the left operand, which Hopper's tensor cores can take from registers.
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, FORMAT.inputs, DEPTH):
        left = load_weights(weights, output, start, FORMAT, DEPTH, x.dtype.element_ty)
        k = start + tl.arange(0, DEPTH)
        right = tl.load(x + row * FORMAT.inputs + k, is_row & (k < FORMAT.inputs), 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        if weights.scales is not None:  # only dequantized weights are in registers
            sums = _wait_for(sums)
    sums = scale_outputs(sums, weights, output, FORMAT)
    if bias is not None:
        sums += tl.load(bias + output)
    tl.store(out + row * OUTPUTS + column, tl.trans(sums), is_row & (column < OUTPUTS))


@torch.library.custom_op("dllm::matmul", mutates_args=["out"])
def matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    coding: list[int],
    bias: Tensor | None,
    counts: Tensor | None,
    out: Tensor,
    tile: list[int],
) -> None:
    assert x.is_contiguous() and out.is_contiguous()
    rows, inputs = x.shape
    outputs = out.shape[1]
    experts = 1 if counts is None else len(counts)
    weights = WeightTensors(codes, scales, zeros, row_scales)
    format = format_of(codes, coding, inputs)
    own = Tile(*tile)
    max_tiles = min(rows, (rows - 1) // own.rows + experts)
    matmul_kernel[max_tiles, triton.cdiv(outputs, own.columns)](
        *(x, weights, bias, counts, out, rows, experts, format, triton.next_power_of_2(experts)),
        *(outputs, own.rows, own.columns, own.depth),
        num_warps=own.columns // 16,
        num_stages=own.stages,
    )


def grouped(weights: Matrix, tile: Tile, x: Tensor, counts: Tensor) -> Tensor:
    out = x.new_empty(len(x), weights.shape[-2])
    matmul(x.contiguous(), *operands(weights), None, counts, out, list(tile))
    return out
