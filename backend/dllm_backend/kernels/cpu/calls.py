"""Calls into the C kernels. Those see only addresses, so each tensor's layout is checked here."""

import ctypes
from collections.abc import Sequence
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.cpu.library import PackedMatrix, constant
from dllm_backend.kernels.cpu.memory import huge_pages, scratch


def rms_norm(c: CDLL, weight: Tensor, eps: float, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    assert x.is_contiguous()
    c.rms_norm(x.data_ptr(), out.data_ptr(), _gains(weight, x), *x.shape, x.itemsize, eps)
    return out


def rotate_(
    c: CDLL, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float
) -> None:
    shape = x.shape
    stride, *within = x.stride()
    angles, pairs = cos.shape
    assert within == [shape[2], 1] and angles == shape[0] and 2 * pairs <= shape[2]
    tables = cos.data_ptr(), sin.data_ptr(), None if weight is None else _gains(weight, x)
    c.rotate(x.data_ptr(), stride, *tables, *shape, pairs, x.itemsize, eps)


def gated(c: CDLL, activation: str, gate_and_up: Tensor) -> Tensor:
    x = gate_and_up.contiguous()
    rows, both = x.shape
    out = x.new_empty(rows, both // 2)
    c.gated(x.data_ptr(), out.data_ptr(), rows, both // 2, x.itemsize, activation == "gelu")
    return out


def _gains(weight: Tensor, x: Tensor) -> int:
    assert weight.shape == x.shape[1:] and weight.is_contiguous() and weight.dtype is x.dtype
    return weight.data_ptr()


def sample(
    c: CDLL, logits: Tensor, mask_logit: Tensor, sampling: Tensor, keys: Tensor
) -> tuple[Tensor, ...]:
    rows, size = logits.shape
    threads = torch.get_num_threads()
    assert mask_logit.shape == keys.shape == (rows,) and sampling.shape == (rows, 5)
    assert logits.dtype is mask_logit.dtype is sampling.dtype is torch.float32
    assert keys.dtype is torch.int32
    scratch = logits.new_empty(threads, size + constant(c, "lanes"))
    inputs = logits, mask_logit, sampling, keys, scratch
    draw = logits.new_empty(rows, dtype=torch.long), *(logits.new_empty(rows) for _ in range(3))
    c.sample(*(tensor.data_ptr() for tensor in (*inputs, *draw)), rows, size, threads)
    return draw


def softcap_(c: CDLL, cap: float, logits: Tensor) -> None:
    assert logits.dtype is torch.float32 and logits.is_contiguous()
    c.softcap(logits.data_ptr(), logits.numel(), cap)


def temper(
    c: CDLL, logits: Tensor, best: Tensor, temperatures: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, size = logits.shape
    assert best.shape == keys.shape == (rows,) and temperatures.shape == (rows, 2)
    assert logits.dtype is best.dtype is temperatures.dtype is torch.float32
    assert keys.dtype is torch.int32
    probabilities = huge_pages.zeros(logits.shape, logits.dtype)
    results = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows), probabilities
    tensors = logits, best, temperatures, keys, *results
    c.temper(*(tensor.data_ptr() for tensor in tensors), rows, size)
    return results


class _Layer(ctypes.Structure):
    _fields_ = [("matrices", ctypes.POINTER(PackedMatrix) * 2), ("figures", ctypes.c_int64 * 4)]


class PackedExperts:
    """A layer's experts in one call. Whoever packed the matrices must keep them."""

    def __init__(
        self,
        c: CDLL,
        gate_up: Sequence[PackedMatrix],
        down: Sequence[PackedMatrix],
        top_k: int,
        activation: str,
        matmul_scratch_bytes: int,
    ) -> None:
        self._c, self._top_k, self._hidden = c, top_k, down[0].outputs
        self._arrays = tuple((PackedMatrix * len(own))(*own) for own in (gate_up, down))
        figures = len(down), top_k, activation == "gelu", matmul_scratch_bytes
        self._layer = ctypes.byref(_Layer(self._arrays, figures))

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """float32 [rows, hidden]. A row's chosen experts must all differ."""
        rows = len(x)
        inputs = x.float().contiguous(), chosen.contiguous(), shares.contiguous()
        assert x.shape[1] == self._hidden and chosen.shape == shares.shape == (rows, self._top_k)
        assert chosen.dtype is torch.long and shares.dtype is torch.float32
        out = torch.empty_like(inputs[0])
        room = scratch.reserve(self._c.experts_scratch_bytes(self._layer, rows))
        self._c.experts(self._layer, *map(Tensor.data_ptr, inputs), room, out.data_ptr(), rows)
        return out


class _Plan(ctypes.Structure):
    _fields_ = [("arrays", ctypes.c_void_p * 6), ("segments", ctypes.c_int64)]


class PagedAttention:
    """One pass's attention: planned once, then called by each layer."""

    def __init__(self, c: ctypes.CDLL, rows: Rows, pool: list[Tensor]) -> None:
        self._c, self._pool = c, pool
        self._row_count = len(rows.positions)
        first_slots = rows.first_pages * rows.page_size
        written = rows.slots(rows.segment, rows.positions)
        slots = (rows.pages[:, None] * rows.page_size + np.arange(rows.page_size)).ravel()
        if rows.displaced is not None:
            slots[first_slots[rows.segment] + rows.positions] = written
        bounds = np.append(rows.first_rows, self._row_count)
        arrays = bounds, first_slots, slots, written, rows.visible_until, rows.window_end
        # Held here, because the plan has only their addresses.
        self._arrays = [np.ascontiguousarray(array, np.int64) for array in arrays]
        self._plan = _Plan(tuple(array.ctypes.data for array in self._arrays), len(rows.counts))

    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
        pool = self._pool[layer]
        rows, heads, size = q.shape
        if q.stride()[1:] != (size, 1) or kv.stride()[1:] != (size, 1):
            q, kv = q.contiguous(), kv.contiguous()
        width = pool.shape[1]
        assert kv.shape == (self._row_count, width, pool.shape[2]) == (rows, width, size)
        assert q.dtype == kv.dtype == pool.dtype and heads % (width // 2) == 0
        out = q.new_empty(rows, heads * size)
        inputs = q.data_ptr(), q.stride(0), kv.data_ptr(), kv.stride(0), pool.data_ptr()
        sizes = heads, width // 2, size, window, q.itemsize
        self._c.attend(ctypes.byref(self._plan), *inputs, out.data_ptr(), *sizes, scale)
        return out
