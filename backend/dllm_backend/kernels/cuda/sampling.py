"""The fused sampler, with one program per row.

A greedy row reads its logits once, and a sampled row twice. Top-k and top-p each add a search for
their cut-off, which reads them until one value is left: about 5 times, and at most `ROUNDS`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE, SEARCH_TILE, WARPS = 4096, 1024, 16
EDGES = tl.constexpr(16)  # cut-offs that one round of a search tries
ROUNDS = tl.constexpr(8)  # 16 ** 8 steps are finer than a float32
# No noise lifts a token from further below the best than this, and its mass is nothing.
MIN_SCALED = tl.constexpr(-32.0)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def exponential(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """exp(-noise), for the noise of `sampling.gumbel`."""
    bits = _scramble(key.to(tl.uint32) ^ _scramble(tokens)) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u). For the small u that win, 1 - u would lose their digits, so they get its series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 1 / 16, series, -tl.log(1 - u))


@triton.jit
def _summarize(
    logits: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The best logit, its first index, and the logsumexp."""
    # Each lane keeps its own maximum and sum. A finite floor keeps -inf from making NaN.
    best = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    token = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        ids = start + tl.arange(0, TILE)
        x = tl.load(logits + ids, ids < SIZE, float("-inf"))
        is_better, smaller = x > best, tl.exp(-tl.abs(x - best))
        total = tl.where(is_better, total * smaller + 1, total + smaller)
        token, best = tl.where(is_better, ids, token), tl.where(is_better, x, best)
    top = tl.max(best, 0)
    first = tl.min(tl.where(best == top, token, SIZE), 0)
    return top, first, top + tl.log(tl.sum(total * tl.exp(best - top), 0))


@triton.jit
def _find_cutoff(
    logits: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,  # a count, or a share of the mass from `low` up
    COUNTS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The scaled logit, from `low` up, at which the fewest best tokens reach the target."""
    high, number = tl.zeros_like(low), tl.arange(0, EDGES)
    rounds_left = ROUNDS
    while rounds_left > 0:
        edges = low + (high - low) * (number / EDGES)
        sums = tl.zeros([EDGES, TILE], tl.float32)
        for start in tl.range(0, SIZE, TILE, num_stages=4):
            ids = start + tl.arange(0, TILE)[None, :]
            scaled = (tl.load(logits + ids, ids < SIZE, float("-inf")) - best) * sharpness
            amount = 1.0 if COUNTS else tl.exp(scaled)
            sums = tl.where(scaled >= edges[:, None], sums + amount, sums)
        totals = tl.sum(sums, 1)
        if not COUNTS:
            target = tl.where(rounds_left == ROUNDS, target * tl.max(totals, 0), target)
        is_enough = (totals >= target) | (number == 0)
        low = tl.max(tl.where(is_enough, edges, MIN_SCALED), 0)
        high = tl.min(tl.where(is_enough, high, edges), 0)
        # If what is over the target is less than any one token, then no token can go.
        excess = tl.min(tl.where(is_enough, totals, float("inf")), 0) - target
        rounds_left = tl.where(excess < (1.0 if COUNTS else tl.exp(low)), 0, rounds_left - 1)
    return low


@triton.jit
def _draw(
    logits: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    key: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The token with the highest scaled logit plus noise, and the mass of those that took part."""
    top = tl.zeros([TILE], tl.float32)
    mass = tl.zeros([TILE], tl.float32)
    token = tl.zeros([TILE], tl.int32)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        ids = start + tl.arange(0, TILE)
        scaled = (tl.load(logits + ids, ids < SIZE, float("-inf")) - best) * sharpness
        weight = tl.where(scaled >= cutoff, tl.exp(scaled), 0.0)
        score = weight / exponential(key, ids)  # the exponential of that sum saves a logarithm
        token, top = tl.where(score > top, ids, token), tl.maximum(score, top)
        mass += weight
    return tl.min(tl.where(top == tl.max(top, 0), token, SIZE), 0), tl.sum(mass, 0)


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    mask_logits: tl.tensor,
    sampling: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    confidences: tl.tensor,
    log_totals: tl.tensor,
    floors: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SEARCH_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    best, token, words = _summarize(logits, SIZE, TILE)
    mask = tl.load(mask_logits + row)
    larger = tl.maximum(words, mask)
    log_total = larger + tl.log(tl.exp(words - larger) + tl.exp(mask - larger))
    confidence = tl.exp(best - log_total)
    floor = tl.full([], float("-inf"), tl.float32)

    sampling += 5 * row
    temperature, top_p = tl.load(sampling), tl.load(sampling + 1)
    top_k, min_p = tl.load(sampling + 2), tl.load(sampling + 3)
    sampled_confidence = tl.load(sampling + 4) > 0
    if (temperature > 0) & (tl.abs(log_total) < float("inf")):
        sharpness, cutoff = 1 / temperature, tl.full([], MIN_SCALED, tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            cutoff = _find_cutoff(logits, best, sharpness, cutoff, top_k, True, SIZE, SEARCH_TILE)
        if top_p < 1:
            cutoff = _find_cutoff(logits, best, sharpness, cutoff, top_p, False, SIZE, SEARCH_TILE)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, tl.log(min_p))
        floor = best + temperature * cutoff
        token, mass = _draw(logits, best, sharpness, cutoff, tl.load(keys + row), SIZE, TILE)
        drawn = tl.load(logits + token)
        chance = tl.exp((drawn - best) * sharpness) / mass
        confidence = tl.where(sampled_confidence, chance, tl.exp(drawn - log_total))
    tl.store(tokens + row, token)
    tl.store(confidences + row, confidence)
    tl.store(log_totals + row, log_total)
    tl.store(floors + row, floor)


def _empty_draw(logits: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = logits.shape[:1]
    confidence, log_total, floor = (logits.new_empty(rows) for _ in range(3))
    return logits.new_empty(rows, dtype=torch.long), confidence, log_total, floor


@torch.library.custom_op("dllm::sample", mutates_args=())
def sample(
    logits: Tensor, mask_logit: Tensor, sampling: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    draw = _empty_draw(logits)
    rows, size = logits.shape
    if rows:
        inputs = logits, mask_logit, sampling, keys
        sample_kernel[(rows,)](*inputs, *draw, size, TILE, SEARCH_TILE, num_warps=WARPS)
    return draw


sample.register_fake(_empty_draw)


@triton.jit(
    do_not_specialize=["key_stride", "step_stride", "width"],
    do_not_specialize_on_alignment=["sample_keys", "steps"],
)
def keys_kernel(
    sample_keys: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    key_stride: int,
    step_stride: int,
    width: int,
    TILE: tl.constexpr,
) -> None:
    canvas, slot = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    position = tl.load(positions + canvas * width + slot, slot < width, 0)
    by_position = _scramble(tl.load(sample_keys + canvas * key_stride) + position)
    key = _scramble(by_position + tl.load(steps + canvas * step_stride).to(tl.uint32))
    tl.store(out + canvas * width + slot, key.to(tl.int32), slot < width)


def _empty_keys(sample_keys: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
    return positions.new_empty(positions.shape, dtype=torch.int32)


@torch.library.custom_op("dllm::noise_keys", mutates_args=())
def noise_keys(sample_keys: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
    out = _empty_keys(sample_keys, positions, steps)
    count, width = positions.shape
    strides = sample_keys.stride(0), steps.stride(0)
    keys_kernel[count, triton.cdiv(width, 128)](
        sample_keys, positions.contiguous(), steps, out, *strides, width, 128
    )
    return out


noise_keys.register_fake(_empty_keys)
