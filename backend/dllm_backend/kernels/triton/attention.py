"""Paged, ragged attention. A program takes a tile of one segment's rows, for a few heads."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS = 16


@triton.jit
def attention_kernel(
    q: tl.tensor,  # [rows, heads, size], rows `q_stride` apart
    pool: tl.tensor,  # [slots, 2 * kv_heads, size]
    tiles: tl.tensor,  # [tiles, 3]: first row, rows, and where its segment's pages start
    pages: tl.tensor,
    visible_until: tl.tensor,  # [rows]
    window_end: tl.tensor,  # [rows]
    out: tl.tensor,  # [rows, heads, size]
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
    tile = tiles + 3 * tl.program_id(0)
    count = tl.load(tile + 1)
    if count == 0:
        return
    lane, dim = tl.arange(0, ROWS * SHARED), tl.arange(0, PADDED_SIZE)[None, :]
    row = tl.load(tile) + tl.minimum(lane // SHARED, count - 1)  # spare lanes repeat the last row
    head = tl.program_id(1) * SHARED + lane % SHARED
    kv_head = tl.program_id(1) * SHARED // (HEADS // KV_HEADS)
    query = tl.load(q + (row * q_stride + head * SIZE)[:, None] + dim, dim < SIZE, 0.0)
    until = tl.load(visible_until + row)
    since = tl.where(window > 0, tl.maximum(tl.load(window_end + row) - window, 0), 0)
    own_pages, end = pages + tl.load(tile + 2), tl.max(until, 0)

    top = tl.full([ROWS * SHARED], -1e30, tl.float32)
    total = tl.zeros([ROWS * SHARED], tl.float32)
    mixed = tl.zeros([ROWS * SHARED, PADDED_SIZE], tl.float32)
    for start in range(tl.min(since, 0), end, KEYS):
        key = start + tl.arange(0, KEYS)
        slot = tl.load(own_pages + key // PAGE, key < end, 0) * PAGE + key % PAGE
        address = pool + ((slot * 2 * KV_HEADS + kv_head) * SIZE)[:, None] + dim
        is_written = (key < end)[:, None] & (dim < SIZE)  # an unwritten slot may hold NaN
        keys = tl.load(address, is_written, 0.0)
        score = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        is_seen = (key[None, :] >= since[:, None]) & (key[None, :] < until[:, None])
        score = tl.where(is_seen, score, float("-inf"))
        higher = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp(score - higher[:, None]), tl.exp(top - higher)
        values = tl.load(address + KV_HEADS * SIZE, is_written, 0.0)
        mixed = tl.dot(
            weight.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
        )
        total, top = total * fade + tl.sum(weight, 1), higher
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    is_own = (lane // SHARED < count)[:, None] & (dim < SIZE)
    tl.store(out + ((row * HEADS + head) * SIZE)[:, None] + dim, result, is_own)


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
    """Rows that are in no tile keep what `out` holds."""
    (_, heads, size), kv_heads = q.shape, pool.shape[1] // 2
    sizes = tiling(heads, kv_heads, size, q.element_size())
    attention_kernel[len(tiles), heads // sizes["SHARED"]](
        *(q, pool, tiles, pages, visible_until, window_end, out, q.stride(0), scale, window),
        *(heads, kv_heads, size, page_size),
        **sizes,
        num_stages=2,
    )
