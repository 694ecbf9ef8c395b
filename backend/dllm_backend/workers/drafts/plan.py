"""The host's share of drafting. A draft is a segment and a record like any canvas's."""

from dataclasses import replace

import numpy as np

from dllm_backend.batch import Segment
from dllm_backend.kernels.transfer import Indices, as_indices
from dllm_backend.workers.records import Record
from dllm_backend.workers.tables import CanvasTable


def draft_segments(batch: list[Segment]) -> list[Segment]:
    """They follow the batch's own. Each has its sequence's pages, and then the borrowed ones."""
    drafts: list[Segment] = []
    for segment in [segment for segment in batch if segment.drafts]:
        assert segment.canvas and segment.drafts
        start, end = segment.canvas.repeated_rows
        tokens = segment.tokens[start - segment.start : end - segment.start]
        draft = replace(segment, start=start, end=end, tokens=tokens, next_canvas=None)
        drafts += (replace(draft, pages=segment.pages + own) for own in segment.drafts.pages)
    return drafts


def displacements(batch: list[Segment], page_size: int) -> Indices:
    """`Rows.displaced`: a draft's own keys and values start where its borrowed pages do."""
    figures = [0, 0, 0] * len(batch)
    for segment in batch:
        if segment.canvas and segment.drafts:
            start, end = segment.canvas.repeated_rows
            distance = len(segment.pages) * page_size - start
            figures += [start, end, distance] * len(segment.drafts.pages)
    return as_indices(figures).reshape(-1, 3).T


def with_draft_records(
    records: Indices, members: list[tuple[Segment, list[int]]], table: CanvasTable
) -> Indices:
    """`members` has each record's segment, and the first row of each of its drafts."""
    first_rows = np.array([rows for _, rows in members])  # [n, drafts]
    starts = [segment.canvas.repeated_rows[0] for segment, _ in members if segment.canvas]
    count = first_rows.shape[1]
    expanded = records[:, None].repeat(1 + count, 1)
    column = Record._fields.index  # right for the leading fields, which are one column wide
    drafts = expanded[:, 1:]
    drafts[..., column("opens_at")] = table.key.width + 1  # never
    drafts[..., column("first_row")] = first_rows
    drafts[..., column("row_offset")] = first_rows - np.array(starts)[:, None]
    drafts[..., column("read")] += np.arange(1, 1 + count) * table.draft_stride
    return expanded.reshape(-1, records.shape[1])
