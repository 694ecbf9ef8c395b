"""The host's share of a step: a batch becomes a few arrays, and reports become results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.batch import CanvasOutcome, PassResults, Segment
from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.transfer import Indices, as_indices
from dllm_backend.models.network import ImageRows
from dllm_backend.request import Generation
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.logprobs import read_logprobs
from dllm_backend.workers.records import STEP_FIELDS
from dllm_backend.workers.tables import CanvasTable, CanvasTables


@dataclass(slots=True, eq=False)
class Group:
    table: CanvasTable
    batch: list[Segment]
    indices: Indices  # [n]: into the batch
    table_slots: Indices  # [n]
    reports: Indices  # [n]: 1 for those that want an outcome at every step
    records: Indices  # [n * copies, columns]: each canvas's, followed by those of its copies

    @property
    def algorithm(self) -> Algorithm:
        return cast(Algorithm, cast(Generation, self.batch[self.indices[0]].generation).algorithm)

    @property
    def copies(self) -> int:
        return len(self.records) // len(self.indices)

    @property
    def variant(self) -> tuple[int, ...]:
        """Whatever shapes its step besides its table and its number of records."""
        return ()

    def start(self, records: Tensor) -> Denoising:
        """`records` are its own, on the device, and may be padded."""
        return Denoising(self, records)

    def write_padded(self, records: Indices) -> None:
        """Padding repeats the first canvas, and stores the result in the scratch row."""
        count = len(self.records)
        records[:count] = self.records
        if count < len(records):
            first = self.records[: self.copies]
            records[count:].reshape(-1, *first.shape)[:] = first
            records[count:, self.table.record_at.write] = self.table.scratch_row

    def swap_rows(self) -> None:
        """Makes the next step read what this one writes."""
        own, at = self.records[:: self.copies], self.table.record_at
        self.table.records[self.table_slots, at.read] = own[:, at.write]
        self.table.records[self.table_slots, at.write] = own[:, at.read]

    def read(self, reports: Indices, results: PassResults) -> None:
        """`reports` is flat, and may end in padding."""
        reports = reports.reshape(-1, sum(self.table.report_sizes))[: len(self.indices)]
        self._read_rows(reports, self.indices, self.reports, results)

    def _read_rows(
        self, reports: Indices, indices: Indices, wants_all: Indices, results: PassResults
    ) -> None:
        """Only the canvases that the scheduler must hear of become Python objects."""
        table, at, canvas_at = self.table, self.table.report_at, self.table.canvas_at
        is_finite = reports[:, at.is_finite.start]
        if not is_finite.all():
            results.not_finite += indices[is_finite == 0].tolist()
        # A report starts with its canvas, so that one's columns apply as they are.
        holds_stop = table.is_stop.take(reports[:, canvas_at.tokens], mode="clip").any(1)
        (members,) = (reports[:, canvas_at.final.start] | wants_all | holds_stop).nonzero()
        if not len(members):
            return

        rows = zip(indices[members].tolist(), reports[members, : at.fed.stop].tolist(), strict=True)
        for member, (index, row) in zip(members.tolist(), rows, strict=True):
            tokens, final = row[canvas_at.tokens], row[canvas_at.final.start]
            step, unchanged = row[canvas_at.step.start], _common_length(tokens, row[at.fed], final)
            if index in results.canvases:
                results.earlier.setdefault(index, []).append(results.canvases[index])
            outcome = CanvasOutcome(tokens, row[canvas_at.open], step, final, unchanged)
            results.canvases[index] = outcome
            if table.key.alternatives is not None and (generation := self.batch[index].generation):
                by_slot = reports[member, at.logprobs].reshape(table.key.width, -1)
                outcome.logprobs = read_logprobs(by_slot, step, table.key.alternatives, generation)


def _common_length(first: list[int], second: list[int], limit: int) -> int:
    for index in range(limit):
        if first[index] != second[index]:
            return index
    return limit


@dataclass(slots=True)
class StepPlan:
    rows: Rows
    tokens: Indices  # [rows]. The device writes over those of the canvases.
    groups: list[Group]
    images: ImageRows
    batch: list[Segment]
    segments: list[Segment]  # the batch's, and then any drafts
    adapter_slots: Indices | None = None  # [rows]

    @property
    def has_prompt_rows(self) -> bool:
        """Other than those that a canvas computes again at each pass."""
        return any(
            not s.canvas or s.start < min(s.canvas.first_row, len(s.sample.prompt))
            for s in self.batch
        )


def plan_step(
    batch: list[Segment], tables: CanvasTables, page_size: int, extra: Sequence[Segment] = ()
) -> StepPlan:
    """The `extra` segments get rows after the batch's own, but no records."""
    segments = [*batch, *extra]
    rows = _lay_out(segments, page_size)
    tokens = np.frombuffer(b"".join([segment.tokens for segment in segments]), np.int64)
    groups = _group(batch, tables, rows.first_rows.tolist())
    return StepPlan(rows, tokens, groups, _place_images(segments, rows), batch, segments)


def drop_unused_lookahead(batch: list[Segment], tables: CanvasTables) -> list[Segment]:
    """For a CPU, which pays by the row, and has always finished the step before."""

    def trimmed(segment: Segment) -> Segment:
        assert segment.canvas
        if tables.slots[segment.sequence_id].has_finished():
            return segment
        end = segment.canvas.end_row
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
        counts=counts,
        ends=ends,
        first_rows=first_rows,
        first_pages=first_pages,
        pages=np.frombuffer(b"".join([segment.pages for segment in batch]), np.int64),
        page_size=page_size,
        segment=np.arange(len(batch)).repeat(counts),
        positions=positions,
        visible_until=np.where(positions >= two_way, row_end, np.minimum(block_end, row_end)),
        window_end=np.minimum(positions, two_way) + 1,  # one window for a whole canvas
        window_pages=_window_pages(batch),
    )


def _window_pages(batch: list[Segment]) -> Indices | None:
    if batch[0].window_pages is None:
        return None
    return np.frombuffer(b"".join([segment.window_pages or b"" for segment in batch]), np.int64)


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
                    window_end = span.start + span.window
                    rows.window_end[inside] = rows.window_end[inside].clip(max=window_end)
    return placed


def _group(batch: list[Segment], tables: CanvasTables, first_rows: list[int]) -> list[Group]:
    members: dict[CanvasTable, list[int]] = {}
    for index, (segment, first_row) in enumerate(zip(batch, first_rows, strict=False)):
        if not (canvas := segment.canvas):
            continue
        width = canvas.end - canvas.start
        slot = (
            tables.slot_for(segment) if segment.opens_canvas else tables.slots[segment.sequence_id]
        )
        if segment.opens_canvas:
            opening, opens_at = canvas.opening, 0
        elif segment.next_canvas:
            opening, opens_at = segment.next_canvas.opening, width
        else:
            opening, opens_at = None, width + 1  # never
        if opening and opening is not slot.opening:
            slot.set_opening(opening)
        if segment.num_known != slot.num_known:
            slot.follow(segment)
        figures = members.setdefault(slot.table, [])
        figures += index, slot.number, segment.reports
        figures += opens_at, canvas.start, first_row, first_row - segment.start  # STEP_FIELDS

    groups = []
    for table, figures in members.items():
        columns = as_indices(figures).reshape(-1, 3 + len(STEP_FIELDS))
        indices, table_slots, reports = columns.T[:3]
        records = table.records[table_slots]
        records[:, : len(STEP_FIELDS)] = columns[:, 3:]
        groups.append(Group(table, batch, indices, table_slots, reports, records))
    return groups
