"""Ragged attention over the paged KV pool, in plain torch.

Sequences of like size are padded into one bucket, so a layer loops over a few buckets however
many requests there are.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dllm_backend.kernels.attention.context import PaddedRows, Rows
from dllm_backend.kernels.transfer import Indices, to_device

# Below these sizes, padding costs less than another bucket.
SMALL_QUERY, SMALL_CONTEXT = 16, 128
# Not cuDNN, which builds and keeps a plan for each new shape. Nearly every pass has one.
CUDA_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class BucketedAttention:
    """One pass's attention: planned once, then called by each layer."""

    def __init__(self, rows: Rows, pool: list[Tensor], padded: PaddedRows | None = None) -> None:
        self._rows, self._pool = rows, pool
        device = pool[0].device
        self._write_slots = to_device(rows.slots(rows.segment, rows.positions), device)
        if padded:
            self._key_ranges = padded.visible_until, padded.window_end
        else:
            ranges = rows.visible_until, rows.window_end
            self._key_ranges = to_device(ranges[0], device), to_device(ranges[1], device)
        self._plans: dict[tuple[int, int], _Plan] = {}  # by window, and heads per key head

    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
        """Stores kv, [rows, 2 * kv_heads, d], then attends: [rows, heads, d] -> [rows, heads*d]."""
        pool = self._pool[layer]
        count = len(self._write_slots)
        pool.index_copy_(0, self._write_slots, kv[:count])
        key = window, 2 * q.shape[1] // kv.shape[1]
        if key not in self._plans:
            self._plans[key] = _plan(self._rows, *self._key_ranges, *key, q.dtype)
        plan = self._plans[key]
        if plan.unpad is None:
            out = _attend(q[:count], pool, plan.buckets[0], scale)
        else:
            parts = [_attend(q.index_select(0, b.rows), pool, b, scale) for b in plan.buckets]
            out = (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, plan.unpad)
        return out if count == len(q) else F.pad(out, (0, 0, 0, len(q) - count))


@dataclass(frozen=True, slots=True)
class _Bucket:
    rows: Tensor  # [n * q]
    slots: Tensor  # [n * k]
    bias: Tensor  # [n, 1, q * group, k]: 0 where a row sees a key, else -inf


@dataclass(frozen=True, slots=True)
class _Plan:
    buckets: list[_Bucket]
    unpad: Tensor | None  # [rows]: each row's place in the buckets; None if the order is unchanged


def _plan(
    rows: Rows,
    visible_until: Tensor,
    window_end: Tensor,
    window: int,
    group: int,
    dtype: torch.dtype,
) -> _Plan:
    first_rows = rows.first_rows
    device = visible_until.device
    first_keys = np.maximum(rows.window_end[first_rows] - window, 0) * (window > 0)
    sizes = _size_class(rows.counts, SMALL_QUERY) * 64
    sizes += _size_class(rows.ends - first_keys, SMALL_CONTEXT)
    buckets = []
    unpad = np.empty(len(rows.positions), np.int64)
    padded_rows = 0
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)[:, None]
        counts, ends = rows.counts[members], rows.ends[members]
        queries = np.arange(counts.max())
        keys = first_keys[members] + np.arange((ends - first_keys[members]).max())
        # Padding repeats the last real row and key: an unwritten slot may hold NaN.
        row = first_rows[members] + np.minimum(queries, counts - 1)
        slots = rows.slots(members, np.minimum(keys, ends - 1))
        own_rows, own_keys = to_device(row, device), to_device(keys, device)[:, None]
        unseen = own_keys >= visible_until[own_rows, None]
        if window:
            unseen |= own_keys < window_end[own_rows, None] - window
        bias = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
        bias = bias.repeat_interleave(group, 1)[:, None]
        buckets.append(_Bucket(own_rows.flatten(), to_device(slots.ravel(), device), bias))
        is_real = queries < counts
        unpad[row[is_real]] = padded_rows + np.flatnonzero(is_real)
        padded_rows += row.size
    is_dense = len(buckets) == 1 and padded_rows == len(unpad)
    return _Plan(buckets, None if is_dense else to_device(unpad, device))


def _attend(q: Tensor, pool: Tensor, bucket: _Bucket, scale: float) -> Tensor:
    """The heads that share a KV head are passed as extra queries. Given grouped heads and a mask,
    SDPA on a GPU would fall back to the kernel that holds every score in memory.
    """
    n, _, lanes, keys = bucket.bias.shape
    rows, _, size = q.shape
    kv_heads = pool.shape[1] // 2
    q = q.reshape(n, rows // n, kv_heads, -1, size).transpose(1, 2).reshape(n, -1, lanes, size)
    k, v = pool.index_select(0, bucket.slots).unflatten(0, (n, keys)).transpose(1, 2).chunk(2, 1)
    with sdpa_kernel(CUDA_BACKENDS) if q.is_cuda else nullcontext():
        out = F.scaled_dot_product_attention(q, k, v, bucket.bias, scale=scale)
    return torch.unflatten(out, 2, (rows // n, -1)).transpose(1, 2).reshape(rows, -1)


def _size_class(sizes: Indices, small: int) -> Indices:
    return np.asarray(np.ceil(np.log2(np.maximum(sizes, small))), np.int64)
