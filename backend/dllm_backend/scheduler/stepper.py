"""One step: choose each running sequence's rows, and later apply what the pass made of them."""

from dataclasses import dataclass

import numpy as np

from dllm_backend.batch import Capacity, Outcome, Segment
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.pages import Lease
from dllm_backend.scheduler.sequence import Sequence
from dllm_backend.settings import Settings


@dataclass(slots=True)
class Step:
    """Three lists with one item a segment."""

    sequences: list[Sequence]
    leases: list[Lease]
    batch: list[Segment]


class Stepper:
    def __init__(self, admission: Admission, capacity: Capacity, settings: Settings) -> None:
        self._admission = admission
        self._capacity = capacity
        self._lockstep = settings.batching == "sync"
        self._pooling = settings.pooling

    def schedule(self, only: list[Sequence] | None = None) -> Step:
        """Every sequence has its held rows. Prompts and commits share what is left."""
        running, page_size = self._admission.running, self._capacity.page_size
        spare_rows = self._capacity.max_batch_tokens - self._admission.held_rows
        prompt_rows = self._capacity.chunked_prefill_size
        may_begin_canvas = not self._lockstep or only is not None or not self._round_is_open()
        step = Step([], [], [])
        for sequence, lease in (
            running.items() if only is None else [(s, s.lease) for s in only if s.lease]
        ):
            if len(lease.pages) * page_size < sequence.end or self._must_wait(sequence, lease):
                continue
            start = lease.computed if lease.computed < sequence.first_row else sequence.first_row
            canvas, rows = sequence.canvas, sequence.held_rows + spare_rows
            prompt_left = lease.prefill_end - start if start < lease.prefill_end else 0
            if (
                sequence.end - start <= rows
                and prompt_left <= prompt_rows
                and (may_begin_canvas or not canvas or self._is_denoising(sequence))
            ):
                segment = self._whole(sequence, lease, start, len(step.batch))
            elif prompt_left or sequence.end - start > rows:
                end = sequence.frame.floor(
                    start + (min(rows, prompt_rows) if prompt_left else rows)
                )
                if end <= start:
                    continue
                segment = self._chunk(sequence, lease, start, end)
            else:
                continue
            if (taken := segment.end - start) > sequence.held_rows:
                spare_rows -= taken - sequence.held_rows
            if prompt_left:
                prompt_rows -= min(prompt_left, taken)
            lease.in_flight += 1
            lease.writes_from = start
            step.sequences.append(sequence)
            step.leases.append(lease)
            step.batch.append(segment)
        return step

    def apply(self, step: Step, outcomes: list[Outcome]) -> list[Sequence]:
        """Returns the sequences whose numbers were not finite."""
        admission, broken = self._admission, []
        for sequence, lease, segment, outcome in zip(
            step.sequences, step.leases, step.batch, outcomes, strict=True
        ):
            admission.land(lease)
            if sequence.lease is not lease:
                continue  # it ended or was preempted while the pass was in flight
            if not outcome.finite:
                broken.append(sequence)
                continue
            if outcome.canvas:
                self._apply_canvas(sequence, lease, segment, outcome)
            else:
                lease.confirmed = segment.end
                if segment.pooled:
                    self._apply_pooled(sequence, segment, outcome)
            admission.publish(sequence, lease)
        return broken

    def undo(self, step: Step) -> None:
        """Forgets a pass. Its sequences go back to their last applied step."""
        for sequence, lease in zip(step.sequences, step.leases, strict=True):
            self._admission.land(lease)
            lease.computed, sequence.placeholder = lease.confirmed, None

    def finished(self) -> list[Sequence]:
        """The sequences with a block or an embedding to hand over."""
        hold_blocks = self._lockstep and self._round_is_open()
        return [
            sequence
            for sequence in self._admission.running
            if sequence.finish_reason
            or (sequence.canvas and sequence.canvas.final and not hold_blocks)
        ]

    def _round_is_open(self) -> bool:
        return any(map(self._is_denoising, self._admission.running))

    @staticmethod
    def _is_denoising(sequence: Sequence) -> bool:
        canvas = sequence.canvas
        if not canvas or canvas.final:
            return False
        return canvas.step > 0 or sequence.placeholder is not None

    @staticmethod
    def _must_wait(sequence: Sequence, lease: Lease) -> bool:
        canvas, spec = sequence.canvas, sequence.spec
        if not canvas or not spec:
            return lease.computed == sequence.end
        if sequence.placeholder is None:
            return canvas.final > 0
        needs_host = spec.generation.rule.needs_host or spec.sample.grammar is not None
        return needs_host or canvas.step + 1 >= spec.max_steps

    @staticmethod
    def _whole(sequence: Sequence, lease: Lease, start: int, index: int) -> Segment:
        """All of the sequence's rows: what is left of its prompt, its commit, and its canvas."""
        canvas, frame, end = sequence.canvas, sequence.frame, sequence.end
        if not canvas:
            lease.computed = end
            return Segment(start, end, sequence.tokens[start:], lease.pages, frame, pooled=True)
        context = sequence.tokens[start : canvas.start]
        placeholder, sequence.placeholder = sequence.placeholder, index
        if lease.computed < sequence.context_end:
            lease.computed = sequence.context_end
        return Segment(start, end, context, lease.pages, frame, sequence.spec, canvas, placeholder)

    @staticmethod
    def _chunk(sequence: Sequence, lease: Lease, start: int, end: int) -> Segment:
        canvas, frame = sequence.canvas, sequence.frame
        lease.computed = end = min(end, sequence.context_end)
        return Segment(
            start, end, sequence.tokens[start:end], lease.pages, frame, pooled=not canvas
        )

    @staticmethod
    def _apply_canvas(sequence: Sequence, lease: Lease, segment: Segment, outcome: Outcome) -> None:
        canvas, frame = outcome.canvas, sequence.frame
        assert canvas and sequence.canvas
        if lease.confirmed < canvas.start + outcome.slots_fed_final:
            exact = min(segment.end, frame.kept(canvas.start, outcome.slots_fed_final))
            lease.confirmed, lease.computed = (
                max(lease.confirmed, exact),
                max(lease.computed, exact),
            )
        if segment.spec is not sequence.spec or sequence.canvas.final:
            return  # the canvas had finished already, and this pass was its commit
        sequence.take_canvas(canvas)
        if outcome.logprobs:
            sequence.logprobs |= outcome.logprobs
        if canvas.final and lease.in_flight:
            lease.computed = max(lease.computed, frame.kept(canvas.start, canvas.final))
        if sequence.canvas.final or not lease.in_flight:
            sequence.placeholder = None

    def _apply_pooled(self, sequence: Sequence, segment: Segment, outcome: Outcome) -> None:
        assert outcome.pooled is not None
        row_sum, last_row = outcome.pooled
        sequence.hidden_sum = row_sum + (sequence.hidden_sum if segment.start else 0.0)
        if segment.end == sequence.end:
            pooled = np.asarray(sequence.hidden_sum if self._pooling == "mean" else last_row)
            sequence.output.embedding = (
                pooled / max(float(np.linalg.norm(pooled)), 1e-12)
            ).tolist()
            sequence.finish_reason = "stop"
