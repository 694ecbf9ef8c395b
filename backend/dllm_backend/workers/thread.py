"""The worker's one thread. Steps run on it in order, and also in the pauses of a long job."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

NEXT_STEP_S = 0.01  # how long the scheduler may take to follow one step with the next


class WorkerThread:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "dllm-worker")
        self._steps: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._owed_s = self._resumed_at = 0.0

    def submit(self, step: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        self._steps.put((future, partial(step, *arguments)))
        self._pool.submit(self._run_step, 0)  # which finds nothing, if a pause has run it
        return future

    def run_long(self, job: Callable[[], T]) -> T:
        """Waits for a job that calls `pause` often."""

        def run() -> T:
            self._resumed_at = time.monotonic()
            return job()

        return self._pool.submit(run).result()

    def pause(self) -> None:
        """Gives waiting steps as much time as the long job has had."""
        started, wait = time.monotonic(), 0.0
        until = started + self._owed_s + (started - self._resumed_at)
        while time.monotonic() < until and self._run_step(wait):
            wait = NEXT_STEP_S
        self._resumed_at = time.monotonic()
        self._owed_s = min(0.0, until - self._resumed_at)  # a long step is paid back

    def _run_step(self, wait: float) -> bool:
        with contextlib.suppress(queue.Empty):
            _settle(*self._steps.get(timeout=wait))
            return True
        return False


def _settle(future: Future[T], step: Callable[[], T]) -> None:
    try:
        future.set_result(step())
    except BaseException as error:
        future.set_exception(error)
        del future  # or the error's traceback would close a cycle
