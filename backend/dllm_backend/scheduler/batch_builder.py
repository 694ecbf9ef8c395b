"""Chooses the rows of the next pass."""

import itertools
from array import array
from dataclasses import dataclass, field

from dllm_backend.batch import CanvasSpan, Capacity, Ints, Segment
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.overlap import Way
from dllm_backend.scheduler.sequence import RequestState, Run, Sequence

ZERO = array("q", [0])


@dataclass(slots=True)
class Step:
    """The first three have one item per segment."""

    sequences: list[Sequence] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    batch: list[Segment] = field(default_factory=list)
    extra_rows: int = 0  # added after it was built
    prompt_rows: int = 0
    wide: set[RequestState] = field(default_factory=set)  # held to a share, beside others
    way: Way | None = None  # if its time says whether overlap pays

    @property
    def rows(self) -> int:
        return self.extra_rows + sum([segment.end - segment.start for segment in self.batch])


class BatchBuilder:
    """Each sequence in a pass is guaranteed its reserved rows. Prefill chunks, commits and
    lookahead share the rest of the token budget, by urgency and then in the order of admission.
    """

    def __init__(self, admission: Admission, capacity: Capacity, *, lockstep: bool) -> None:
        self._admission, self._capacity, self._lockstep = admission, capacity, lockstep
        self._batch_numbers = itertools.count(1)

    def holds_finished_blocks(self) -> bool:
        """In lockstep, nothing leaves or starts until every canvas of the round has finished."""
        running = self._admission.running.items()
        return self._lockstep and any(r.steps_launched and not s.finished for s, r in running)

    def build(self, max_rows: int, only: list[Sequence] | None = None) -> Step:
        fairness = self._admission.fairness
        ready = self._ready(only)
        step = Step()
        if only is None:
            ready, step.wide = fairness.within_shares(ready)
        ready.sort(key=lambda pair: pair[0].urgency)
        spare_rows = max_rows - sum([sequence.reserved_rows for sequence, _ in ready])
        if spare_rows < 0:
            ready, spare_rows = _take_turns(ready, max_rows)
        may_open = only is not None or not self.holds_finished_blocks()
        prompt_rows = fairness.prompt_budget(ready)
        number = next(self._batch_numbers)

        for sequence, run in ready:
            run.last_batch = number
            rows = sequence.reserved_rows + spare_rows
            start = run.computed if run.computed < sequence.first_row else sequence.first_row
            prompt_left = run.prefill_end - start if start < run.prefill_end else 0
            segment = None
            if run.steps_launched > run.steps_read:
                segment = self._look_ahead(sequence, run, rows)
            elif sequence.end_row - start > rows or prompt_left > prompt_rows:
                limit = min(rows, prompt_rows) if prompt_left else rows
                segment = _chunk(sequence, run, start, limit)
            elif sequence.canvas is None:
                segment = _context(sequence, run, start, sequence.end_row)
            elif may_open or run.steps_launched:
                segment = _denoising(sequence, run, start, None)
            elif prompt_left:
                segment = _chunk(sequence, run, start, prompt_left + sequence.reserved_rows)
            if segment is None:
                continue
            if (taken := segment.end - start) > sequence.reserved_rows:
                spare_rows -= taken - sequence.reserved_rows
            if prompt_left:
                prompt_rows -= min(prompt_left, taken, prompt_rows)
                step.prompt_rows += min(prompt_left, taken)
            run.in_flight.append(segment)
            step.sequences.append(sequence)
            step.runs.append(run)
            step.batch.append(segment)
        return step

    def _ready(self, only: list[Sequence] | None) -> list[tuple[Sequence, Run]]:
        """Those that have work left, and the pages for it."""
        running, size = self._admission.running, self._capacity.page_size
        pairs = running.items() if only is None else [(s, s.run) for s in only if s.run]
        return [
            (sequence, run)
            for sequence, run in pairs
            if len(run.block_table.pages) * size >= sequence.end_row
            and (not sequence.finished if sequence.canvas else run.computed < sequence.end_row)
        ]

    def _look_ahead(self, sequence: Sequence, run: Run, rows: int) -> Segment | None:
        """For a canvas that the pass in flight may finish. If that could leave this pass with
        nothing to do, and the answer with more to come, the sequence sits this one out.
        """
        canvas, following = sequence.canvas, sequence.next_canvas
        assert canvas
        if sequence.needs_host:
            return None
        if canvas.is_last:
            may_go_on = run.steps_launched < canvas.opening.max_steps
            return _denoising(sequence, run, canvas.first_row, None) if may_go_on else None
        if following is None or self._lockstep or following.end_row - canvas.first_row > rows:
            return None
        table = run.block_table
        has_pages = len(table.pages) * self._capacity.page_size >= following.end_row
        if has_pages or self._admission.kv_cache.grow(table, following.end_row):
            return _denoising(sequence, run, canvas.first_row, following)
        return None


def _take_turns(
    ready: list[tuple[Sequence, Run]], max_rows: int
) -> tuple[list[tuple[Sequence, Run]], int]:
    """When memory is short: those that fit, longest waiting first, and the rows to spare."""
    chosen: list[tuple[Sequence, Run]] = []
    for sequence, run in sorted(ready, key=lambda pair: pair[1].last_batch):
        if chosen and sequence.reserved_rows > max_rows:
            break
        chosen.append((sequence, run))
        max_rows -= sequence.reserved_rows
    return chosen, max(0, max_rows)


def _denoising(sequence: Sequence, run: Run, start: int, following: CanvasSpan | None) -> Segment:
    """The canvas, after whatever is left of the prompt or of the commit before it."""
    canvas = sequence.canvas
    assert canvas
    last = following or canvas
    end = last.end_row
    if canvas.later_rows and run.steps_launched:
        start, end = canvas.later_rows
    tokens = ZERO * (end - start)
    if start < canvas.start:
        tokens[: canvas.start - start] = array("q", sequence.tokens[start : canvas.start])
    if canvas.suffix and end > canvas.end:
        tokens[-len(canvas.suffix) :] = array("q", canvas.suffix)
    if run.computed < canvas.context_end:
        run.computed = canvas.context_end
    run.steps_launched += 1
    # Set one by one, since keywords would double the cost of this hot spot.
    segment = _segment(sequence, run, start, end, tokens)
    segment.canvas = canvas
    segment.opens_canvas = run.steps_launched == 1
    segment.next_canvas = following
    segment.reports = sequence.reports or last.is_last
    if sequence.has_processors:
        segment.known, segment.num_known = sequence.tokens, len(sequence.tokens)
    return segment


def _chunk(sequence: Sequence, run: Run, start: int, rows: int) -> Segment | None:
    """As many whole blocks of context as fit."""
    end = min(sequence.sample.attention.chunk_end(start, rows), sequence.context_end)
    for span in sequence.sample.images:
        if span.two_way and max(start, span.start) < end < span.end:
            # It waits for the next chunk, or if it comes first, uses the rows reserved for it.
            pattern = sequence.sample.attention
            before = pattern.floor(span.start)
            end = before if before > start else pattern.ceil(span.end)
    return _context(sequence, run, start, end) if end > start else None


def _context(sequence: Sequence, run: Run, start: int, end: int) -> Segment:
    run.computed = end
    return _segment(sequence, run, start, end, array("q", sequence.tokens[start:end]))


def _segment(sequence: Sequence, run: Run, start: int, end: int, tokens: Ints) -> Segment:
    pages = run.block_table.pages
    return Segment(sequence.id, sequence.sample, sequence.generation, start, end, tokens, pages)
