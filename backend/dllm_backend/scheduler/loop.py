"""The scheduler's loop: messages in, passes through the worker, messages out."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from dllm_backend.batch import Worker
from dllm_backend.errors import RequestError, Unavailable
from dllm_backend.request import OutgoingMessage, Output, Request
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.pausing import Pauser
from dllm_backend.scheduler.pipeline import Pipeline
from dllm_backend.scheduler.requests import OpenRequests, refuse_all
from dllm_backend.settings import Settings
from dllm_backend.validation import brief

logger = logging.getLogger(__name__)

DEADLINE_CHECK_S = 0.1


@dataclass(slots=True)
class _Call:
    """Work for the scheduler's thread. It goes through the inbox, in order with requests."""

    run: Callable[[], object]


def as_built(data: Request | RequestError) -> Request:
    if isinstance(data, RequestError):
        raise data
    return data


class DllmScheduler:
    """One thread, the caller of `start`, owns all state. The next four methods are safe anywhere.

    A `new_request` message holds a Request, or the error to refuse it with. A `stream` or `result`
    message holds an Output. For other data, `request_builder` and `result_adapter` translate.
    """

    def __init__(
        self,
        worker: Worker,
        *,
        request_builder: Callable[[Any], Request | Output] = as_built,
        result_adapter: Callable[[Output], Any] = lambda output: output,
        settings: Settings | None = None,
        clock: Callable[[], float] = time.monotonic,  # times the passes, for all that adapts
    ) -> None:
        self.settings = settings or Settings()
        # `queue.Queue` locks in Python, so Ctrl-C or a finalizer inside a `put` can deadlock it.
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.outbox: queue.SimpleQueue[OutgoingMessage] = queue.SimpleQueue()
        self.admission = Admission(worker, self.settings)
        self.stats = self.admission.stats
        self.requests = OpenRequests(self.outbox, result_adapter, self.admission, self._call_soon)
        self.pipeline = Pipeline(worker, self.requests, self._wake, clock)
        self.pauser = Pauser(self.requests, self.pipeline, self._call_soon)
        self.ended: Future[None] = Future()
        self.worker, self._build_request = worker, request_builder
        self._is_stopped = False
        self._next_deadline_check = 0.0

    def start(self) -> None:
        """Serves until `stop`. However it ends, every open request is answered first."""
        farewell = Unavailable("engine_down", "the scheduler has failed; see the server's log")
        self.worker.death.add_done_callback(self._wake)
        try:
            progressed = False
            while not self._is_stopped:
                self.receive(wait=not progressed)
                progressed = not self._is_stopped and self.turn()
            farewell = Unavailable("shutting_down", "the server is stopping")
        finally:
            self.ended.set_result(None)
            self._close(farewell)
        # The worker may go on to another scheduler, which would hand out the same pages.
        self.pipeline.wait_until_idle()

    def stop(self) -> None:
        """Makes `start` return. Open requests end with an error."""
        self._call_soon(lambda: setattr(self, "_is_stopped", True))

    def abort(self, request_id: str) -> None:
        self._call_soon(lambda: self.requests.abort(request_id))

    def drain(self, grace_s: float) -> None:
        """Refuses new requests, and gives the open ones this long to finish."""
        closes_at = time.monotonic() + grace_s
        self._call_soon(lambda: setattr(self.requests, "closes_at", closes_at))

    def end_open_requests(self) -> None:
        """As `drain` does at the end of its grace, but later requests are still taken."""
        self._call_soon(self.requests.cut_short)

    def receive(self, *, wait: bool) -> None:
        if wait:
            timeout = DEADLINE_CHECK_S if self.requests or self.pipeline.in_flight else None
            with contextlib.suppress(queue.Empty):
                self._handle(self.inbox.get(timeout=timeout))
        # Only those that are here now, or a flood could hold up the running requests.
        for _ in range(self.inbox.qsize()):
            self._handle(self.inbox.get_nowait())

    def turn(self) -> bool:
        """Launches a pass if it can, then reads one that has ended. True if anything happened."""
        now, pipeline = time.monotonic(), self.pipeline
        pipeline.check_worker()
        if now >= self._next_deadline_check:
            self._next_deadline_check = now + DEADLINE_CHECK_S / 2
            self.requests.expire(now)
        launched, read, sent = pipeline.launch(now), pipeline.read(), pipeline.send_finished()
        if self.pauser.awaited:
            self.pauser.check()
        self._update_gauges()
        return launched or read or sent

    def _call_soon(self, function: Callable[[], object]) -> None:
        self.inbox.put(_Call(function))

    def _wake(self, _: object) -> None:
        self._call_soon(lambda: None)

    def _handle(self, message: Any) -> None:
        kind = getattr(message, "type", None)
        if isinstance(message, _Call):
            message.run()
        elif kind == "new_request":
            try:
                self.requests.accept(message.request_id, lambda: self._build_request(message.data))
            except BaseException:
                # The loop is ending, and must still answer this one, but only once.
                if message.request_id not in self.requests:
                    self.inbox.put(message)
                raise
        else:
            logger.warning("skipped a message of type %s", brief(kind))

    def _update_gauges(self) -> None:
        stats, kv_cache = self.stats, self.admission.kv_cache
        stats.requests_running = self.admission.running_requests
        stats.requests_waiting = len(self.requests) - stats.requests_running
        pages_in_use = kv_cache.num_pages - kv_cache.available_pages
        stats.kv_tokens_in_use = pages_in_use * kv_cache.page_size
        stats.kv_tokens_cached = kv_cache.prefix_cache.evictable_pages * kv_cache.page_size
        if windows := self.admission.windows:
            stats.window_usage_ratio = windows.reserved_share

    def _close(self, error: RequestError) -> None:
        self.requests.close(error)
        self.stats.requests_running = self.stats.requests_waiting = self.stats.kv_tokens_in_use = 0
        self.stats.window_usage_ratio = 0.0
        refuse_all(self.inbox, self.outbox, self.stats, error)
        for sequence in self.admission.running:
            self.worker.release(sequence.id)
