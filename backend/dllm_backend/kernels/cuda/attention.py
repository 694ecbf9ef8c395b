"""Paged, ragged attention in one kernel. A program takes a tile of rows, for a few heads.

Where a tile's keys are split into parts, the program that finishes last joins them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.attention import context

ROWS_PER_PROGRAM = 4  # sizes the grid. With more tiles than programs, each loops over several.
ROWS, FIELDS = tl.constexpr(context.TILE_ROWS), tl.constexpr(context.TILE_FIELDS)


def attend(
    q: Tensor, pool: Tensor, rows: context.PaddedRows, scale: float, window: int, stages: int
) -> Tensor:
    """[rows, heads, size] -> [rows, heads * size]. The rows' keys and values are in the pool."""
    plan = rows.tiles, rows.pages, rows.visible_until, rows.window_end, rows.arrivals
    out = q.new_empty(q.shape)
    paged_attention(q, pool, *plan, out, scale, window, rows.page_size, stages)
    return out.flatten(1)


@triton.jit
def _join(
    sums: tl.tensor, scales: tl.tensor, place: tl.tensor, parts: tl.tensor, apart: int, SIZE: int
) -> tuple[tl.tensor, tl.tensor]:
    """Other programs wrote these, so they are read past this multiprocessor's cache."""
    top = tl.full(place.shape, -1e30, tl.float32)
    total = tl.zeros(place.shape, tl.float32)
    mixed = tl.zeros([place.shape[0], SIZE], tl.float32)
    for part in range(parts):
        own = place + part * apart
        own_top = tl.load(scales + 2 * own, cache_modifier=".cg")
        own_total = tl.load(scales + 2 * own + 1, cache_modifier=".cg")
        values = tl.load(sums + own[:, None] * SIZE + tl.arange(0, SIZE), cache_modifier=".cg")
        higher = tl.maximum(top, own_top)
        fade, own_fade = tl.exp(top - higher), tl.exp(own_top - higher)
        mixed = mixed * fade[:, None] + values * own_fade[:, None]
        total, top = total * fade + own_total * own_fade, higher
    return mixed, total


@triton.jit
def attention_kernel(
    q: tl.tensor,  # [rows, heads, size], rows `q_stride` apart
    pool: tl.tensor,  # [slots, 2 * kv_heads, size]
    tiles: tl.tensor,
    pages: tl.tensor,
    visible_until: tl.tensor,  # [rows]
    window_end: tl.tensor,  # [rows]
    arrivals: tl.tensor,  # [split tiles, programs]: how many of a tile's parts are done
    sums: tl.tensor,  # [split tiles, programs, lanes, padded size]: weighted by exp(score - top)
    scales: tl.tensor,  # [split tiles, programs, lanes, 2]: that top, and the sum of the weights
    out: tl.tensor,  # [rows, heads, size]
    q_stride: int,
    scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    SHARED: tl.constexpr,  # heads per program, all on one KV head, so they share its reads
    PADDED_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # A lane is one row and one head. Spare lanes repeat the last row or the last head.
    lane, dim = tl.arange(0, ROWS * SHARED), tl.arange(0, PADDED_SIZE)[None, :]
    group: tl.constexpr = HEADS // KV_HEADS
    program, programs = tl.program_id(1), tl.num_programs(1)
    kv_head, member = program % KV_HEADS, program // KV_HEADS * SHARED + lane % SHARED
    head = kv_head * group + tl.minimum(member, group - 1)
    for index in range(tl.program_id(0), tl.load(tiles).to(tl.int32), tl.num_programs(0)):
        tile = tiles + 1 + FIELDS * index
        count, own_pages = tl.load(tile + 1).to(tl.int32), pages + tl.load(tile + 2)
        part, parts = tl.load(tile + 3).to(tl.int32), tl.load(tile + 4).to(tl.int32)
        own_start, own_end = tl.load(tile + 5).to(tl.int32), tl.load(tile + 6).to(tl.int32)
        distance = tl.load(tile + 7).to(tl.int32)
        row = tl.load(tile).to(tl.int32) + tl.minimum(lane // SHARED, count - 1)
        query = tl.load(q + (row * q_stride + head * SIZE)[:, None] + dim, dim < SIZE, 0.0)
        until = tl.load(visible_until + row).to(tl.int32)
        since = tl.load(window_end + row).to(tl.int32) - window
        since = tl.where(window > 0, tl.maximum(since, 0), 0)
        first, last = tl.min(since, 0), tl.max(until, 0)
        span = tl.cdiv(last - first, parts * KEYS) * KEYS
        end = tl.minimum(first + (part + 1) * span, last)

        top = tl.full([ROWS * SHARED], -1e30, tl.float32)  # not -inf: a lane may see no key
        total = tl.zeros([ROWS * SHARED], tl.float32)
        mixed = tl.zeros([ROWS * SHARED, PADDED_SIZE], tl.float32)
        for start in range(first + part * span, end, KEYS):
            key = start + tl.arange(0, KEYS)
            stored = key + tl.where((key >= own_start) & (key < own_end), distance, 0)
            slot = tl.load(own_pages + stored // PAGE, key < end, 0) * PAGE + stored % PAGE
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

        result = out + ((row * HEADS + head) * SIZE)[:, None] + dim
        is_own = ((lane // SHARED < count) & (member < group))[:, None] & (dim < SIZE)
        # A row that saw a key has a total of at least 1. A padding row saw none, and gets zeros.
        if parts == 1:
            tl.store(result, mixed / tl.maximum(total, 0.5)[:, None], is_own)
        else:
            place = (index * programs + program) * ROWS * SHARED + lane
            tl.store(sums + place[:, None] * PADDED_SIZE + dim, mixed)
            tl.store(scales + 2 * place, top)
            tl.store(scales + 2 * place + 1, total)
            tl.debug_barrier()  # one thread announces the part, so all must have written theirs
            arrived = arrivals + (index - part) * programs + program
            is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == parts - 1
            tl.debug_barrier()
            if is_last:
                apart = programs * ROWS * SHARED
                mixed, total = _join(sums, scales, place - part * apart, parts, apart, PADDED_SIZE)
                tl.store(result, mixed / tl.maximum(total, 0.5)[:, None], is_own)
                tl.store(arrived, 0)


@torch.library.custom_op("dllm::paged_attention", mutates_args=["arrivals", "out"])
def paged_attention(
    q: Tensor,
    pool: Tensor,
    tiles: Tensor,
    pages: Tensor,
    visible_until: Tensor,
    window_end: Tensor,
    arrivals: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    page_size: int,
    stages: int,
) -> None:
    rows, heads, size = q.shape
    kv_heads = pool.shape[1] // 2
    # These sizes keep a program within a GPU's registers and shared memory.
    padded = max(16, triton.next_power_of_2(size))
    group = heads // kv_heads
    shared = min(triton.next_power_of_2(group), 4, max(1, 512 // padded))
    keys = min(64, max(16, 16384 // (padded * q.element_size())))
    programs = kv_heads * triton.cdiv(group, shared)
    lanes = context.TILE_ROWS * shared
    assert len(arrivals) >= context.MAX_SPLIT_TILES * programs
    sums, scales = (
        q.new_empty(context.MAX_SPLIT_TILES, programs, lanes, n, dtype=torch.float32)
        for n in (padded, 2)
    )
    attention_kernel[triton.cdiv(rows, ROWS_PER_PROGRAM) + context.MAX_PARTS, programs](
        *(q, pool, tiles, pages, visible_until, window_end, arrivals, sums, scales, out),
        *(q.stride(0), scale, window, heads, kv_heads, size, page_size, shared, padded, keys),
        num_warps=4 if lanes * padded <= 4096 else 8,
        num_stages=stages,
        maxnreg=255,  # left to itself, the assembler spills to stay at 128
    )
