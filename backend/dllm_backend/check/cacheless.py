"""A runner whose pool holds only tokens, so that every pass computes each sequence whole."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.transfer import Indices
from dllm_backend.workers.runner import Feed

WholeSequence = Callable[[Rows, Feed, Indices], tuple[Tensor, Tensor | None]]


class CachelessRunner:
    def __init__(
        self, run: WholeSequence, capacity: Capacity, vocabulary: Vocabulary, device: torch.device
    ) -> None:
        self._run = run
        self.capacity, self.vocabulary, self.device = capacity, vocabulary, device
        self._slots: dict[int, tuple[int, int, int]] = {}  # token, visible_until, window_end

    def run(self, rows: Rows, feed: Feed, scored: Indices) -> tuple[Tensor, None]:
        written = zip(feed.tokens.tolist(), rows.visible_until, rows.window_end, strict=True)
        self._slots.update(zip(rows.slots(rows.segment, rows.positions), written, strict=True))
        logits = torch.empty(len(scored), self.vocabulary.size, device=self.device)
        for segment in np.unique(rows.segment[scored]):
            (own,) = np.nonzero(rows.segment[scored] == segment)
            wanted = rows.positions[scored[own]]
            logits[own] = self._run(*self._whole(rows, feed, segment), wanted)[0]
        return logits, None

    def _whole(self, rows: Rows, feed: Feed, segment: int) -> tuple[Rows, Feed]:
        ends, size = rows.ends[[segment]], rows.page_size
        positions = np.arange(ends[0])
        slots = rows.slots(np.full_like(positions, segment), positions)
        tokens, visible_until, window_end = np.array([self._slots[slot] for slot in slots]).T
        pages, zeros = positions[None, ::size] // size, np.zeros_like(positions)
        own, earlier = rows.segment == segment, int(ends[0] - rows.counts[segment])
        extras = (
            x if x is None else F.pad(x[own], [0, 0, earlier, 0])
            for x in (feed.in_canvas, feed.conditioning)
        )
        return (
            Rows(ends, ends, pages, size, zeros, positions, visible_until, window_end),
            Feed(torch.tensor(tokens, device=self.device), *extras),
        )
