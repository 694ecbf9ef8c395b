"""Calls into attention.c."""

import ctypes

import numpy as np
from torch import Tensor

from dllm_backend.kernels.attention.context import Rows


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
        arrays = (
            np.append(rows.first_rows, self._row_count),
            first_slots,
            slots,
            written,
            rows.visible_until,
            rows.window_end,
        )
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
