"""The memory that C kernels work in: huge pages for their weights, and scratch."""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.cpu import library

MAPPING_BYTES, MIN_BYTES = 256 << 20, 32 << 10
# All threads fault pages in together, this share of the memory so far ahead of need.
AHEAD_SHARE, MAX_AHEAD_BYTES = 1 / 32, 32 << 20


class _HugePages(threading.local):
    """Weights in these are read faster, and take a few page faults to write in place of millions.

    A matrix may be smaller than one such page, so many share a mapping.
    """

    _at = _end = _faulted = _total = 0

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_BYTES:
            return torch.zeros(shape, dtype=dtype)
        length = size + -size % mmap.PAGESIZE
        if self._at + length > self._end:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            self._mapping = mmap.mmap(-1, max(MAPPING_BYTES, length), flags)
            self._at, self._faulted, self._end = 0, 0, len(self._mapping)
            with contextlib.suppress(OSError):  # Linux may be built without them
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(self._mapping, np.uint8, size, self._at)
        # Its pages go back when it does, though its neighbours keep the mapping.
        free = weakref.finalize(block, self._mapping.madvise, mmap.MADV_DONTNEED, self._at, length)
        free.atexit = False  # another thread may still be in a pass then
        self._at += length
        self._total += length
        if self._at > self._faulted:
            ahead = min(MAX_AHEAD_BYTES, int(self._total * AHEAD_SHARE))
            pages = np.frombuffer(self._mapping, np.uint8)[self._faulted : self._at + ahead]
            library.build().fault_in(pages.ctypes.data, len(pages))
            self._faulted += len(pages)
        return torch.from_numpy(block).view(dtype).view(shape)


class _Scratch(threading.local):
    """Room for a kernel's copy of its inputs. A new tensor would take much of a small call."""

    size = address = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self._memory = torch.empty(size, dtype=torch.uint8)
            self.size, self.address = size, self._memory.data_ptr()
        return self.address

    def release(self) -> None:
        vars(self).clear()


huge_pages, scratch = _HugePages(), _Scratch()
