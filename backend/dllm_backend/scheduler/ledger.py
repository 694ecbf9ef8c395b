"""The open requests, and all that is sent to them. Leaving `jobs` is a request's one ending."""

import logging
import queue
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dllm_backend.errors import RequestError, internal_error
from dllm_backend.messages import OutgoingMessage
from dllm_backend.request import Output, Picture, RequestStats
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.sequence import Job, Sequence
from dllm_backend.scheduler.stats import Stats
from dllm_backend.scheduler.stepper import Step

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Ledger:
    def __init__(
        self,
        outbox: queue.Queue[OutgoingMessage],
        adapt_result: Callable[[Output], Any],
        admission: Admission,
        stats: Stats,
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self._outbox, self._adapt_result = outbox, adapt_result
        self._admission, self._stats = admission, stats

    def open(self, job: Job) -> None:
        self.jobs[job.request_id] = job
        for sequence in job.sequences:
            self._admission.waiting.add(sequence)

    def close(self, error: RequestError) -> None:
        # Answers only: after a failure, the books on pages can't be trusted.
        for request_id in self.jobs:
            self.send_error(request_id, error)
        self.jobs.clear()

    def send_pictures(self, step: Step) -> None:
        """Of unfinished canvases. A finished one's goes with its text."""
        for sequence, segment in zip(step.sequences, step.batch, strict=True):
            if sequence.is_watched and sequence.lease and segment.spec is sequence.spec:
                job, canvas = sequence.job, sequence.canvas
                if canvas and not canvas.final:
                    self._guarded(job, self._stream, sequence.picture())

    def hand_over(self, done: list[Sequence]) -> bool:
        """Sends finished blocks on their way, one message a request."""
        finished: dict[Job, list[Sequence]] = {}
        for sequence in done:
            finished.setdefault(sequence.job, []).append(sequence)
        for job, sequences in finished.items():
            self._guarded(job, self._emit, sequences)
        return bool(finished)

    def fail(self, job: Job, error: RequestError) -> None:
        if self.jobs.get(job.request_id) is job:
            for sequence in job.sequences:
                self._admission.remove(sequence)
            self._forget(job)
            self.send_error(job.request_id, error)

    def send_error(self, request_id: str, error: RequestError) -> None:
        self._stats.outcomes[error.outcome] += 1
        self._outbox.put(OutgoingMessage(request_id, "error", error))

    def _forget(self, job: Job) -> None:
        del self.jobs[job.request_id]
        job.sequences = []  # with no cycle left, its memory need not wait for the collector

    def _guarded(self, job: Job, send: Callable[[Job, T], None], argument: T) -> None:
        try:
            send(job, argument)
        except RequestError as error:
            self.fail(job, error)
        except Exception:
            logger.exception("could not make a request's output")
            self.fail(job, internal_error("making the output"))

    def _emit(self, job: Job, sequences: list[Sequence]) -> None:
        stats, age = self._stats, time.monotonic() - job.request.arrival
        picture, may_be_over = None, False
        for sequence in sequences:
            if sequence.is_watched:
                picture = sequence.picture()
            if sequence.canvas:
                stats.observations.append(("steps_per_block", sequence.canvas.step))
                stats.generation_tokens_total += sequence.advance()
            if sequence.finish_reason:
                self._admission.remove(sequence)
                may_be_over = True
        if job.request.generation and not job.has_output:
            job.has_output = True
            stats.observations.append(("time_to_first_token_seconds", age))

        if may_be_over and all(sequence.finish_reason for sequence in job.sequences):
            assert job.admitted_at is not None
            queue_s = job.admitted_at - job.request.arrival
            figures = RequestStats(job.passes, job.cached_tokens, queue_s, age)
            data = self._output(job, figures, picture)
            self._forget(job)
            stats.outcomes["ok"] += 1
            stats.observations.append(("e2e_request_latency_seconds", age))
            self._outbox.put(OutgoingMessage(job.request_id, "result", data))
        elif job.request.stream:
            self._stream(job, picture)

    def _stream(self, job: Job, picture: Picture | None) -> None:
        self._outbox.put(
            OutgoingMessage(job.request_id, "stream", self._output(job, None, picture))
        )

    def _output(self, job: Job, stats: RequestStats | None, picture: Picture | None) -> Any:
        samples = [sequence.take_output() for sequence in job.sequences]
        return self._adapt_result(Output(samples, job.num_input_tokens, stats, picture))
