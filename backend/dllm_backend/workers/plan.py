"""The host's share of a step: a batch of segments becomes a few arrays."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.batch import Segment
from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.transfer import Indices, as_indices
from dllm_backend.models.network import ImageRows
from dllm_backend.request import Generation
from dllm_backend.workers.drafts.plan import displacements, draft_segments, with_draft_records
from dllm_backend.workers.records import Record
from dllm_backend.workers.tables import CanvasTable, CanvasTables

READ, WRITE = Record._fields.index("read"), Record._fields.index("write")


@dataclass(slots=True, eq=False)
class Group:
    """The canvases of a step that share a table."""

    table: CanvasTable
    batch: list[Segment]
    indices: Indices  # [n]: into the batch
    seats: Indices  # [n]
    reports: Indices  # [n]: 1 for those that want an outcome at every step
    records: Indices  # [n * (1 + drafts), columns]: each canvas's, followed by its drafts'
    drafts: int = 0  # that each canvas tries in this step
    guesses: int = 0  # that each makes for the next

    @property
    def algorithm(self) -> Algorithm:
        return cast(Algorithm, cast(Generation, self.batch[self.indices[0]].generation).algorithm)

    def write_padded(self, records: Indices) -> None:
        """Padding repeats the first canvas, and stores the result in the scratch row."""
        count, first = len(self.records), self.records[: 1 + self.drafts]
        records[:count] = self.records
        if count < len(records):
            records[count:].reshape(-1, *first.shape)[:] = first
            records[count:, WRITE] = self.table.scratch_row

    def swap_rows(self) -> None:
        """Makes the next step read what this one writes."""
        own = self.records[:: 1 + self.drafts]
        self.table.records[self.seats, READ : WRITE + 1] = own[:, WRITE : READ - 1 : -1]


@dataclass(slots=True)
class StepPlan:
    rows: Rows
    tokens: Indices  # [rows]. The device writes over those of the canvases.
    groups: list[Group]
    images: ImageRows
    batch: list[Segment]

    @property
    def has_prompt_rows(self) -> bool:
        """Other than those that a canvas computes again at each pass."""
        return any(
            not s.canvas or s.start < min(s.canvas.first_row, len(s.sample.prompt))
            for s in self.batch
        )


def plan_step(batch: list[Segment], tables: CanvasTables, page_size: int) -> StepPlan:
    drafts = draft_segments(batch)
    segments = batch + drafts
    rows = _lay_out(segments, page_size)
    if drafts:
        rows = replace(rows, displaced=displacements(batch, page_size))
    tokens = np.frombuffer(b"".join([segment.tokens for segment in segments]), np.int64)
    groups = _group(batch, tables, rows.first_rows.tolist())
    return StepPlan(rows, tokens, groups, _place_images(segments, rows), batch)


def drop_unused_lookahead(batch: list[Segment], tables: CanvasTables) -> list[Segment]:
    """For a CPU, which pays by the row, and has always finished the step before."""

    def trimmed(segment: Segment) -> Segment:
        assert segment.canvas
        seat, end = tables.seats[segment.sequence_id], segment.canvas.end_row
        if seat.table.has_finished(seat.number):
            return segment
        tokens = segment.tokens[: end - segment.start]
        return replace(segment, end=end, tokens=tokens, next_canvas=None)

    return [trimmed(segment) if segment.next_canvas else segment for segment in batch]


def _lay_out(batch: list[Segment], page_size: int) -> Rows:
    """Puts the segments end to end, and says which keys each row sees."""
    figures: list[int] = []
    first_row = first_page = 0
    for segment in batch:
        pattern, start, end = segment.sample.attention, segment.start, segment.end
        two_way_from = keys_end = end
        if canvas := segment.next_canvas or segment.canvas:
            two_way_from = keys_end = canvas.end_row  # past `end`, with an approximate cache
            if pattern.layout.two_way_canvas:
                two_way_from = canvas.start
            elif pattern.layout.speculates and segment.opens_canvas:
                two_way_from = canvas.start - 1
        figures += end - start, first_row, first_page, keys_end, start - first_row
        figures += pattern.block, pattern.offset, two_way_from
        first_row += end - start
        first_page += len(segment.pages)
    by_segment = as_indices(figures).reshape(len(batch), -1).T
    counts, first_rows, first_pages, ends = by_segment[:4]

    row_end, shift, block, offset, two_way = by_segment[3:].repeat(counts, 1)
    positions = np.arange(first_row) + shift
    block_end = positions + block - (positions + offset) % block
    return Rows(
        counts,
        ends,
        first_rows,
        first_pages,
        pages=np.frombuffer(b"".join([segment.pages for segment in batch]), np.int64),
        page_size=page_size,
        segment=np.arange(len(batch)).repeat(counts),
        positions=positions,
        visible_until=np.where(positions >= two_way, row_end, np.minimum(block_end, row_end)),
        window_end=np.minimum(positions, two_way) + 1,  # one window for a whole canvas
    )


def _place_images(batch: list[Segment], rows: Rows) -> ImageRows:
    """Finds the images' rows in the pass. Those that look both ways get to see further."""
    placed = []
    for index in [index for index, segment in enumerate(batch) if segment.sample.images]:
        segment = batch[index]
        for span in segment.sample.images:
            start, end = max(span.start, segment.start), min(span.end, segment.end)
            if start < end:
                row, first = int(rows.first_rows[index]) + start - segment.start, span.first_row
                own = span.image.rows[first + start - span.start : first + end - span.start]
                placed.append((row, own))
                if span.two_way:
                    assert end == span.end
                    inside = slice(row, row + len(own))
                    rows.visible_until[inside] = rows.visible_until[inside].clip(min=end)
                    rows.window_end[inside] = rows.window_end[inside].clip(
                        max=span.start + span.window
                    )
    return placed


def _group(batch: list[Segment], tables: CanvasTables, first_rows: list[int]) -> list[Group]:
    members: dict[tuple[CanvasTable, int, int], list[int]] = {}
    draft_rows: dict[int, list[int]] = {}  # by segment: where each of its drafts starts
    later_rows = iter(first_rows[len(batch) :])
    for index, (segment, first_row) in enumerate(zip(batch, first_rows, strict=False)):
        if not (canvas := segment.canvas):
            continue
        width = canvas.end - canvas.start
        if segment.opens_canvas:
            seat, opening, opens_at = tables.seat(segment), canvas.opening, 0
        elif following := segment.next_canvas:
            seat, opening, opens_at = tables.seats[segment.sequence_id], following.opening, width
        else:
            seat, opening, opens_at = tables.seats[segment.sequence_id], None, width + 1
        if opening and opening is not seat.opening:
            seat.opening = opening
            seat.table.set_opening(seat.number, opening)
        if segment.history is not seat.history:
            assert segment.history and segment.generation
            fields = seat.table.columns.history[seat.number]
            seat.table.histories.write(seat.number, fields, segment.generation, segment.history)
            seat.history = segment.history
        key = seat.table, 0, 0
        if drafts := segment.drafts:
            key = seat.table, len(drafts.pages), drafts.count
            draft_rows[index] = [next(later_rows) for _ in drafts.pages]
        figures = members.setdefault(key, [])
        figures += index, seat.number, segment.reports
        figures += opens_at, canvas.start, first_row, first_row - segment.start  # a Record's first

    groups = []
    for (table, tried, guesses), figures in members.items():
        columns = as_indices(figures).reshape(-1, 3 + READ)
        indices, seats, reports = columns.T[:3]
        records = table.records[seats]
        records[:, :READ] = columns[:, 3:]
        if tried:
            own = [(batch[index], draft_rows[index]) for index in indices]
            records = with_draft_records(records, own, table)
        groups.append(Group(table, batch, indices, seats, reports, records, tried, guesses))
    return groups
