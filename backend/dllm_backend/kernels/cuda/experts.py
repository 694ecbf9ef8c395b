"""All of a layer's experts in two matmuls, with no count read by the host.

The first gathers its rows and gates its results. The second multiplies by the shares.
"""

from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda import matmul
from dllm_backend.kernels.cuda.matmul import Tile, by_row, locate_outputs, multiply
from dllm_backend.kernels.cuda.rowwise import to_fp8
from dllm_backend.kernels.cuda.weights import WeightTensors, format_of, operands
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.mixture.router import ByExpert, Routes
from dllm_backend.kernels.rowwise import Gate

FEW_ROUTES = 16  # for each expert. With more, a wider tile gathers each row less often.
WIDE_TILE, WIDE_FP8_TILE = Tile(64, 128, 64, 4), Tile(64, 128, 128, 3)


def tiles_for(routes_per_expert: int, dtype: torch.dtype) -> list[Tile]:
    """The default comes first. Routers have favourites, so a tile holds twice the average."""
    tiles = matmul.tiles_for(2 * routes_per_expert, dtype)
    is_wide = routes_per_expert > FEW_ROUTES and dtype.itemsize == 2
    return [WIDE_TILE, tiles[1]] if is_wide else tiles


def fp8_tile_for(routes_per_expert: int) -> Tile:
    """For inputs that are rounded to FP8."""
    is_wide = routes_per_expert > FEW_ROUTES
    return WIDE_FP8_TILE if is_wide else tiles_for(routes_per_expert, torch.bfloat16)[0]


@triton.jit(do_not_specialize=["rows"])
def experts_kernel(
    x: tl.tensor,  # [routes / ROUTES_PER_INPUT, inputs]
    steps: tl.tensor,  # what each of those is multiplied by, if they are FP8, or else None
    weights: WeightTensors,  # one expert's outputs after another's
    counts: tl.tensor,  # [EXPERTS]
    routes: tl.tensor,  # [EXPERTS, rows]
    shares: tl.tensor,  # [routes], or None
    out: tl.tensor,  # [routes, OUTPUTS]
    rows: int,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Each expert's routes are cut into tiles. Columns are the fast axis, so that the programs
    # which gather the same rows run together.
    tile, ids = tl.program_id(1), tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + ids, ids < EXPERTS, 0), ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    within = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    is_route = within < tl.load(counts + expert)
    route = tl.load(routes + expert * rows + within, is_route, 0).to(tl.int64)
    source = route // ROUTES_PER_INPUT

    output, column = locate_outputs(tl.program_id(0), OUTPUTS, COLUMNS, GATE)
    output += expert * OUTPUTS * (2 if GATE != "" else 1)
    starts, end = x + source[:, None] * FORMAT.inputs, (FORMAT.inputs + DEPTH - 1) // DEPTH
    sums = multiply(starts, is_route[:, None], weights, output, 0, end, FORMAT, DEPTH)
    if steps is not None:
        sums *= tl.load(steps + source)
    if shares is not None:
        sums *= tl.load(shares + route)
    place = out + route[:, None] * OUTPUTS + column
    tl.store(place, by_row(sums, GATE), is_route[:, None] & (column < OUTPUTS))


@torch.library.custom_op("dllm::experts", mutates_args=["out"])
def experts_matmul(
    x: Tensor,
    steps: Tensor | None,
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    row_scales: Tensor | None,
    coding: list[int],
    counts: Tensor,
    routes: Tensor,
    shares: Tensor | None,
    out: Tensor,
    gate: str,
    tile: list[int],
) -> None:
    assert x.is_contiguous() and out.is_contiguous() and routes.is_contiguous()
    (experts, rows), (num_routes, outputs), own = routes.shape, out.shape, Tile(*tile)
    format = format_of(codes, coding, x.shape[1])
    weights = WeightTensors(
        codes if steps is None else codes.view(x.dtype), scales, zeros, row_scales
    )
    max_tiles = min(num_routes, (num_routes - 1) // own.rows + experts)
    experts_kernel[triton.cdiv(codes.shape[1], own.columns), max_tiles](
        *(x, steps, weights, counts, routes, shares, out, rows, format, experts),
        *(triton.next_power_of_2(experts), num_routes // len(x), outputs, gate),
        *(own.rows, own.columns, own.depth),
        num_warps=own.warps,
        num_stages=own.stages,
    )


class TiledExperts:
    def __init__(
        self,
        gate_up: Sequence[Matrix],
        gate: Gate,
        down: Matrix,
        tile: Tile,
        *,
        rounds_to_fp8: bool = False,
    ) -> None:
        """`gate_up` is one stack, or one of gates and one of ups. To round the inputs is lossy."""
        self._gate_up, self._gate, self._down = gate_up, gate, down
        self._tile, self._rounds = list(tile), rounds_to_fp8

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        run = partial(self._matmul, routes.grouped(len(self._down)), routes.chosen.numel())
        if len(self._gate_up) == 1:
            inner = run(x, self._gate_up[0], gate=self._gate.activation)
        else:
            inner = self._gate(torch.cat([run(x, side) for side in self._gate_up], 1))
        answers = run(inner, self._down, shares=routes.shares.contiguous())
        return answers.view(*routes.chosen.shape, -1)

    def _matmul(
        self,
        by_expert: ByExpert,
        num_routes: int,
        x: Tensor,
        weights: Matrix,
        *,
        gate: str = "",
        shares: Tensor | None = None,
    ) -> Tensor:
        out = x.new_empty(num_routes, weights.shape[-2] // (2 if gate else 1))
        inputs = to_fp8(x) if self._rounds else (x.contiguous(), None)
        experts_matmul(*inputs, *operands(weights), *by_expert, shares, out, gate, self._tile)
        return out
