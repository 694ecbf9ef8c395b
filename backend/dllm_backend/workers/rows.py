"""Lays a batch's segments end to end as the rows of one pass."""

from itertools import chain

import numpy as np

from dllm_backend.batch import Segment
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.transfer import Indices


def lay_out(batch: list[Segment], page_size: int) -> Rows:
    table = np.array(
        [
            (s.start, s.end, len(s.pages), s.frame.block, s.frame.offset, _two_way_from(s))
            for s in batch
        ]
    )
    starts, ends, page_counts = table.T[:3]
    counts = ends - starts
    segment = np.repeat(np.arange(len(batch)), counts)
    positions = np.arange(len(segment)) + (ends - np.cumsum(counts))[segment]

    _, end, _, block, offset, two_way_from = table[segment].T
    block_end = positions + block - (positions + offset) % block
    visible_until = np.where(positions >= two_way_from, end, np.minimum(block_end, end))

    page_table = np.zeros((len(batch), page_counts.max()), np.int64)
    page_table[np.arange(page_table.shape[1]) < page_counts[:, None]] = np.fromiter(
        chain.from_iterable(s.pages for s in batch), np.int64
    )
    return Rows(counts, ends, page_table, page_size, segment, positions, visible_until)


def context_tokens(batch: list[Segment], rows: Rows) -> Indices:
    """[rows], with 0 in the canvases' rows: the device fills those."""
    tokens = np.zeros(len(rows.positions), np.int64)
    context_ends = np.array([s.start + len(s.tokens) for s in batch])
    tokens[rows.positions < context_ends[rows.segment]] = np.fromiter(
        chain.from_iterable(s.tokens for s in batch), np.int64
    )
    return tokens


def _two_way_from(segment: Segment) -> int:
    return segment.canvas.start if segment.canvas and segment.frame.two_way_canvas else segment.end
