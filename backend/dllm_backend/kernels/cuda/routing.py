"""MoE: sorting rows by expert, and mixing the outputs. `kernels/experts.py` has the reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024


@triton.jit(do_not_specialize=["routes"])
def routing_kernel(
    chosen: tl.tensor,  # [routes]
    counts: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    routes: int,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # A program finds one expert's routes, and puts them after those of the experts before it.
    expert, earlier = tl.program_id(0), tl.zeros([TILE], tl.int32)
    for start in range(0, routes, TILE):
        index = start + tl.arange(0, TILE)
        earlier += tl.load(chosen + index, index < routes, expert) < expert
    first, count = tl.sum(earlier, 0), 0
    for start in range(0, routes, TILE):
        index = start + tl.arange(0, TILE)
        is_own = tl.load(chosen + index, index < routes, -1) == expert
        place = first + count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(sources + place, index // CHOICES, is_own)
        tl.store(places + index, place, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@torch.library.custom_op("dllm::route", mutates_args=["counts", "sources", "places"])
def route(chosen: Tensor, counts: Tensor, sources: Tensor, places: Tensor) -> None:
    routing_kernel[(len(counts),)](
        chosen, counts, sources, places, chosen.numel(), chosen.shape[1], TILE
    )


@triton.jit
def mixing_kernel(
    answers: tl.tensor,  # [routes, SIZE]
    places: tl.tensor,  # [rows, CHOICES]
    shares: tl.tensor,
    out: tl.tensor,  # [rows, SIZE]
    CHOICES: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + row * CHOICES + choice)
        share = tl.load(shares + row * CHOICES + choice).to(tl.float32)
        total += share * tl.load(answers + place * SIZE + dim, dim < SIZE, 0.0)
    tl.store(out + row * SIZE + dim, total, dim < SIZE)


@torch.library.custom_op("dllm::mix", mutates_args=["out"])
def mix(answers: Tensor, places: Tensor, shares: Tensor, out: Tensor) -> None:
    assert answers.is_contiguous()
    rows, size = out.shape
    mixing_kernel[rows, triton.cdiv(size, TILE)](
        answers, places, shares, out, places.shape[1], size, TILE
    )
