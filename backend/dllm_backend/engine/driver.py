"""The scheduler's thread, and calls to it from this process."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any, Self

from dllm_backend.batch import Worker
from dllm_backend.errors import Unavailable
from dllm_backend.messages import IncomingMessage, OutgoingMessage
from dllm_backend.request import Output, Request
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.requests import refuse_all
from dllm_backend.settings import Settings

logger = logging.getLogger(__name__)

REFUSAL_POLL_S = 0.05
# A caller in this process waits as long as it likes, and holds back its own requests.
UNHURRIED = {"request_timeout": 365 * 86400, "max_waiting_requests": 1 << 30}

Fields = dict[str, Any]


class Driver:
    """Runs a scheduler on a thread. If it fails, later requests are still answered."""

    def __init__(
        self, scheduler: DllmScheduler, on_failure: Callable[[str], None] = lambda _: None
    ) -> None:
        self.has_failed = False
        self._scheduler, self._on_failure = scheduler, on_failure
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dllm-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._scheduler.stop()
        self._is_stopped.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        scheduler = self._scheduler
        try:
            scheduler.start()
        except BaseException as error:
            logger.exception("the scheduler has failed")
            self.has_failed = True
            self._on_failure(f"the scheduler has failed: {error}")
            refusal, is_stopped = Unavailable("engine_down", "the scheduler has failed"), False
            while not is_stopped:
                is_stopped = self._is_stopped.wait(REFUSAL_POLL_S)
                refuse_all(scheduler.inbox, scheduler.outbox, scheduler.stats, refusal)


class Session:
    """A scheduler for callers in this process, on any of its threads."""

    def __init__(
        self, worker: Worker, build: Callable[[Fields], Request], settings: Settings | None = None
    ) -> None:
        settings = settings or Settings()
        unset = {k: v for k, v in UNHURRIED.items() if k not in settings.model_fields_set}
        self._scheduler = DllmScheduler(
            worker,
            request_builder=lambda data: data if isinstance(data, Request) else build(data),
            result_adapter=lambda output: output,
            settings=settings.model_copy(update=unset),
        )
        self.stats = self._scheduler.stats
        # Enough that a request is at hand whenever another ends.
        self.window = min(2 * settings.max_running_requests, settings.max_open_requests)
        self._driver = Driver(self._scheduler)
        self._router = threading.Thread(target=self._route, name="dllm-router", daemon=True)
        self._listeners: dict[str, Callable[[OutgoingMessage], None]] = {}
        self._ids, self._lock = itertools.count(), threading.RLock()
        self._is_started = self._is_stopped = False

    def submit(self, request: Fields | Request, deliver: Callable[[OutgoingMessage], None]) -> str:
        """`deliver` gets its messages on another thread, and must be quick and never raise."""
        request_id = self._enqueue(request, deliver)
        self._start()
        return request_id

    def abort(self, request_id: str) -> None:
        if request_id in self._listeners:
            self._scheduler.abort(request_id)

    def messages(
        self, requests: Iterable[Fields | Request]
    ) -> Generator[tuple[int, OutgoingMessage]]:
        """Each with its request's index. Takes `window` at a time, and closing aborts those."""
        upcoming, indices = enumerate(requests), dict[str, int]()
        arrived: queue.SimpleQueue[OutgoingMessage] = queue.SimpleQueue()
        try:
            while True:
                for index, request in itertools.islice(upcoming, self.window - len(indices)):
                    indices[self._enqueue(request, arrived.put)] = index
                if not indices:
                    return
                self._start()  # only now, so that the first requests share the first pass
                index = indices[(message := arrived.get()).request_id]
                if message.type != "stream":
                    del indices[message.request_id]
                yield index, message
        finally:
            for request_id in indices:
                self.abort(request_id)

    def answer(self, requests: Iterable[Fields | Request]) -> list[Output]:
        """For requests that don't stream. Raises the first error."""
        outputs = {}
        with closing(self.messages(requests)) as messages:
            for index, message in messages:
                if message.type == "error":
                    raise message.data
                outputs[index] = message.data
        return [outputs[index] for index in range(len(outputs))]

    def stop(self) -> None:
        """Ends the open requests, and does not wait."""
        with self._lock:
            if not self._is_stopped:
                self._start()
                self._is_stopped = True
                self._driver.stop()
                self._scheduler.outbox.put(OutgoingMessage("", "result"))  # wakes the router

    def close(self) -> None:
        self.stop()
        self._router.join()
        self._driver.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _enqueue(
        self, request: Fields | Request, deliver: Callable[[OutgoingMessage], None]
    ) -> str:
        with self._lock:  # so that none follows the stop into the inbox
            if self._is_stopped:
                raise Unavailable("shutting_down", "the engine has been closed")
            self._listeners[request_id := str(next(self._ids))] = deliver
            self._scheduler.inbox.put(IncomingMessage(request_id, "new_request", request))
        return request_id

    def _start(self) -> None:
        with self._lock:
            if not self._is_started:
                self._is_started = True
                self._driver.start()
                self._router.start()

    def _route(self) -> None:
        while self._listeners or not self._is_stopped:
            message = self._scheduler.outbox.get()
            if deliver := self._listeners.get(message.request_id):
                if message.type != "stream":
                    del self._listeners[message.request_id]
                deliver(message)
