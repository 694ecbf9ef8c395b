"""Ragged attention over the paged KV pool, in plain torch.

Sequences of like size are padded into one bucket, so a layer loops over a few buckets however
many requests there are.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.rowwise import RmsNorm, Rotation
from dllm_backend.kernels.transfer import Indices, to_device

# Below these sizes, padding costs less than another bucket.
SMALL_QUERY, SMALL_CONTEXT = 16, 128


@dataclass(frozen=True, slots=True)
class Rows:
    """A pass's rows, segment after segment. A segment's keys are its positions 0 to `ends`."""

    counts: Indices  # [segments]
    ends: Indices  # [segments]
    first_rows: Indices  # [segments]
    first_pages: Indices  # [segments]: where each one's pages start in `pages`
    pages: Indices
    page_size: int
    segment: Indices  # [rows]
    positions: Indices  # [rows]
    visible_until: Indices  # [rows]
    window_end: Indices  # [rows]: a sliding window counts back from here
    # [3, segments], in a pass with drafts. A draft shares its sequence's pages, so its own
    # positions, from the first figure to the second, lie the third further on in its page list.
    displaced: Indices | None = None

    def slots(self, segment: Indices, positions: Indices) -> Indices:
        """Where in the KV pool these positions are."""
        if self.displaced is not None:
            start, end, distance = self.displaced[:, segment]
            positions = positions + distance * ((start <= positions) & (positions < end))
        page = positions // self.page_size
        return (self.pages[self.first_pages[segment] + page] - page) * self.page_size + positions


class Attention(ABC):
    """A pool is [slots, 2 * kv_heads, d] for each layer, with keys before values."""

    @abstractmethod
    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
        """Stores kv, [rows, 2 * kv_heads, d], then attends: [rows, heads, d] -> [rows, heads*d]."""

    def rotated(
        self, layer: int, qkv: Tensor, heads: int, rotation: Rotation, norm: RmsNorm | None
    ) -> Tensor:
        """The same, after normalizing and turning the queries and keys of [rows, all heads, d]."""
        _, all_heads, size = qkv.shape
        rotation.apply_(qkv[:, : (all_heads + heads) // 2], norm)
        q, kv = qkv.tensor_split([heads], 1)
        return self(layer, rotation.scale_(q), kv, size**-0.5)


class BucketedAttention(Attention):
    """One pass's attention: planned once, then called by each layer."""

    def __init__(self, rows: Rows, pool: list[Tensor], device: torch.device) -> None:
        self._rows, self._pool = rows, pool
        self._write_slots = to_device(rows.slots(rows.segment, rows.positions), device)
        self._plans: dict[int, _Plan] = {}  # by window

    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
        pool = self._pool[layer]
        pool.index_copy_(0, self._write_slots, kv)
        if window not in self._plans:
            self._plans[window] = _plan(self._rows, window, q.device, q.dtype)
        plan = self._plans[window]
        if plan.unpad is None:
            return _attend(q, pool, plan.buckets[0], scale)
        parts = [_attend(q.index_select(0, b.rows), pool, b, scale) for b in plan.buckets]
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).index_select(0, plan.unpad)


@dataclass(frozen=True, slots=True)
class _Bucket:
    rows: Tensor  # [n * q]
    slots: Tensor  # [n * k]
    bias: Tensor  # [n, 1, q, k]: 0 where a row sees a key, else -inf


@dataclass(frozen=True, slots=True)
class _Plan:
    buckets: list[_Bucket]
    unpad: Tensor | None  # [rows]: each row's place in the buckets; None if that is its own


def _plan(rows: Rows, window: int, device: torch.device, dtype: torch.dtype) -> _Plan:
    visible_from = np.maximum(rows.window_end - window, 0) * (window > 0)
    first_rows = rows.first_rows
    first_keys = visible_from[first_rows]
    sizes = _size_class(rows.counts, SMALL_QUERY) * 64
    sizes += _size_class(rows.ends - first_keys, SMALL_CONTEXT)
    buckets, unpad, padded_rows = [], np.empty(len(rows.positions), np.int64), 0
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)[:, None]
        counts, ends = rows.counts[members], rows.ends[members]
        queries = np.arange(counts.max())
        keys = first_keys[members] + np.arange((ends - first_keys[members]).max())
        # Padding repeats the last real row and key: an unwritten slot may hold NaN.
        row = first_rows[members] + np.minimum(queries, counts - 1)
        slots = rows.slots(members, np.minimum(keys, ends - 1))
        unseen = keys[:, None] >= rows.visible_until[row, None]
        if window:
            unseen |= keys[:, None] < visible_from[row, None]
        bias = torch.zeros(unseen.shape, device=device, dtype=dtype)
        bias.masked_fill_(to_device(unseen, device), -torch.inf)
        buckets.append(
            _Bucket(to_device(row.ravel(), device), to_device(slots.ravel(), device), bias[:, None])
        )
        is_real = queries < counts
        unpad[row[is_real]] = padded_rows + np.flatnonzero(is_real)
        padded_rows += row.size
    is_dense = len(buckets) == 1 and padded_rows == len(unpad)
    return _Plan(buckets, None if is_dense else to_device(unpad, device))


def _attend(q: Tensor, pool: Tensor, bucket: _Bucket, scale: float) -> Tensor:
    n, _, queries, keys = bucket.bias.shape
    q = q.unflatten(0, (n, queries)).transpose(1, 2)
    k, v = pool.index_select(0, bucket.slots).unflatten(0, (n, keys)).transpose(1, 2).chunk(2, 1)
    out = F.scaled_dot_product_attention(q, k, v, bucket.bias, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).reshape(n * queries, -1)


def _size_class(sizes: Indices, small: int) -> Indices:
    return np.asarray(np.ceil(np.log2(np.maximum(sizes, small))), np.int64)
