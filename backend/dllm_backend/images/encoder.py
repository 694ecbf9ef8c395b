"""Turns a request's images into rows, and keeps the latest results."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

import numpy as np
import torch
from torch import Tensor

from dllm_backend.images import files
from dllm_backend.models.family import ImageProcessor, Piece
from dllm_backend.request import Image
from dllm_backend.thread_pool import low_priority_threads

CACHE_BYTES = 256 << 20
# Takes a piece, and a call that says whether to give up.
RunTower = Callable[[Piece, Callable[[], bool]], Tensor]


class RowCache:
    """By content key. Requests hold their own rows, so any entry can go."""

    def __init__(self) -> None:
        self._rows: OrderedDict[bytes, Tensor] = OrderedDict()  # the least recently used first
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: bytes) -> Tensor | None:
        with self._lock:
            if key in self._rows:
                self._rows.move_to_end(key)
            return self._rows.get(key)

    def add(self, key: bytes, rows: Tensor) -> None:
        with self._lock:
            self._rows[key] = rows
            self._bytes += rows.nbytes
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._rows.popitem(last=False)[1].nbytes


class ImageEncoder:
    """One image at a time, on a thread that only resizes: the tower runs on the worker's."""

    def __init__(self, processor: ImageProcessor, run_tower: RunTower) -> None:
        self.processor = processor
        self._run_tower, self._cache = run_tower, RowCache()
        self._thread = low_priority_threads(1, "dllm-images")

    def start(self, images: list[Image]) -> Future[None]:
        """Ends once each has its `rows`. Cancelling it stops the work."""
        done: Future[None] = Future()
        for image in images:
            image.rows = self._cache.get(image.key)
        self._go_on([image for image in images if image.rows is None], done)
        return done

    def clear_cache(self) -> None:
        """An image that is being encoded goes into the old one."""
        self._cache = RowCache()

    def _go_on(self, left: list[Image], done: Future[None]) -> None:
        """A request's next image joins the end of the line, so that it shuts no other out."""
        if left:
            self._thread.submit(self._encode_first, left, done)
        else:
            done.set_result(None)

    def _encode_first(self, left: list[Image], done: Future[None]) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                if not done.cancelled():
                    left[0].rows = self._rows_of(left[0], done)
                    self._go_on(left[1:], done)
            except Exception as error:
                done.set_exception(error)

    def _rows_of(self, image: Image, done: Future[None]) -> Tensor:
        cache = self._cache
        if (rows := cache.get(image.key)) is None:
            # Decoded a second time, since a waiting request would hold far more as pixels.
            pieces = self.processor.preprocess(files.decode(image.file, "an image"))
            encoded = [self._run_tower(piece, done.cancelled).numpy() for piece in pieces]
            # Joined by numpy: torch on this thread could start a second OpenMP team.
            rows = torch.from_numpy(np.concatenate(encoded))
            if len(rows) != image.row_count:
                raise RuntimeError(f"the tower gave {len(rows)} rows, not {image.row_count}")
            cache.add(image.key, rows)
        return rows
