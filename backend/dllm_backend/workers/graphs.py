"""The forward pass at a few fixed sizes, over fixed buffers, so that CUDA can replay it."""

import bisect
import logging

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.transfer import Indices, staged
from dllm_backend.kernels.triton.attention import TILE_ROWS, paged_attention
from dllm_backend.models.network import Network, Pass
from dllm_backend.settings import Settings
from dllm_backend.workers.runner import Feed

logger = logging.getLogger(__name__)


def bucket_sizes(most_rows: int) -> list[int]:
    """Past the smallest sizes, padding adds at most a quarter to a pass."""
    sizes = [4]
    while sizes[-1] < most_rows:
        sizes.append(sizes[-1] + max(min(8, sizes[-1]), 1 << sizes[-1].bit_length() - 3))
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
        most_pages = self._most_segments * -(-capacity.max_model_len // self._page_size)
        self._plan = pool[0].new_zeros(self._sections(rows)[-1] + most_pages, dtype=torch.long)
        self._feed = Feed.around(self._plan.new_zeros(rows), vocabulary)
        self._hidden = pool[0].new_zeros(rows, vocabulary.hidden_size)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if pool[0].is_cuda and settings.cuda_graphs:
            self._capture()

    def __call__(self, rows: Rows, feed: Feed) -> Tensor:
        count = len(rows.positions)
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        row_end, tiles_end = self._sections(size)
        plan = np.zeros(tiles_end + rows.page_table.size, np.int64)
        by_row, tiles = plan[:row_end].reshape(4, size), cut_into_tiles(rows)
        by_row[1] = self._spare_slot
        slots = rows.slots(rows.segment, rows.positions)
        by_row[:, :count] = rows.positions, slots, rows.visible_until, rows.window_end
        plan[row_end : row_end + len(tiles)], plan[tiles_end:] = tiles, rows.page_table.ravel()
        self._plan[: len(plan)].copy_(staged(plan, self._plan.device), non_blocking=True)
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
        by_row, tiles, pages = self._plan.tensor_split(self._sections(size))
        positions, slots, visible_until, window_end = by_row.view(4, size)
        plan = tiles, pages, visible_until, window_end

        def attend(layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
            pool, out = self._pool[layer].index_copy_(0, slots, kv), q.new_empty(q.shape)
            paged_attention(q, pool, *plan, out, scale, window, self._page_size)
            return out.flatten(1)

        feed = self._feed
        extras = (None if x is None else x[:size] for x in (feed.in_canvas, feed.conditioning))
        tokens = feed.tokens[:size] * (visible_until > 0)  # stale padding would wake more experts
        self._hidden[:size] = self._network(Pass(tokens, positions, attend, *extras))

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

    def _sections(self, size: int) -> tuple[int, int]:
        """One upload holds four figures a row, then the tiles, then the pages. Where two end."""
        most_tiles = min(size, self._most_segments + size // TILE_ROWS)
        # Triton compiles a kernel again for an address that is no multiple of 16 bytes.
        return 4 * size, 4 * size + (3 * most_tiles + 2) // 2 * 2


def cut_into_tiles(rows: Rows) -> Indices:
    """The `tiles` that the attention kernel takes."""
    within = np.arange(len(rows.segment)) - rows.first_rows[rows.segment]
    first = np.flatnonzero(within % TILE_ROWS == 0)
    segment = rows.segment[first]
    counts = np.minimum(TILE_ROWS, rows.counts[segment] - within[first])
    return np.append(len(first), np.stack([first, counts, segment * rows.page_table.shape[1]], 1))
