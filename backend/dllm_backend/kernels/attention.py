"""Ragged attention over the paged KV pool, in plain torch.

Sequences of like size are padded into one bucket, so a layer loops over a few buckets however
many requests there are.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dllm_backend.kernels.transfer import Indices, to_device

# Below these sizes, padding costs less than another bucket.
SMALL_QUERY, SMALL_CONTEXT = 16, 128


@dataclass(frozen=True, slots=True)
class Rows:
    """A pass's rows, segment after segment. A segment's keys are its positions 0 to `ends`."""

    counts: Indices  # [segments]
    ends: Indices  # [segments]
    page_table: Indices  # [segments, most pages]
    page_size: int
    segment: Indices  # [rows]
    positions: Indices  # [rows]
    visible_until: Indices  # [rows]

    def slots(self, segment: Indices, positions: Indices) -> Indices:
        page, within = np.divmod(positions, self.page_size)
        return np.asarray(self.page_table[segment, page] * self.page_size + within)


@dataclass(frozen=True, slots=True)
class _Bucket:
    rows: Tensor  # [n * q]
    slots: Tensor  # [n * k]
    bias: Tensor  # [n, 1, q, k]: 0 where a row sees a key, else -inf


class PagedAttention:
    """One pass's attention: planned once, then called by each layer."""

    def __init__(self, rows: Rows, pool: list[Tensor]) -> None:
        self._pool = pool  # a layer: [slots, 2 * kv_heads, head_dim], keys before values
        device, dtype = pool[0].device, pool[0].dtype
        self._write_slots = to_device(rows.slots(rows.segment, rows.positions), device)
        self._buckets = []
        first_rows = np.cumsum(rows.counts) - rows.counts
        padded_index = np.empty(len(rows.positions), np.int64)
        padded_so_far = 0
        sizes = _size_class(rows.counts, SMALL_QUERY) * 64 + _size_class(rows.ends, SMALL_CONTEXT)
        for size in np.unique(sizes):
            members = np.flatnonzero(sizes == size)[:, None]
            counts, ends = rows.counts[members], rows.ends[members]
            queries, keys = np.arange(counts.max()), np.arange(ends.max())
            # Padding repeats the last real row and key: an unwritten slot may hold NaN.
            row = first_rows[members] + np.minimum(queries, counts - 1)
            slots = rows.slots(members, np.minimum(keys, ends - 1))
            hidden = to_device(keys, device) >= to_device(rows.visible_until[row, None], device)
            bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._buckets.append(
                _Bucket(
                    to_device(row.ravel(), device), to_device(slots.ravel(), device), bias[:, None]
                )
            )
            is_real = queries < counts
            padded_index[row[is_real]] = padded_so_far + np.flatnonzero(is_real)
            padded_so_far += row.size
        self._is_dense = len(self._buckets) == 1 and padded_so_far == len(padded_index)
        self._padded_index = to_device(padded_index, device)

    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        """q: [rows, heads, d]; kv: [rows, 2 * kv_heads, d]; returns [rows, heads * d]."""
        pool = self._pool[layer]
        pool.index_copy_(0, self._write_slots, kv)
        if self._is_dense:
            return _attend(q, pool, self._buckets[0], scale)
        parts = [_attend(q.index_select(0, b.rows), pool, b, scale) for b in self._buckets]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(
            0, self._padded_index
        )


def _attend(q: Tensor, pool: Tensor, bucket: _Bucket, scale: float) -> Tensor:
    n, _, queries, keys = bucket.bias.shape
    q = q.unflatten(0, (n, queries)).transpose(1, 2)
    k, v = pool.index_select(0, bucket.slots).unflatten(0, (n, keys)).transpose(1, 2).chunk(2, 1)
    out = F.scaled_dot_product_attention(q, k, v, bucket.bias, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).reshape(n * queries, -1)


def _size_class(sizes: Indices, small: int) -> NDArray[np.int64]:
    return np.asarray(np.ceil(np.log2(np.maximum(sizes, small))), np.int64)
