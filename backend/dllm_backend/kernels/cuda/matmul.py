"""A tiled matmul, with the gating or the residual after it. Experts share its loop."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda.rowwise import activate
from dllm_backend.kernels.cuda.weights import (
    IS_COMPILED,
    WeightTensors,
    format_of,
    load_weights,
    scale_outputs,
)

MIN_PROGRAMS = 128  # about the multiprocessors of the largest cards
FEW_SPLITS = 4  # with more, summing them takes about as long as the matmul


class Tile(NamedTuple):
    rows: int
    columns: int  # with gating, half are gates and half are ups
    depth: int
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share a tile's inputs

    def __str__(self) -> str:
        return "x".join(map(str, self))


def tiles_for(rows: int, dtype: torch.dtype) -> list[Tile]:
    """The default comes first."""
    height = min(128, max(16, triton.next_power_of_2(rows)))
    if dtype.itemsize == 4:
        return [Tile(min(height, 64), 64, 32, 2)]
    smaller = Tile(height // 2, 64, 128, 3) if height > 16 else Tile(height, 32, 128, 3, warps=2)
    return [Tile(height, 64, 128, 3), smaller]


def split_tiles_for(max_rows: int, outputs: int, inputs: int, dtype: torch.dtype) -> list[Tile]:
    """For a dense layer. Its inputs are split until the class's fewest rows fill a card."""
    min_rows, tiles = min(max_rows, 1024) // 2 + 1, []
    for tile in tiles_for(max_rows, dtype):
        programs = triton.cdiv(min_rows, tile.rows) * triton.cdiv(outputs, tile.columns)
        filling = triton.cdiv(MIN_PROGRAMS, programs)
        # With two programs on a multiprocessor, one can multiply while the other dequantizes.
        doubling = min(FEW_SPLITS, 2 * MIN_PROGRAMS // programs)
        steps = triton.cdiv(inputs, tile.depth)
        tiles.append(tile._replace(splits=min(steps, max(filling, doubling))))
    return sorted(tiles, key=lambda tile: max(tile.splits, FEW_SPLITS))


@triton.jit
def _wait_for(sums: tl.tensor) -> tl.tensor:
    """Hopper's matmul is asynchronous, and Triton before 3.9 lets the next iteration overwrite
    registers that it is still reading (triton-lang/triton#9433). A use of the sums prevents that.
    """
    if IS_COMPILED:
        sums = tl.inline_asm_elementwise("", "=f,0", [sums], tl.float32, is_pure=False, pack=1)
    return sums


@triton.jit
def locate_outputs(
    tile: tl.tensor, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr, GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows of the weights, [COLUMNS, 1], and its columns of the result."""
    own: tl.constexpr = COLUMNS // 2 if GATE != "" else COLUMNS
    lane = tl.arange(0, COLUMNS)
    output = tl.minimum(tile * own + lane % own, OUTPUTS - 1) + lane // own * OUTPUTS
    return output.to(tl.int64)[:, None], tile * own + tl.arange(0, own)


@triton.jit
def multiply(
    x: tl.tensor,  # [ROWS, 1]: where each row starts
    is_row: tl.tensor,
    weights: WeightTensors,
    output: tl.tensor,  # [COLUMNS, 1]
    first_step: int,
    end_step: int,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, ROWS]. The weights are the left operand, which Hopper can take from registers."""
    sums = tl.zeros([output.shape[0], x.shape[0]], tl.float32)
    for step in range(first_step, end_step):
        k = step * DEPTH + tl.arange(0, DEPTH)
        right = tl.load(x + k, is_row & (k < FORMAT.inputs), 0.0)
        if right.dtype == tl.float8e4nv:  # then the weights are too, with a scale for each row
            left = tl.load(weights.codes + output * FORMAT.stride + k, k < FORMAT.inputs, 0.0)
            sums = tl.dot(left, tl.trans(right), sums)
        else:
            left = load_weights(weights, output, step * DEPTH, FORMAT, DEPTH, right.dtype)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
            if weights.scales is not None:  # only dequantized weights are in registers
                sums = _wait_for(sums)
    return scale_outputs(sums, weights, output, FORMAT)


@triton.jit
def by_row(sums: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """[COLUMNS, ROWS] -> [ROWS, COLUMNS], or with gating half as many columns."""
    if GATE != "":
        halves = tl.reshape(sums, [2, sums.shape[0] // 2, sums.shape[1]])
        gate, up = tl.split(tl.permute(halves, 2, 1, 0))
        result = activate(gate, GATE) * up
    else:
        result = tl.trans(sums)
    return result


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,  # [rows, inputs]
    weights: WeightTensors,  # with a GATE, OUTPUTS gates and then that many ups
    bias: tl.tensor,  # or None
    arrivals: tl.tensor,  # [tiles]: how many of a tile's splits are done. It is left as zeros.
    partials: tl.tensor,  # [tiles, SPLITS, COLUMNS, ROWS]
    out: tl.tensor,  # [rows, OUTPUTS]
    rows: int,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,  # an activation's name, or empty
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    # Rows are the fast axis, so the programs that read the same weights run together.
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    output, column = locate_outputs(tl.program_id(1), OUTPUTS, COLUMNS, GATE)
    steps: tl.constexpr = (FORMAT.inputs + DEPTH - 1) // DEPTH
    split = tl.program_id(2) if SPLITS > 1 else 0
    first, end = steps * split // SPLITS, steps * (split + 1) // SPLITS
    sums = multiply(x + row * FORMAT.inputs, row < rows, weights, output, first, end, FORMAT, DEPTH)

    if SPLITS > 1:  # the one that arrives last sums them all, always in the same order
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        within = tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)
        own = partials + tile * SPLITS * COLUMNS * ROWS + within
        tl.store(own + split * COLUMNS * ROWS, sums)
        tl.debug_barrier()  # one thread announces the split, so all must have written theirs
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < SPLITS - 1:
            return
        tl.debug_barrier()
        tl.store(arrivals + tile, 0)
        sums = tl.load(own, cache_modifier=".cg")  # past this multiprocessor's cache
        for other in range(1, SPLITS):
            sums += tl.load(own + other * COLUMNS * ROWS, cache_modifier=".cg")

    if bias is not None:
        sums += tl.load(bias + output)
    result = by_row(sums, GATE)
    place, is_real = out + row * OUTPUTS + column, (row < rows) & (column < OUTPUTS)
    if ADDS:
        result += tl.load(place, is_real, 0.0)
        tl.debug_barrier()  # several warps may hold one element, and all must read it first
    tl.store(place, result, is_real)


@torch.library.custom_op("dllm::matmul", mutates_args=["arrivals", "out"])
def matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    coding: list[int],
    bias: Tensor | None,
    arrivals: Tensor,
    out: Tensor,
    gate: str,
    adds: bool,
    tile: list[int],
) -> None:
    assert x.is_contiguous() and out.is_contiguous()
    rows, inputs = x.shape
    weights = WeightTensors(codes, scales, zeros, row_scales)
    own = Tile(*tile)
    grid = triton.cdiv(rows, own.rows), triton.cdiv(len(codes), own.columns), own.splits
    tiles = grid[0] * grid[1] if own.splits > 1 else 1
    assert tiles <= len(arrivals)
    partials = x.new_empty(tiles, own.splits, own.columns, own.rows, dtype=torch.float32)
    matmul_kernel[grid](
        *(x, weights, bias, arrivals, partials, out, rows, format_of(codes, coding, inputs)),
        *(out.shape[1], gate, adds, own.rows, own.columns, own.depth, own.splits),
        num_warps=own.warps,
        num_stages=own.stages,
    )
