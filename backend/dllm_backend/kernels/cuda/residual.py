"""Sums into the residual stream, a row to a program. `kernels/residual.py` has the references."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.cuda.rowwise import TILE


@triton.jit
def _sum_parts(
    parts: tl.tensor, row: tl.tensor, dim: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(dim.shape, tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (row * PARTS + part) * SIZE + dim, dim < SIZE, 0.0)
    return total


@triton.jit
def _norm(
    values: tl.tensor, gain: tl.tensor, dim: tl.tensor, eps: float, SIZE: tl.constexpr
) -> tl.tensor:
    scale = tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps)
    return values * scale * tl.load(gain + dim, dim < SIZE, 0.0).to(tl.float32)


@triton.jit
def parts_kernel(
    x: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.load(x + row * SIZE + dim, dim < SIZE, 0.0) + _sum_parts(
        parts, row, dim, PARTS, SIZE
    )
    tl.store(x + row * SIZE + dim, total, dim < SIZE)


@torch.library.custom_op("dllm::add_parts_", mutates_args=["x"])
def add_parts_(x: Tensor, parts: Tensor) -> None:
    assert x.is_contiguous() and parts.is_contiguous()
    rows, count, size = parts.shape
    parts_kernel[rows, triton.cdiv(size, TILE)](x, parts, count, size, TILE)


@triton.jit
def sandwich_kernel(
    x: tl.tensor,
    y: tl.tensor,
    gains: tl.tuple,
    outs: tl.tuple,
    eps: float,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    dim = tl.arange(0, PADDED_SIZE)
    place, is_real = tl.program_id(0).to(tl.int64) * SIZE + dim, dim < SIZE
    added = _norm(tl.load(y + place, is_real, 0.0).to(tl.float32), gains[0], dim, eps, SIZE)
    total = tl.load(x + place, is_real, 0.0) + added
    tl.debug_barrier()  # several warps may hold one element, and all must read it first
    tl.store(x + place, total, is_real)
    for index in tl.static_range(len(outs)):
        tl.store(outs[index] + place, _norm(total, gains[index + 1], dim, eps, SIZE), is_real)


@torch.library.custom_op("dllm::sandwich_", mutates_args=["x", "outs"])
def sandwich_(gains: list[Tensor], eps: float, x: Tensor, y: Tensor, outs: list[Tensor]) -> None:
    assert x.is_contiguous() and y.is_contiguous()
    rows, size = x.shape
    padded, warps = _row_shape(size)
    sandwich_kernel[(rows,)](x, y, tuple(gains), tuple(outs), eps, size, padded, num_warps=warps)


def sandwich(gains: list[Tensor], eps: float, x: Tensor, y: Tensor) -> Sequence[Tensor]:
    sandwich_(gains, eps, x, y, outs := [torch.empty_like(x) for _ in gains[1:]])
    return outs


@triton.jit
def branches_kernel(
    x: tl.tensor,
    dense: tl.tensor,
    parts: tl.tensor,
    in_canvas: tl.tensor,
    gains: tl.tuple,
    scales: tl.tuple,
    eps: float,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    place, is_real = row * SIZE + dim, dim < SIZE
    both = _norm(tl.load(dense + place, is_real, 0.0).to(tl.float32), gains[0], dim, eps, SIZE)
    both += _norm(_sum_parts(parts, row, dim, PARTS, SIZE), gains[1], dim, eps, SIZE)
    total = tl.load(x + place, is_real, 0.0) + _norm(both, gains[2], dim, eps, SIZE)
    scale = tl.where(tl.load(in_canvas + row), tl.load(scales[0]), tl.load(scales[1]))
    tl.debug_barrier()  # several warps may hold one element, and all must read it first
    tl.store(x + place, total * scale, is_real)


@torch.library.custom_op("dllm::join_branches_", mutates_args=["x"])
def join_branches_(
    gains: list[Tensor],
    eps: float,
    scales: list[Tensor],
    x: Tensor,
    dense: Tensor,
    parts: Tensor,
    in_canvas: Tensor,
) -> None:
    assert all(own.is_contiguous() for own in (x, dense, parts, in_canvas))
    rows, count, size = parts.shape
    padded, warps = _row_shape(size)
    branches_kernel[(rows,)](
        *(x, dense, parts, in_canvas, tuple(gains), tuple(scales), eps, count, size, padded),
        num_warps=warps,
    )


def _row_shape(size: int) -> tuple[int, int]:
    """A row's padded size, and the warps that hold it."""
    padded = triton.next_power_of_2(size)
    return padded, min(16, max(1, padded // 256))
