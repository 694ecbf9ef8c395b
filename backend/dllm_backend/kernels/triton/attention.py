"""Paged, ragged attention. A program takes a tile of one segment's rows, for a few heads.

A small pass has too few tiles to fill a GPU, so each tile's keys are also split into parts, which
a second kernel joins.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 16
NARROW_CANVAS = 4  # the grid has a program for this many rows; more tiles than that take turns
MOST_PARTS, ROWS_TIMES_PARTS = 16, 512
JOINED_AT_ONCE = 2048
LAUNCH = {"num_warps": 4, "num_stages": 3}


@triton.jit(do_not_specialize=["rows"])
def attention_kernel(
    q: tl.tensor,  # [rows, heads, size], rows `q_stride` apart
    pool: tl.tensor,  # [slots, 2 * kv_heads, size]
    tiles: tl.tensor,  # their count, then for each: first row, rows, and where its pages start
    pages: tl.tensor,
    visible_until: tl.tensor,  # [rows]
    window_end: tl.tensor,  # [rows]
    sums: tl.tensor,  # [parts, rows, heads, size]: the values, weighted by exp(score - top)
    scales: tl.tensor,  # [parts, rows, heads, 2]: that top, and the sum of those weights
    rows: int,
    q_stride: int,
    scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    SHARED: tl.constexpr,  # heads a program, all on one key head, so that they share its reads
    PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    lane, dim = tl.arange(0, ROWS * SHARED), tl.arange(0, PADDED_SIZE)[None, :]
    head, part = tl.program_id(1) * SHARED + lane % SHARED, tl.program_id(2)
    kv_head = tl.program_id(1) * SHARED // (HEADS // KV_HEADS)
    for index in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        tile = tiles + 1 + 3 * index
        count, own_pages = tl.load(tile + 1), pages + tl.load(tile + 2)
        row = tl.load(tile) + tl.minimum(lane // SHARED, count - 1)  # spare lanes repeat the last
        query = tl.load(q + (row * q_stride + head * SIZE)[:, None] + dim, dim < SIZE, 0.0)
        until = tl.load(visible_until + row).to(tl.int32)
        since = tl.load(window_end + row).to(tl.int32) - window
        since = tl.where(window > 0, tl.maximum(since, 0), 0)
        first, last = tl.min(since, 0), tl.max(until, 0)
        span = tl.cdiv(last - first, tl.num_programs(2) * KEYS) * KEYS
        end = tl.minimum(first + (part + 1) * span, last)

        top = tl.full([ROWS * SHARED], -1e30, tl.float32)  # not -inf: a lane may see no key
        total = tl.zeros([ROWS * SHARED], tl.float32)
        mixed = tl.zeros([ROWS * SHARED, PADDED_SIZE], tl.float32)
        for start in range(first + part * span, end, KEYS):
            key = start + tl.arange(0, KEYS)
            slot = tl.load(own_pages + key // PAGE, key < end, 0) * PAGE + key % PAGE
            address = pool + ((slot * 2 * KV_HEADS + kv_head) * SIZE)[:, None] + dim
            is_written = (key < end)[:, None] & (dim < SIZE)  # an unwritten slot may hold NaN
            keys = tl.load(address, is_written, 0.0)
            values = tl.load(address + KV_HEADS * SIZE, is_written, 0.0)
            score = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            is_seen = (key[None, :] >= since[:, None]) & (key[None, :] < until[:, None])
            score = tl.where(is_seen, score, float("-inf"))
            higher = tl.maximum(top, tl.max(score, 1))
            weight, fade = tl.exp(score - higher[:, None]), tl.exp(top - higher)
            mixed = tl.dot(
                weight.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
            )
            total, top = total * fade + tl.sum(weight, 1), higher
        place, is_own = (part * rows + row) * HEADS + head, lane // SHARED < count
        tl.store(sums + (place * SIZE)[:, None] + dim, mixed, is_own[:, None] & (dim < SIZE))
        tl.store(scales + 2 * place, top, is_own)
        tl.store(scales + 2 * place + 1, total, is_own)


@triton.jit(do_not_specialize=["rows"])
def join_kernel(
    sums: tl.tensor,
    scales: tl.tensor,
    visible_until: tl.tensor,
    out: tl.tensor,  # [rows, heads, size]
    rows: int,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    dim, exists = tl.arange(0, PADDED_SIZE), query < rows * HEADS
    is_real = (tl.load(visible_until + query // HEADS, exists, 0) > 0)[None, :]
    place = tl.arange(0, PARTS)[:, None] * rows * HEADS + query[None, :]
    top = tl.load(scales + 2 * place, is_real, 0.0)
    total = tl.load(scales + 2 * place + 1, is_real, 1.0)
    is_read = is_real[:, :, None] & (dim < SIZE)[None, None, :]
    mixed = tl.load(sums + place[:, :, None] * SIZE + dim[None, None, :], is_read, 0.0)
    fade = tl.exp(top - tl.max(top, 0)[None, :])
    result = tl.sum(mixed * fade[:, :, None], 0) / tl.sum(total * fade, 0)[:, None]
    is_stored = exists[:, None] & (dim < SIZE)[None, :]
    tl.store(out + query[:, None] * SIZE + dim[None, :], result, is_stored)


def tiling(heads: int, kv_heads: int, size: int, item_bytes: int) -> dict[str, int]:
    """Sizes that keep a program within a GPU's registers and shared memory."""
    padded = max(16, triton.next_power_of_2(size))
    return {
        "ROWS": TILE_ROWS,
        "SHARED": math.gcd(heads // kv_heads, min(4, max(1, 512 // padded))),
        "PADDED_SIZE": padded,
        "KEYS": min(64, max(16, 16384 // (padded * item_bytes))),
    }


@torch.library.custom_op("dllm::paged_attention", mutates_args=["out"])
def paged_attention(
    q: Tensor,
    pool: Tensor,
    tiles: Tensor,
    pages: Tensor,
    visible_until: Tensor,
    window_end: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    page_size: int,
) -> None:
    """Padding rows are in no tile and have a `visible_until` of 0. They come out as zeros."""
    (rows, heads, size), kv_heads = q.shape, pool.shape[1] // 2
    sizes = tiling(heads, kv_heads, size, q.element_size())
    parts = min(MOST_PARTS, triton.next_power_of_2(triton.cdiv(ROWS_TIMES_PARTS, rows)))
    sums, scales = (q.new_empty(parts, rows, heads, n, dtype=torch.float32) for n in (size, 2))
    programs = min(len(tiles) // 3, triton.cdiv(rows, NARROW_CANVAS))
    attention_kernel[programs, heads // sizes["SHARED"], parts](
        *(q, pool, tiles, pages, visible_until, window_end, sums, scales),
        *(rows, q.stride(0), scale, window, heads, kv_heads, size, page_size),
        **sizes,
        **LAUNCH,
    )
    padded = sizes["PADDED_SIZE"]
    queries = max(1, JOINED_AT_ONCE // (parts * padded))
    join_kernel[(triton.cdiv(rows * heads, queries),)](
        sums, scales, visible_until, out, rows, heads, size, padded, parts, queries
    )
