"""The one driver of a scheduler. The bridge, `LLM`, the commands and the benchmarks all use it."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Self

from dllm_backend.batch import Worker
from dllm_backend.errors import Unavailable
from dllm_backend.request import IncomingMessage, OutgoingMessage, Output, Request
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.requests import Outbox, refuse_all
from dllm_backend.settings import Settings

logger = logging.getLogger(__name__)

REFUSAL_POLL_S = 0.05
# A caller in this process waits as long as it likes, and holds back its own requests.
UNHURRIED = {"request_timeout": 365 * 86400, "max_waiting_requests": 1 << 30}

# It gets a request's messages, must be quick, and must never raise. True once it wants no more.
Listener = Callable[[OutgoingMessage], bool]
Sweep = Callable[[], float]  # returns the seconds until it is due again


class Router:
    """The thread that drains an outbox, and hands each message to its request's listener."""

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.listeners: dict[str, Listener] = {}
        self._ids = itertools.count()  # callers' own ids may be empty or repeated
        self._sweep: Sweep | None = None
        self._is_closing = False
        self.thread = threading.Thread(target=self._run, name="dllm-router", daemon=True)

    def new_id(self) -> str:
        """The id that a request's messages must carry."""
        return str(next(self._ids))

    def add(self, request_id: str, listener: Listener) -> None:
        self.listeners[request_id] = listener

    def remove(self, request_id: str) -> None:
        if self.listeners.pop(request_id, None) and self._is_closing:
            self._wake()

    def start(self, sweep: Sweep | None = None) -> None:
        self._sweep = sweep
        self.thread.start()

    def stop(self) -> None:
        """The thread ends once every listener has had its last message."""
        self._is_closing = True
        self._wake()

    def _wake(self) -> None:
        self.outbox.put(OutgoingMessage("", "result"))

    def _run(self) -> None:
        next_sweep = 0.0
        while self.listeners or not self._is_closing:
            timeout = max(0, next_sweep - time.monotonic()) if self._sweep else None
            with contextlib.suppress(queue.Empty):
                self._route(self.outbox.get(timeout=timeout))
            if self._sweep and time.monotonic() >= next_sweep:
                next_sweep = self._sweep() + time.monotonic()

    def _route(self, message: OutgoingMessage) -> None:
        if (listener := self.listeners.get(message.request_id)) and listener(message):
            self.remove(message.request_id)


class Engine:
    """Runs a scheduler and its router. If the scheduler fails, requests are still answered."""

    def __init__(
        self, scheduler: DllmScheduler, on_failure: Callable[[str], None] = lambda _: None
    ) -> None:
        self.scheduler, self.router = scheduler, Router(scheduler.outbox)
        self.has_failed = False
        # Enough that a request is at hand whenever another ends.
        settings = scheduler.settings
        self.window = min(2 * settings.max_running_requests, settings.max_open_requests)
        self._on_failure = on_failure
        self._lock, self._is_stopped = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="dllm-scheduler", daemon=True)

    @classmethod
    def local(cls, worker: Worker, settings: Settings | None = None) -> Self:
        """For callers in this process, on any of its threads. It starts with its first requests."""
        settings = settings or Settings()
        unset = {k: v for k, v in UNHURRIED.items() if k not in settings.model_fields_set}
        return cls(DllmScheduler(worker, settings=settings.model_copy(update=unset)))

    def start(self, sweep: Sweep | None = None) -> None:
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()
            if self.router.thread.ident is None:  # Ctrl-C may have come between the two
                self.router.start(sweep)

    def submit(
        self, request_id: str, request: Request, deliver: Callable[[OutgoingMessage], None]
    ) -> None:
        """`deliver` is called on the router's thread, once that has been started.

        The caller gets the id from the router first, so it can cancel wherever Ctrl-C comes.
        """

        def listener(message: OutgoingMessage) -> bool:
            deliver(message)
            return message.type != "stream"

        with self._lock:  # so that none follows the stop into the inbox
            if self._is_stopped.is_set():
                raise Unavailable("shutting_down", "the engine has been closed")
            self.router.add(request_id, listener)
            self.scheduler.inbox.put(IncomingMessage(request_id, "new_request", request))

    def cancel(self, request_id: str) -> None:
        """Its messages are dropped. It does no harm if it has ended, or was never submitted."""
        self.scheduler.abort(request_id)
        self.router.remove(request_id)

    def messages(self, requests: Iterable[Request]) -> Generator[tuple[int, OutgoingMessage]]:
        """Each with its request's index. Takes `window` at a time, and closing aborts those."""
        upcoming = enumerate(requests)
        indices: dict[str, int] = {}
        arrived: queue.SimpleQueue[OutgoingMessage] = queue.SimpleQueue()
        try:
            while True:
                for index, request in itertools.islice(upcoming, self.window - len(indices)):
                    request_id = self.router.new_id()
                    indices[request_id] = index
                    self.submit(request_id, request, arrived.put)
                if not indices:
                    return
                self.start()  # only now, so that the first requests share the first pass
                message = arrived.get()
                index = indices[message.request_id]
                if message.type != "stream":
                    del indices[message.request_id]
                yield index, message
        finally:
            for request_id in indices:
                self.cancel(request_id)

    def answer(self, requests: Iterable[Request]) -> list[Output]:
        """For requests that don't stream. Raises the first error."""
        outputs = {}
        with contextlib.closing(self.messages(requests)) as messages:
            for index, message in messages:
                if message.type == "error":
                    raise message.data
                outputs[index] = message.data
        return [outputs[index] for index in range(len(outputs))]

    def stop(self) -> None:
        """Ends the open requests, and does not wait."""
        with self._lock:
            self.start()
            self.scheduler.stop()
            self._is_stopped.set()
            self.router.stop()

    def close(self) -> None:
        self.stop()
        self._thread.join()
        self.router.thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        scheduler = self.scheduler
        try:
            scheduler.start()
        except BaseException as error:
            logger.exception("the scheduler has failed")
            self.has_failed = True
            self._on_failure(f"the scheduler has failed: {error}")
            refusal = Unavailable("engine_down", "the scheduler has failed")
            is_stopped = False
            while not is_stopped:
                is_stopped = self._is_stopped.wait(REFUSAL_POLL_S)
                refuse_all(scheduler.inbox, scheduler.outbox, scheduler.stats, refusal)
