"""The forward pass at a few fixed sizes, over fixed buffers, so that CUDA can replay it."""

import bisect
import logging

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.kernels.triton.attention import TILE_ROWS, paged_attention
from dllm_backend.models.network import Network, Pass
from dllm_backend.settings import Settings
from dllm_backend.workers.runner import Feed

logger = logging.getLogger(__name__)


def bucket_sizes(most_rows: int) -> list[int]:
    """Past the smallest sizes, padding adds at most a quarter to a pass."""
    sizes = [8]
    while sizes[-1] < most_rows:
        sizes.append(sizes[-1] + max(8, 1 << sizes[-1].bit_length() - 3))
    return [*sizes[:-1], most_rows]


class FixedShapeForward:
    """The result is a view that the next call overwrites."""

    def __init__(
        self,
        network: Network,
        pool: list[Tensor],
        capacity: Capacity,
        vocabulary: Vocabulary,
        settings: Settings,
    ) -> None:
        self._network, self._pool, self._page_size = network, pool, capacity.page_size
        self._most_segments, self._spare_slot = settings.max_running_requests, len(pool[0]) - 1
        self.sizes = bucket_sizes(rows := capacity.max_batch_tokens)

        def buffer(*shape: int) -> Tensor:
            return pool[0].new_zeros(shape, dtype=torch.long)

        self._feed = Feed.around(buffer(rows), vocabulary)
        self._by_row = buffer(4, rows)  # position, slot, visible_until, window_end
        self._by_row[1] = self._spare_slot
        self._tiles = buffer(self._most_tiles(rows), 3)
        self._pages = buffer(self._most_segments * -(-capacity.max_model_len // self._page_size))
        self._hidden = pool[0].new_zeros(rows, vocabulary.hidden_size)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if pool[0].is_cuda and settings.cuda_graphs:
            self._capture()

    def __call__(self, rows: Rows, feed: Feed) -> Tensor:
        count = len(rows.positions)
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        by_row = np.zeros((4, size), np.int64)
        by_row[1] = self._spare_slot
        slots = rows.slots(rows.segment, rows.positions)
        by_row[:, :count] = rows.positions, slots, rows.visible_until, rows.window_end
        tiles, pages = cut_into_tiles(rows, self._most_tiles(size)), rows.page_table.ravel()
        self._by_row[:, :size] = to_device(by_row, self._pages.device)
        self._tiles[: len(tiles)] = to_device(tiles, self._pages.device)
        self._pages[: len(pages)] = to_device(pages, self._pages.device)
        for name in Feed.__slots__:
            if (values := getattr(feed, name)) is not None:
                getattr(self._feed, name)[:count] = values
        if self._graphs:
            self._graphs[size].replay()
        else:
            self.forward(size)
        return self._hidden[:count]

    def forward(self, size: int) -> None:
        """What a graph holds. Its shapes depend on `size` alone, and it reads nothing back."""
        positions, slots, visible_until, window_end = self._by_row[:, :size]
        plan = self._tiles[: self._most_tiles(size)], self._pages, visible_until, window_end

        def attend(layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
            pool, out = self._pool[layer].index_copy_(0, slots, kv), q.new_zeros(q.shape)
            paged_attention(q, pool, *plan, out, scale, window, self._page_size)
            return out.flatten(1)

        feed = self._feed
        extras = (None if x is None else x[:size] for x in (feed.in_canvas, feed.conditioning))
        self._hidden[:size] = self._network(Pass(feed.tokens[:size], positions, attend, *extras))

    def _capture(self) -> None:
        logger.info("capturing %d CUDA graphs", len(self.sizes))
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        for size in reversed(self.sizes):  # the smaller ones reuse the largest's memory
            with torch.cuda.stream(stream):
                self.forward(size)  # kernels compile here, which a capture does not allow
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                self.forward(size)
        torch.cuda.synchronize()

    def _most_tiles(self, rows: int) -> int:
        return min(rows, self._most_segments + rows // TILE_ROWS)


def cut_into_tiles(rows: Rows, most: int) -> Indices:
    within = np.arange(len(rows.segment)) - rows.first_rows[rows.segment]
    first = np.flatnonzero(within % TILE_ROWS == 0)
    segment, tiles = rows.segment[first], np.zeros((most, 3), np.int64)
    counts = np.minimum(TILE_ROWS, rows.counts[segment] - within[first])
    tiles[: len(first)] = np.stack([first, counts, segment * rows.page_table.shape[1]], 1)
    return tiles
