"""Threads for heavy work, so that it holds up no other request."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from queue import PriorityQueue
from typing import Any, TypeVar

from dllm_backend.errors import Cancelled

T = TypeVar("T")

# The worker lets go of the GIL at each tensor operation, and a busy thread keeps it for this long.
# With Python's 5 ms, one such thread would add a second to every pass.
BUSY_SWITCH_INTERVAL_S = 2e-5

# On Linux this is a thread's own. At 0, two of the worker's threads may be left to share a core,
# and at 10 they starve this one.
NICENESS = 3

_job: ContextVar[Future[Any] | None] = ContextVar("job", default=None)


def stop_if_cancelled() -> None:
    """For long work to call between its parts. Outside a PriorityPool it does nothing."""
    if (job := _job.get()) and job.cancelled():
        raise Cancelled


def low_priority_threads(count: int, name: str) -> ThreadPoolExecutor:
    """For work on pixels, whose single calls can take a core for seconds."""
    return ThreadPoolExecutor(count, name, partial(os.nice, NICENESS))


class PriorityPool:
    # Of the whole process.
    _lock = threading.Lock()
    _busy_threads = 0
    _usual_interval_s = 0.0

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._waiting: PriorityQueue[tuple[int, int, Any, Future[Any]]] = PriorityQueue()
        self._arrivals = itertools.count()

    def submit(self, work: Callable[[], T], priority: int = 0) -> Future[T]:
        """The lowest priority starts first. The future can be cancelled while its work runs."""
        job: Future[T] = Future()
        self._waiting.put((priority, next(self._arrivals), work, job))
        self._pool.submit(lambda: self._run(*self._waiting.get()[2:]))
        return job

    def close(self) -> None:
        self._pool.shutdown()

    def _run(self, work: Callable[[], T], job: Future[T]) -> None:
        token = _job.set(job)
        with contextlib.suppress(InvalidStateError), self._switching_often():
            try:
                stop_if_cancelled()
                job.set_result(work())
            except BaseException as error:
                job.set_exception(error)
            finally:
                _job.reset(token)
                del job  # or the error's traceback would close a cycle

    @staticmethod
    @contextlib.contextmanager
    def _switching_often() -> Iterator[None]:
        with PriorityPool._lock:
            if not PriorityPool._busy_threads:
                PriorityPool._usual_interval_s = sys.getswitchinterval()
                sys.setswitchinterval(BUSY_SWITCH_INTERVAL_S)
            PriorityPool._busy_threads += 1
        try:
            yield
        finally:
            with PriorityPool._lock:
                PriorityPool._busy_threads -= 1
                if not PriorityPool._busy_threads:
                    sys.setswitchinterval(PriorityPool._usual_interval_s)
