"""The scheduler's loop: messages in, steps through the worker, messages out."""

import contextlib
import logging
import math
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from dllm_backend.batch import Outcome, Worker
from dllm_backend.errors import (
    Cancelled,
    EngineDown,
    InvalidRequest,
    RequestError,
    Unavailable,
    deadline,
    internal_error,
    queue_full,
)
from dllm_backend.messages import IncomingMessage, OutgoingMessage
from dllm_backend.request import Output, Request
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.ledger import Ledger
from dllm_backend.scheduler.sequence import Job, Sequence
from dllm_backend.scheduler.stats import Stats
from dllm_backend.scheduler.stepper import Step, Stepper
from dllm_backend.settings import Settings
from dllm_backend.validation import brief

logger = logging.getLogger(__name__)

DEADLINE_CHECK_S = 0.1


@dataclass(frozen=True, slots=True)
class _Call:
    """Work for the scheduler's thread. It goes through the inbox, in order with requests."""

    run: Callable[[], object]


class DllmScheduler:
    """One thread, the caller of `start`, owns all state. The other methods are safe anywhere.

    `request_builder` turns the data of a `new_request` message into a Request, and
    `result_adapter` turns each Output into the data of a `stream` or `result` message.
    """

    def __init__(
        self,
        worker: Worker,
        *,
        request_builder: Callable[[Any], Request],
        result_adapter: Callable[[Output], Any],
        settings: Settings | None = None,
    ) -> None:
        self.inbox: queue.Queue[Any] = queue.Queue()
        self.outbox: queue.Queue[OutgoingMessage] = queue.Queue()
        self.stats = Stats(kv_tokens_total=worker.capacity.total_tokens)
        self._worker = worker
        self._build_request = request_builder
        self._settings = settings or Settings()
        self._admission = Admission(worker.capacity, self._settings, self.stats)
        self._stepper = Stepper(self._admission, worker.capacity, self._settings)
        self._ledger = Ledger(self.outbox, result_adapter, self._admission, self.stats)
        self._in_flight: deque[tuple[Step, Future[list[Outcome]]]] = deque()
        self._suspects: list[list[Sequence]] = []  # parts of a failed batch, to run one by one
        self._next_deadline_check = 0.0
        self._closes_at = math.inf
        self._stopped = False
        self._last_progress = 0.0

    def start(self) -> None:
        """Serves until `stop`. However it ends, every open request is answered first."""
        farewell = Unavailable("engine_down", "the scheduler has failed; see the server's log")
        self._worker.death.add_done_callback(self._wake)
        try:
            progressed = False
            while not self._stopped:
                self._receive(wait=not progressed)
                progressed = not self._stopped and self._turn()
            farewell = Unavailable("shutting_down", "the server is stopping")
        finally:
            self._close(farewell)
        # The worker may go on to another scheduler, which would hand out the same pages.
        futures.wait([future for _, future in self._in_flight], self._settings.shutdown_grace)

    def stop(self) -> None:
        """Makes `start` return. Open requests end with an error."""
        self.inbox.put(_Call(lambda: setattr(self, "_stopped", True)))

    def drain(self, grace_s: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish."""
        closes_at = time.monotonic() + grace_s
        self.inbox.put(_Call(lambda: setattr(self, "_closes_at", closes_at)))

    def abort(self, request_id: str) -> None:
        def cancel() -> None:
            if job := self._ledger.jobs.get(request_id):
                self._ledger.fail(job, Cancelled())

        self.inbox.put(_Call(cancel))

    def _wake(self, _: object) -> None:
        self.inbox.put(_Call(lambda: None))

    def _receive(self, *, wait: bool) -> None:
        timeout = DEADLINE_CHECK_S if self._ledger.jobs or self._in_flight else None
        with contextlib.suppress(queue.Empty):
            self._handle(self.inbox.get(wait, timeout))
            # Only those that are here now, or a flood could hold up the running requests.
            for _ in range(self.inbox.qsize()):
                self._handle(self.inbox.get_nowait())

    def _handle(self, message: Any) -> None:
        kind = getattr(message, "type", None)
        if isinstance(message, _Call):
            message.run()
        elif kind == "new_request":
            self._accept(message)
        else:
            logger.warning("skipped a message of type %s", brief(kind))

    def _turn(self) -> bool:
        """Schedules and runs a step if there is room for one, then applies one that has landed."""
        now = time.monotonic()
        self._check_worker(now)
        self._expire(now)
        launched = self._launch(now)
        landed = self._land()
        handed_over = self._ledger.hand_over(self._stepper.finished())
        self._update_gauges()
        return launched or landed or handed_over

    def _accept(self, message: IncomingMessage) -> None:
        try:
            self._check_room(message.request_id)
            request = self._build_request(message.data)
            timeout = min(request.timeout_s or math.inf, self._settings.request_timeout)
            job = Job(message.request_id, request, deadline=request.arrival + timeout)
            job.sequences = [Sequence(job, s, self._worker.capacity) for s in request.samples]
        except RequestError as error:
            self._ledger.send_error(message.request_id, error)
        except ValueError as error:
            self._ledger.send_error(message.request_id, InvalidRequest(str(error)))
        except Exception:
            logger.exception("could not build a request")
            self._ledger.send_error(message.request_id, internal_error("building the request"))
        except BaseException:
            self.inbox.put(message)  # the loop is ending, and must still answer this one
            raise
        else:
            self._ledger.open(job)

    def _check_room(self, request_id: str) -> None:
        most = self._settings.most_requests
        if request_id in self._ledger.jobs:
            raise InvalidRequest(f"request id {brief(request_id)} belongs to an open request")
        if self._closes_at < math.inf:
            raise Unavailable("shutting_down", "the server takes no new requests")
        if len(self._ledger.jobs) >= most:
            raise queue_full(most)

    def _check_worker(self, now: float) -> None:
        if self._worker.death.done():
            raise EngineDown(self._worker.death.result())
        allowed = self._settings.stall_timeout
        is_awaited = self._in_flight and not self._in_flight[-1][1].done()
        if is_awaited and now - self._last_progress > allowed:
            raise EngineDown(f"a pass has not ended within stall_timeout, {allowed:g} s")

    def _expire(self, now: float) -> None:
        if now < self._next_deadline_check:
            return
        self._next_deadline_check = now + DEADLINE_CHECK_S / 2
        ledger, is_closed = self._ledger, now >= self._closes_at
        for job in [job for job in ledger.jobs.values() if is_closed or now >= job.deadline]:
            if now >= job.deadline:
                ledger.fail(job, deadline(job.deadline - job.request.arrival))
            else:
                ledger.fail(job, Unavailable("shutting_down", "not finished within shutdown_grace"))

    def _launch(self, now: float) -> bool:
        overlap = self._worker.capacity.overlap and not self._suspects
        if len(self._in_flight) > overlap:
            return False
        step = Step([], [], [])
        while self._suspects and not step.batch:
            step = self._stepper.schedule(only=self._suspects.pop())
        if not step.batch:
            self._admission.update(now)
            step = self._stepper.schedule()
        if not step.batch:
            return False
        future = self._worker.submit(step.batch)
        future.add_done_callback(self._wake)
        if not self._in_flight:
            self._last_progress = now
        self._in_flight.append((step, future))
        self.stats.forward_passes_total += 1
        for job in {sequence.job for sequence in step.sequences}:
            job.passes += 1
        return True

    def _land(self) -> bool:
        if not self._in_flight or not self._in_flight[0][1].done():
            return False
        step, future = self._in_flight[0]
        if error := future.exception():
            if not self._in_flight[-1][1].done():
                return False  # the later pass may rest on this one, so both are dropped together
            logger.error("a pass over %d sequences failed", len(step.batch), exc_info=error)
            self._recover(step, error)
        else:
            self._in_flight.popleft()
            for sequence in self._stepper.apply(step, future.result()):
                self._ledger.fail(sequence.job, RequestError("internal error: the model gave NaN"))
            self._ledger.send_pictures(step)
        self._last_progress = time.monotonic()
        return True

    def _recover(self, failed: Step, error: BaseException) -> None:
        """Retries a failed batch in halves, until the sequences at fault fail alone."""
        while self._in_flight:
            self._stepper.undo(self._in_flight.popleft()[0])
        sequences, half = failed.sequences, len(failed.sequences) // 2
        if half:
            self._suspects += [sequences[half:], sequences[:half]]
        else:
            shown = (
                error if isinstance(error, RequestError) else internal_error("running the model")
            )
            self._ledger.fail(sequences[0].job, shown)

    def _update_gauges(self) -> None:
        stats, pool = self.stats, self._admission.pool
        stats.requests_running = len({sequence.job for sequence in self._admission.running})
        stats.requests_waiting = len(self._ledger.jobs) - stats.requests_running
        stats.kv_tokens_in_use = (pool.num_pages - pool.available_pages) * pool.page_size
        stats.kv_tokens_cached = pool.cache.evictable_pages * pool.page_size

    def _close(self, error: RequestError) -> None:
        self._ledger.close(error)
        self.stats.requests_running = self.stats.requests_waiting = self.stats.kv_tokens_in_use = 0
        self._refuse_inbox(error)

    def _refuse_inbox(self, error: RequestError) -> None:
        while not self.inbox.empty():
            message = self.inbox.get_nowait()
            if getattr(message, "type", None) == "new_request":
                self._ledger.send_error(message.request_id, error)
