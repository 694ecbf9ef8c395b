"""Brings the passes to a stop, so that the weights or the memory under them can change."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

from dllm_backend.errors import Unavailable
from dllm_backend.scheduler.pipeline import Pipeline
from dllm_backend.scheduler.requests import OpenRequests

# What becomes of the open requests: they fail, they finish, or they go on after the pause.
PauseMode = Literal["abort", "wait", "keep"]


class Pauser:
    """All but `check` are for one other thread at a time, and take effect in order."""

    def __init__(
        self,
        requests: OpenRequests,
        pipeline: Pipeline,
        call_soon: Callable[[Callable[[], object]], None],
    ) -> None:
        self._requests, self._admission = requests, requests.admission
        self._pipeline, self._call_soon = pipeline, call_soon
        self.awaited: Future[int] | None = None

    def pause(self, mode: PauseMode) -> Future[int]:
        """New requests wait. Once the worker is idle, it tells how many requests are kept."""
        done: Future[int] = Future()

        def begin() -> None:
            self._requests.hold_new()
            self._admission.is_paused, self.awaited = False, done
            if mode == "keep":
                self._admission.pause(time.monotonic())
            for state in self._requests.started if mode == "abort" else ():
                self._requests.fail(state, Unavailable("paused", "the server ended all requests"))

        self._call_soon(begin)
        return done

    def check(self) -> None:
        started = self._requests.started
        # A kept request's images still need the worker.
        is_busy = any(own.building or not self._admission.is_paused for own in started)
        if self.awaited and not is_busy and not self._pipeline.in_flight:
            done, self.awaited = self.awaited, None
            done.set_result(len(started))

    def clear_cache(self) -> None:
        """During a pause, when no sequence holds a page."""
        self._call_soon(self._admission.kv_cache.clear)

    def set_weight_version(self, version: str) -> None:
        self._call_soon(lambda: setattr(self._requests, "weight_version", version))

    def refuse_new(self, reason: str | None) -> None:
        self._call_soon(lambda: setattr(self._requests, "why_closed", reason))

    def resume(self) -> None:
        def go_on() -> None:
            self._admission.is_paused, self.awaited = False, None
            self._requests.release_held()

        self._call_soon(go_on)
