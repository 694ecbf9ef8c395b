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
    window_end = np.minimum(positions, two_way_from) + 1  # one window for a whole canvas

    page_table = np.zeros((len(batch), page_counts.max()), np.int64)
    page_table[np.arange(page_table.shape[1]) < page_counts[:, None]] = np.fromiter(
        chain.from_iterable(s.pages for s in batch), np.int64
    )
    return Rows(counts, ends, page_table, page_size, segment, positions, visible_until, window_end)


def known_tokens(batch: list[Segment], rows: Rows) -> Indices:
    """[rows], with 0 in the canvases' rows: the device fills those."""
    tokens = np.zeros(len(rows.positions), np.int64)
    suffixes = [s.spec.suffix if s.spec else [] for s in batch]
    gaps = [(s.start + len(s.tokens), s.end - len(x)) for s, x in zip(batch, suffixes, strict=True)]
    gap_start, gap_end = np.array(gaps)[rows.segment].T
    pieces = chain.from_iterable(zip((s.tokens for s in batch), suffixes, strict=True))
    is_known = (rows.positions < gap_start) | (rows.positions >= gap_end)
    tokens[is_known] = np.fromiter(chain.from_iterable(pieces), np.int64)
    return tokens


def _two_way_from(segment: Segment) -> int:
    if segment.canvas and segment.frame.layout.two_way_canvas:
        return segment.canvas.start
    if segment.canvas and segment.is_draft:
        return segment.canvas.start - 1
    return segment.end
