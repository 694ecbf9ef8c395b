"""The passes in flight: launches them, applies their results, and recovers from failures."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field

from dllm_backend.batch import CanvasOutcome, PassResults, Segment, Worker
from dllm_backend.errors import EngineDown, OutOfMemory, RequestError, internal_error, report_death
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.batch_builder import BatchBuilder, Step
from dllm_backend.scheduler.drafts import Drafter
from dllm_backend.scheduler.outputs import OutputProcessor
from dllm_backend.scheduler.overlap import OverlapTuner
from dllm_backend.scheduler.requests import OpenRequests
from dllm_backend.scheduler.sequence import Run, Sequence

logger = logging.getLogger(__name__)


class RowLimit:
    """The token budget of a pass. It halves when memory runs out, and slowly grows back."""

    PASSES_BEFORE_GROWING = 256

    def __init__(self, limit: int) -> None:
        self.rows = self._limit = limit
        self._good_passes = 0

    def shrink(self, failed_rows: int) -> None:
        self.rows, self._good_passes = max(1, failed_rows // 2), 0

    def note_success(self) -> None:
        self._good_passes += 1
        if self._good_passes % self.PASSES_BEFORE_GROWING == 0:
            self.rows = min(self._limit, 2 * self.rows)

    def reset(self) -> None:
        self.rows = self._limit


class Pipeline:
    def __init__(
        self,
        worker: Worker,
        requests: OpenRequests,
        on_done: Callable[[object], None],
        clock: Callable[[], float],
    ) -> None:
        admission = requests.admission
        self.in_flight: deque[tuple[Step, Future[PassResults]]] = deque()
        self._worker, self._admission = worker, admission
        self._requests, self._outputs = requests, OutputProcessor(requests)
        self._settings, self._stats = admission.settings, admission.stats
        self._on_done, self._clock = on_done, clock
        lockstep = self._settings.batching == "sync"
        self._builder = BatchBuilder(admission, worker.capacity, lockstep=lockstep)
        self._drafter = Drafter(admission.kv_cache, self._stats)
        self._overlap = OverlapTuner() if worker.capacity.overlap else None
        self._row_limit = RowLimit(worker.capacity.max_batch_tokens)
        self._suspects: list[list[Sequence]] = []  # parts of a failed batch, to run one by one
        self._finished: list[Sequence] = []  # whose blocks have not been sent
        self._last_progress = 0.0

    def launch(self, now: float) -> bool:
        """Starts a pass, if there is room for one and work to do."""
        follows = bool(self.in_flight)
        if follows and not self._may_follow():
            return False
        started_at = self._clock()
        step = Step()
        while self._suspects and not step.batch:
            step = self._builder.build(self._row_limit.rows, only=self._suspects.pop())
        if not step.batch:
            self._admission.update(now)
            step = self._builder.build(self._row_limit.rows)
        if not step.batch:
            if self._overlap and not follows:
                self._overlap.note_idle()
            return False
        if self._overlap and not step.prompt_rows:
            step.way = self._overlap.choose(self._admission.block_rows)
        if windows := self._admission.windows:
            windows.add_pages(step.runs, step.batch)
        self._drafter.add_drafts(step, self._row_limit.rows)
        future = self._worker.submit(step.batch, follows=follows)
        future.add_done_callback(self._on_done)
        if not follows:
            self._last_progress = started_at
        self.in_flight.append((step, future))
        self._stats.forward_passes_total += 1
        for owner in {sequence.owner for sequence in step.sequences}:
            owner.passes += 1
        return True

    def read(self) -> bool:
        """Applies the oldest pass, if it has ended."""
        if not self.in_flight or not self.in_flight[0][1].done():
            return False
        step, future = self.in_flight[0]
        is_timed = False
        if error := future.exception():
            if not self.in_flight[-1][1].done():
                return False  # the later pass rests on this one, so both are dropped together
            self._recover(step, error)
        else:
            self.in_flight.popleft()
            self._apply(step, future.result())
            is_timed = future.result().is_timed
        self._last_progress = self._clock()
        if self._overlap:
            way = step.way if is_timed else None
            self._overlap.note(way, len(step.batch), self._last_progress)
        return True

    def send_finished(self) -> bool:
        if not self._finished:
            return False
        held: list[Sequence] = []
        if self._builder.holds_finished_blocks():
            held = [sequence for sequence in self._finished if sequence.canvas]
            self._finished = [sequence for sequence in self._finished if not sequence.canvas]
        due, self._finished = sorted(self._finished, key=lambda sequence: sequence.id), held
        self._outputs.send_blocks(due)
        return bool(due)

    def check_worker(self) -> None:
        if self._worker.death.done():
            raise EngineDown(self._worker.death.result())
        allowed = self._settings.stall_timeout
        is_late = self._clock() - self._last_progress > allowed
        if is_late and self.in_flight and not self.in_flight[-1][1].done():
            cause = f"a pass has not ended within stall_timeout, {allowed:g} s"
            report_death(self._worker.death, cause)  # which ends any rank that hangs
            raise EngineDown(cause)

    def wait_until_idle(self) -> None:
        futures.wait([future for _, future in self.in_flight], self._settings.shutdown_grace)

    def _may_follow(self) -> bool:
        if not self._overlap or len(self.in_flight) > 1 or self._suspects:
            return False
        if self._admission.windows and self.in_flight[0][0].prompt_rows:
            return False  # their pool has room for one chunk at a time
        return self._overlap.choose(self._admission.block_rows).overlaps

    def _apply(self, step: Step, results: PassResults) -> None:
        seconds = self._clock() - self._last_progress
        self._row_limit.note_success()
        self._drafter.note(step, results, seconds)
        if results.is_timed:
            fairness = self._admission.fairness
            fairness.adapt_shares(step.wide, zip(step.sequences, step.batch, strict=True), seconds)
            fairness.adapt_prompt_budget(step.prompt_rows, seconds)
        progress = apply_results(step, results, self._admission, self._settings.pooling)
        for sequence in progress.not_finite:
            self._requests.fail(sequence.owner, RequestError("internal error: the model gave NaN"))
        self._outputs.send_snapshots(progress.watched)
        self._finished += progress.finished

    def _recover(self, failed: Step, error: BaseException) -> None:
        while self.in_flight:
            undo(self.in_flight.popleft()[0], self._admission)
        if isinstance(error, OutOfMemory):
            self._retry_smaller(failed)
        else:
            logger.error("a pass over %d sequences failed", len(failed.batch), exc_info=error)
            self._retry_in_halves(failed.sequences, error)

    def _retry_smaller(self, failed: Step) -> None:
        first, rows = failed.sequences[0], failed.rows
        if len(failed.batch) > 1 or rows > first.reserved_rows:
            self._row_limit.shrink(rows)
            logger.warning(
                "out of memory at %d rows; passes now have %d", rows, self._row_limit.rows
            )
        else:
            logger.error("out of memory at %d rows, the fewest that one request can have", rows)
            message = "internal error: even alone, the request does not fit the device's memory"
            self._requests.fail(first.owner, RequestError(message))
            self._row_limit.reset()  # it may have been the only cause

    def _retry_in_halves(self, sequences: list[Sequence], error: BaseException) -> None:
        """Until the sequences at fault fail alone."""
        if half := len(sequences) // 2:
            self._suspects += [sequences[half:], sequences[:half]]
        elif isinstance(error, RequestError):
            self._requests.fail(sequences[0].owner, error)
        else:
            self._requests.fail(sequences[0].owner, internal_error("running the model"))


@dataclass(slots=True)
class Progress:
    finished: list[Sequence] = field(default_factory=list)  # with a block or an embedding
    watched: list[tuple[Sequence, CanvasOutcome]] = field(default_factory=list)  # not finished
    not_finite: list[Sequence] = field(default_factory=list)


def apply_results(step: Step, results: PassResults, admission: Admission, pooling: str) -> Progress:
    progress = Progress()
    for index, (sequence, run) in enumerate(zip(step.sequences, step.runs, strict=True)):
        segment, canvas = run.in_flight.pop(0), sequence.canvas
        if sequence.run is not run:  # it ended or was preempted while the pass was in flight
            admission.release_if_drained(run)
        elif results.not_finite and index in results.not_finite:
            progress.not_finite.append(sequence)
        elif segment.canvas is None:
            run.confirmed = segment.end
            admission.publish(sequence, run)
            if canvas is None:
                row_sum, last_row = results.pooled[index]
                run.hidden_sum = total = row_sum + run.hidden_sum
                if segment.end == sequence.end_row:
                    sequence.answer.end_with_embedding(total if pooling == "mean" else last_row)
                    progress.finished.append(sequence)
        elif canvas and (canvas is segment.canvas or canvas is segment.next_canvas):
            run.steps_read += 1
            if run.steps_read == 1:
                run.confirmed = max(run.confirmed, canvas.context_end)
                admission.publish(sequence, run)
            if index in results.canvases:
                for outcome in (*results.earlier.get(index, ()), results.canvases[index]):
                    if not sequence.finished:
                        _read_canvas(sequence, run, segment, outcome, progress)
    return progress


def undo(step: Step, admission: Admission) -> None:
    """Forgets a failed pass. Its sequences go back to the last one that was read."""
    for run in step.runs:
        run.in_flight.pop(0)
        run.computed, run.steps_launched = run.confirmed, run.steps_read
        if admission.windows:
            admission.windows.undo(run)
        admission.release_if_drained(run)


def _read_canvas(
    sequence: Sequence, run: Run, segment: Segment, outcome: CanvasOutcome, progress: Progress
) -> None:
    canvas, generation = sequence.canvas, sequence.generation
    assert canvas and generation
    if outcome.logprobs:
        sequence.logprobs = outcome.logprobs.added_to(sequence.logprobs)
    if outcome.unchanged:  # those slots need no commit
        exact = min(segment.end, sequence.sample.attention.kept(canvas.start, outcome.unchanged))
        run.confirmed, run.computed = max(run.confirmed, exact), max(run.computed, exact)
    if not (outcome.final or generation.algorithm.edits or generation.emits_full_blocks):
        # If the answer ends within the settled slots, the rest of the canvas can't matter.
        settled = outcome.open.index(True) if True in outcome.open else 0
        if sequence.answer.would_end(outcome.tokens[len(sequence.tokens) - canvas.start : settled]):
            outcome.final = settled
    if outcome.final:
        sequence.finished = outcome
        progress.finished.append(sequence)
    elif sequence.sample.is_watched:
        progress.watched.append((sequence, outcome))
