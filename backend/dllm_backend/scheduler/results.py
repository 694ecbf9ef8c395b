"""Applies what a pass gave to the sequences that were in it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dllm_backend.batch import CanvasOutcome, PassResults, Segment
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.batch_builder import Step
from dllm_backend.scheduler.sequence import Run, Sequence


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
                _pool(sequence, run, segment, results.pooled[index], pooling, progress)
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
    if not outcome.final and not generation.algorithm.edits:
        # If the answer ends within the settled slots, the rest of the canvas can't matter.
        settled = outcome.open.index(True) if True in outcome.open else 0
        if sequence.answer.would_end(outcome.tokens[len(sequence.tokens) - canvas.start : settled]):
            outcome.final = settled
    if outcome.final:
        sequence.finished = outcome
        progress.finished.append(sequence)
    elif sequence.sample.is_watched:
        progress.watched.append((sequence, outcome))


def _pool(
    sequence: Sequence,
    run: Run,
    segment: Segment,
    pooled: NDArray[np.float32],
    pooling: str,
    progress: Progress,
) -> None:
    row_sum, last_row = pooled
    run.hidden_sum = total = row_sum + run.hidden_sum
    if segment.end == sequence.end_row:
        sequence.answer.end_with_embedding(total if pooling == "mean" else last_row)
        progress.finished.append(sequence)
