"""A tiled matmul, for a dense layer or for all experts at once, with no count read by the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.triton.weights import Weights, format_of, load_weights, scale_outputs


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int


def choose_tile(rows: int, experts: int, x: Tensor) -> Tile:
    height = min(128, max(16, triton.next_power_of_2(triton.cdiv(rows, experts))))
    if x.element_size() == 4:
        return Tile(min(height, 64), 64, 32, 2)
    return Tile(height, 128, 64, 3) if height == 128 else Tile(height, 64, 128, 3)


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


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,  # [rows, inputs], sorted by expert
    weights: Weights,  # one expert's outputs after another's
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
) -> None:
    assert x.is_contiguous() and out.is_contiguous()
    (rows, inputs), outputs, experts = x.shape, out.shape[1], 1 if counts is None else len(counts)
    weights, format = Weights(codes, scales, zeros, row_scales), format_of(codes, coding, inputs)
    tile = choose_tile(rows, experts, x)
    most_tiles = min(rows, (rows - 1) // tile.rows + experts)
    matmul_kernel[most_tiles, triton.cdiv(outputs, tile.columns)](
        *(x, weights, bias, counts, out, rows, experts, format, triton.next_power_of_2(experts)),
        *(outputs, tile.rows, tile.columns, tile.depth),
        num_warps=tile.columns // 16,
        num_stages=tile.stages,
    )
