"""Paged, ragged attention in one kernel. A program takes a tile of rows, for a few heads.

Where a tile's keys are split into parts, the program that finishes last joins them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dllm_backend.kernels.attention import context
from dllm_backend.kernels.attention.layer import LANE_VALUES

ROWS_PER_PROGRAM = 4  # sizes the grid. With more tiles than programs, each loops over several.
FIELDS = tl.constexpr(context.TILE_FIELDS)
MAX_VALUE_SIZE = 256  # the sums of a wider head would not fit the registers, so programs share it


def attend(
    q: Tensor, pool: Tensor, rows: context.PaddedRows, scale: float, window: int, stages: int
) -> Tensor:
    """[rows, heads, size] -> [rows, heads * size]. The rows' keys and values are in the pool."""
    plan = rows.tiles, rows.pages, rows.visible_until, rows.window_end, rows.arrivals
    out, (lanes, shared, _) = q.new_empty(q.shape), rows.tiling
    paged_attention(q, pool, *plan, out, scale, window, rows.page_size, [lanes, shared, stages])
    return out.flatten(1)


@triton.jit
def _join(
    sums: tl.tensor, scales: tl.tensor, place: tl.tensor, parts: tl.tensor, apart: int, SIZE: int
) -> tl.tensor:
    """Other programs wrote these, so they are read past this multiprocessor's cache."""
    top = tl.full(place.shape, -1e30, tl.float32)
    total = tl.zeros(place.shape, tl.float32)
    mixed = tl.zeros([place.shape[0], sums.shape[1]], tl.float32)
    for part in range(parts):
        own = place + part * apart
        own_top = tl.load(scales + 2 * own, cache_modifier=".cg")
        own_total = tl.load(scales + 2 * own + 1, cache_modifier=".cg")
        values = tl.load(sums + own[:, None] * SIZE, cache_modifier=".cg")
        higher = tl.maximum(top, own_top)
        fade, own_fade = tl.exp(top - higher), tl.exp(own_top - higher)
        mixed = mixed * fade[:, None] + values * own_fade[:, None]
        total, top = total * fade + own_total * own_fade, higher
    return mixed / tl.maximum(total, 0.5)[:, None]


@triton.jit
def attention_kernel(
    q: tl.tensor,  # [rows, heads, size], rows `q_stride` apart
    pool: tl.tensor,  # [slots, 2 * kv_heads, size]
    tiles: tl.tensor,
    pages: tl.tensor,
    visible_until: tl.tensor,  # [rows]
    window_end: tl.tensor,  # [rows]
    arrivals: tl.tensor,  # [split tiles, programs]: how many of a tile's parts are done
    sums: tl.tensor,  # [split tiles, programs, lanes, VALUE_SIZE]: weighted by exp(score - top)
    scales: tl.tensor,  # [split tiles, programs, lanes, 2]: that top, and the sum of the weights
    out: tl.tensor,  # [rows, heads, size]
    q_stride: int,
    scale: float,
    window: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,  # these two are the `Tiling`'s
    SHARED: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,  # the part of each value that a program takes
    KEYS: tl.constexpr,
) -> None:
    # A lane is one row and one head. Spare lanes repeat the last row or the last head.
    lane, dim = tl.arange(0, LANES), tl.arange(0, PADDED_SIZE)[None, :]
    group: tl.constexpr = HEADS // KV_HEADS
    program, programs = tl.program_id(1), tl.num_programs(1)
    slices: tl.constexpr = PADDED_SIZE // VALUE_SIZE
    within, heads = tl.arange(0, VALUE_SIZE)[None, :], program // slices
    value_dim = program % slices * VALUE_SIZE + within
    kv_head, member = heads % KV_HEADS, heads // KV_HEADS * SHARED + lane % SHARED
    head = kv_head * group + tl.minimum(member, group - 1)
    num_tiles = tl.load(tiles).to(tl.int32)
    # Most programs take one tile, so what was hoisted out of this loop would only hold registers.
    for index in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), disable_licm=True):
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

        top = tl.full([LANES], -1e30, tl.float32)  # not -inf: a lane may see no key
        total = tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, VALUE_SIZE], tl.float32)
        for start in range(first + part * span, end, KEYS):
            key = start + tl.arange(0, KEYS)
            stored = key + tl.where((key >= own_start) & (key < own_end), distance, 0)
            slot = tl.load(own_pages + stored // PAGE, key < end, 0) * PAGE + stored % PAGE
            address = pool + ((slot * 2 * KV_HEADS + kv_head) * SIZE)[:, None]
            is_written = (key < end)[:, None]  # an unwritten slot may hold NaN
            keys = tl.load(address + dim, is_written & (dim < SIZE), 0.0)
            values = tl.load(
                address + KV_HEADS * SIZE + value_dim, is_written & (value_dim < SIZE), 0.0
            )
            score = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            is_seen = (key[None, :] >= since[:, None]) & (key[None, :] < until[:, None])
            score = tl.where(is_seen, score, float("-inf"))
            higher = tl.maximum(top, tl.max(score, 1))
            weight, fade = tl.exp(score - higher[:, None]), tl.exp(top - higher)
            mixed = tl.dot(
                weight.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
            )
            total, top = total * fade + tl.sum(weight, 1), higher

        result = out + ((row * HEADS + head) * SIZE)[:, None]
        is_own = ((lane // SHARED < count) & (member < group))[:, None]
        # A row that saw a key has a total of at least 1. A padding row saw none, and gets zeros.
        if parts == 1:
            mixed /= tl.maximum(total, 0.5)[:, None]
            tl.store(result + value_dim, mixed, is_own & (value_dim < SIZE))
        else:
            place = (index * programs + program) * LANES + lane
            tl.store(sums + place[:, None] * VALUE_SIZE + within, mixed)
            tl.store(scales + 2 * place, top)
            tl.store(scales + 2 * place + 1, total)
            tl.debug_barrier()  # one thread announces the part, so all must have written theirs
            arrived = arrivals + (index - part) * programs + program
            is_last = tl.atomic_add(arrived, 1, sem="acq_rel") == parts - 1
            tl.debug_barrier()
            if is_last:
                apart = programs * LANES
                width: tl.constexpr = min(VALUE_SIZE, 64)  # at a time, or the registers would spill
                for offset in range(0, VALUE_SIZE, width):
                    own = offset + tl.arange(0, width)[None, :]
                    joined = _join(
                        sums + own, scales, place - part * apart, parts, apart, VALUE_SIZE
                    )
                    own += program % slices * VALUE_SIZE
                    tl.store(result + own, joined, is_own & (own < SIZE))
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
    tile: list[int],
) -> None:
    rows, heads, size = q.shape
    kv_heads = pool.shape[1] // 2
    lanes, shared, stages = tile
    # These sizes keep a program within a GPU's registers and shared memory.
    padded = max(16, triton.next_power_of_2(size))
    value_size = padded if lanes * padded <= 64 * MAX_VALUE_SIZE else MAX_VALUE_SIZE
    is_wide = lanes * padded > LANE_VALUES  # only on Hopper, which has the shared memory
    keys = (
        LANE_VALUES // padded if is_wide else min(64, max(16, 16384 // (padded * q.element_size())))
    )
    programs = kv_heads * triton.cdiv(heads // kv_heads, shared) * (padded // value_size)
    assert len(arrivals) >= context.MAX_SPLIT_TILES * programs
    sums, scales = (
        q.new_empty(context.MAX_SPLIT_TILES, programs, lanes, n, dtype=torch.float32)
        for n in (value_size, 2)
    )
    num_tiles = triton.cdiv(rows, ROWS_PER_PROGRAM) + context.MAX_PARTS
    attention_kernel[min(num_tiles, len(tiles) // context.TILE_FIELDS), programs](
        *(q, pool, tiles, pages, visible_until, window_end, arrivals, sums, scales, out),
        *(q.stride(0), scale, window, heads, kv_heads, size, page_size),
        *(lanes, shared, padded, value_size, keys),
        # Four warps are one of Hopper's warp groups, which takes all 64 lanes.
        num_warps=4 if lanes * padded <= 4096 or (lanes, q.itemsize) == (64, 2) else 8,
        num_stages=stages,
        maxnreg=255,  # left to itself, the assembler spills to stay at 128
    )
