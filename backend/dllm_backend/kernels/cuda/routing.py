"""The router in two kernels: a matmul, and each row's choice. `mixture/router.py` has the rules."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.mixture.router import ByExpert, Routes, RoutingRule

SMALL_TILE, LARGE_TILE = (16, 16), (32, 64)  # rows and experts
# The matrix is small, so its inputs are split too, or most multiprocessors would be idle.
SPLITS, DEPTH = 8, 32


@dataclass(frozen=True)
class Rule:
    """What the kernel is compiled for."""

    experts: int
    top_k: int
    is_sigmoid: int
    normalizes: int
    groups: int
    kept_groups: int
    block: int
    capacity: int


@triton.jit(do_not_specialize=["rows"])
def logits_kernel(
    x: tl.tensor,  # [rows, SIZE]
    weight: tl.tensor,  # float32 [EXPERTS, SIZE]
    logits: tl.tensor,  # [rows, SPLITS, EXPERTS]: the splits add up to them
    counts: tl.tensor,  # [EXPERTS], which it clears for the next kernel
    rows: int,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row, split = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None], tl.program_id(2)
    # Three products of tensor cores' 11 bits come within a few last digits of float32's.
    precision: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32x3"
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, SIZE, SPLITS * DEPTH):
        k = start + split * DEPTH + tl.arange(0, DEPTH)
        left = tl.load(x + row * SIZE + k, (row < rows) & (k < SIZE), 0.0).to(tl.float32)
        exists = (expert < EXPERTS)[:, None] & (k < SIZE)
        right = tl.load(weight + expert[:, None] * SIZE + k, exists, 0.0)
        sums = tl.dot(left, tl.trans(right), sums, input_precision=precision)
    place = logits + (row * SPLITS + split) * EXPERTS + expert
    tl.store(place, sums, (row < rows) & (expert < EXPERTS))
    if tl.program_id(1) + split == 0:
        tl.store(counts + expert, 0, expert < EXPERTS)


@triton.jit
def _rank(values: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The places of the best COUNT, and -1 for the rest. Even among NaNs it finds that many."""
    ids, values = tl.arange(0, values.shape[0]), tl.where(values == values, values, float("-inf"))
    rank = tl.full(values.shape, -1, tl.int32)
    for place in range(COUNT):
        is_free = exists & (rank < 0)
        top = tl.max(tl.where(is_free, values, float("-inf")), 0)
        first = tl.min(tl.where(is_free & (values == top), ids, values.shape[0]), 0)
        rank = tl.where(ids == first, place, rank)
    return rank


@triton.jit
def _scores(
    logits: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    ids: tl.tensor,
    RULE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A row's scores, and what its experts are ranked by."""
    exists, own = ids < RULE.experts, tl.zeros(ids.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        own += tl.load(logits + (row * SPLITS + split) * RULE.experts + ids, exists, float("-inf"))
    if RULE.is_sigmoid:
        scores = tl.sigmoid(own)
        own = scores
        if bias is not None:
            own += tl.load(bias + ids, exists, 0.0)
    else:
        scores = tl.exp(own - tl.max(own, 0))
        scores /= tl.sum(scores, 0)
    return scores, own


@triton.jit
def _in_best_groups(
    ranking: tl.tensor, ids: tl.tensor, RULE: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    group = tl.arange(0, GROUPS)
    is_member = ids // (RULE.experts // RULE.groups) == group[:, None]
    own = tl.where(is_member, ranking, float("-inf"))
    best = tl.max(own, 1)
    first = tl.min(tl.where(own == best[:, None], ids, RULE.experts), 1)
    second = tl.max(tl.where(ids == first[:, None], float("-inf"), own), 1)
    is_kept = _rank(best + second, group < RULE.groups, RULE.kept_groups) >= 0
    return tl.max((is_member & is_kept[:, None]).to(tl.int32), 0) > 0


@triton.jit(do_not_specialize=["rows"])
def choice_kernel(
    logits: tl.tensor,
    bias: tl.tensor,  # or None
    expert_scales: tl.tensor,  # or None
    positions: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    rows: int,
    scale: float,
    RULE: tl.constexpr,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,  # these two are padded
    GROUPS: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0), tl.arange(0, EXPERTS)
    exists = ids < RULE.experts
    scores, ranking = _scores(logits, bias, row, ids, RULE, SPLITS)
    if RULE.block:
        # Its block is the run of rows around it whose positions count up from a multiple.
        first = tl.maximum(row - (tl.load(positions + row) % RULE.block).to(tl.int32), 0)
        best, goes_on = ranking, first >= 0
        for other in range(first, tl.minimum(first + RULE.block, rows)):
            goes_on &= tl.load(positions + other) % RULE.block == other - first
            theirs = _scores(logits, bias, other, ids, RULE, SPLITS)[1]
            best = tl.where(goes_on, tl.maximum(best, theirs), best)
        ranking = tl.where(_rank(best, exists, RULE.capacity) >= 0, ranking, float("-inf"))
    elif RULE.groups > 1:
        ranking = tl.where(_in_best_groups(ranking, ids, RULE, GROUPS), ranking, float("-inf"))
    rank = _rank(ranking, exists, RULE.top_k)
    is_chosen, route = rank >= 0, row * RULE.top_k + rank
    if RULE.normalizes:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0), 0) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, exists, 0.0)
    tl.store(chosen + route, ids, is_chosen)
    tl.store(shares + route, scores * scale, is_chosen)
    # An expert's routes come in any order. A row's result does not depend on its place in a tile.
    place = tl.atomic_add(counts + ids, 1, is_chosen, sem="relaxed")
    tl.store(routes + ids * rows + place, route, is_chosen)


@torch.library.custom_op("dllm::router_logits", mutates_args=["logits", "counts"])
def router_logits(
    x: Tensor, weight: Tensor, logits: Tensor, counts: Tensor, tile: list[int]
) -> None:
    assert x.is_contiguous()
    rows, (experts, size) = len(x), weight.shape
    grid = triton.cdiv(experts, tile[1]), triton.cdiv(rows, tile[0]), SPLITS
    logits_kernel[grid](
        x, weight, logits, counts, rows, experts, size, SPLITS, DEPTH, *tile, num_warps=2
    )


@torch.library.custom_op("dllm::choose", mutates_args=["results"])
def choose(
    logits: Tensor,
    bias: Tensor | None,
    expert_scales: Tensor | None,
    positions: Tensor,
    results: list[Tensor],
    scale: float,
    rule: list[int],
) -> None:
    rows, own = len(logits), Rule(*rule)
    padded = map(triton.next_power_of_2, (max(32, own.experts), own.groups))
    choice_kernel[(rows,)](
        *(logits, bias, expert_scales, positions, *results, rows, scale, own, SPLITS, *padded),
        num_warps=1,
    )


def route(
    weight: Tensor, rule: RoutingRule, tile: tuple[int, int], x: Tensor, positions: Tensor
) -> Routes:
    rows, experts = len(x), len(weight)
    logits = weight.new_empty(rows, SPLITS, experts)
    chosen, shares = positions.new_empty(rows, rule.top_k), weight.new_empty(rows, rule.top_k)
    counts, routes = (x.new_empty(n, dtype=torch.int32) for n in ([experts], [experts, rows]))
    router_logits(x.contiguous(), weight, logits, counts, list(tile))
    figures = [experts, rule.top_k, int(rule.score == "sigmoid"), int(rule.normalizes)]
    figures += rule.groups, rule.kept_groups, rule.block, rule.capacity
    results = [chosen, shares, counts, routes]
    choose(logits, rule.bias, rule.expert_scales, positions, results, rule.scale, figures)
    return Routes(chosen, shares, ByExpert(counts, routes))
