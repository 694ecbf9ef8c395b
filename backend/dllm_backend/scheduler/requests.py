"""The open requests: who is let in, and how each one ends.

A request ends exactly once, when it is removed from this table.
"""

import logging
import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from dllm_backend.errors import (
    Cancelled,
    InvalidRequest,
    RequestError,
    Unavailable,
    deadline,
    internal_error,
    queue_full,
)
from dllm_backend.request import (
    EmbeddingRequest,
    Generation,
    GenerationRequest,
    OutgoingMessage,
    Output,
    PendingRequest,
    Request,
    SampleOutput,
    SequenceSpec,
    Snapshot,
)
from dllm_backend.scheduler.admission import Admission
from dllm_backend.scheduler.sequence import RequestState, Sequence
from dllm_backend.scheduler.stats import SchedulerStats
from dllm_backend.validation import brief
from dllm_client.protocol.results import FIRST_WEIGHT_VERSION, Stats

logger = logging.getLogger(__name__)

Outbox = queue.SimpleQueue[OutgoingMessage]
T = TypeVar("T")


class OpenRequests:
    """`call_soon` runs a function on the scheduler's thread, and may be called from any."""

    def __init__(
        self,
        outbox: Outbox,
        adapt_result: Callable[[Output], Any],
        admission: Admission,
        call_soon: Callable[[Callable[[], None]], None],
    ) -> None:
        self.closes_at = math.inf  # once this is set, no new request is taken
        self.why_closed: str | None = None  # nor while this is
        self.weight_version = FIRST_WEIGHT_VERSION
        self._open: dict[str, RequestState] = {}
        self._held: dict[RequestState, Request] | None = None  # in a pause: those that came since
        self.admission, self._settings, self._stats = admission, admission.settings, admission.stats
        self._outbox, self._adapt_result, self._call_soon = outbox, adapt_result, call_soon

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def is_open(self, state: RequestState) -> bool:
        return self._open.get(state.request_id) is state

    def accept(self, request_id: str, build: Callable[[], Request | Output]) -> None:
        try:
            self._check_room(request_id)
            built = build()
        except Exception as error:
            send_error(self._outbox, self._stats, request_id, refusal(error))
            return
        state = self._open[request_id] = RequestState(request_id, Request(), math.inf)
        if self._held is not None and isinstance(built, Request):
            self._set_request(state, built)
            self._held[state] = built
        else:
            self._attempt(state, lambda: self._start(state, built))

    @property
    def started(self) -> list[RequestState]:
        return [state for state in self._open.values() if state not in (self._held or ())]

    def hold_new(self) -> None:
        self._held = self._held or {}

    def release_held(self) -> None:
        held, self._held = self._held or {}, None
        for state, request in held.items():
            self._attempt(state, partial(self._start, state, request))

    def abort(self, request_id: str) -> None:
        if state := self._open.get(request_id):
            self.fail(state, Cancelled())

    def expire(self, now: float) -> None:
        for state in [s for s in self._open.values() if now >= s.deadline]:
            self.fail(state, deadline(state.deadline - state.request.arrival))
        if now >= self.closes_at:
            self.cut_short()

    def cut_short(self) -> None:
        for state in list(self._open.values()):
            self.fail(state, Unavailable("shutting_down", "not finished within shutdown_grace"))

    def start_samples(self, state: RequestState) -> None:
        """Once any scoring is over. A request that wants no tokens ends here."""
        request = state.request
        assert isinstance(request, GenerationRequest)
        state.is_scoring, state.prompt_keys = False, None
        if request.generation.max_tokens:
            self._enqueue(state, request.samples, request.generation)
        else:
            state.given = [SampleOutput(finish_reason="length") for _ in request.samples]
            self.succeed(state)

    def stream(self, state: RequestState, snapshot: Snapshot | None) -> None:
        data = self._adapt_result(state.take_output(None, snapshot))
        self._outbox.put(OutgoingMessage(state.request_id, "stream", data))

    def succeed(self, state: RequestState, snapshot: Snapshot | None = None) -> None:
        arrival, now = state.request.arrival, time.monotonic()
        queue_s = (now if state.admitted_at is None else state.admitted_at) - arrival
        figures = Stats(
            passes=state.passes,
            cached_tokens=state.cached_tokens,
            queue_s=queue_s,
            total_s=now - arrival,
            drafts_tried=state.drafts_tried,
            drafts_accepted=state.drafts_accepted,
            weight_version=self.weight_version,
        )
        data = self._adapt_result(state.take_output(figures, snapshot))
        self._forget(state)
        self._stats.observations.append(("e2e_request_latency_seconds", now - arrival))
        self._stats.outcomes["ok"] += 1
        self._outbox.put(OutgoingMessage(state.request_id, "result", data))

    def fail(self, state: RequestState, error: RequestError) -> None:
        if self.is_open(state):
            for sequence in state.sequences:
                self.admission.remove(sequence)
            self._forget(state)
            send_error(self._outbox, self._stats, state.request_id, error)

    def close(self, error: RequestError) -> None:
        """Only answers them: after a failure, the accounts of pages can't be trusted."""
        for state in list(self._open.values()):
            self._forget(state)
            send_error(self._outbox, self._stats, state.request_id, error)

    def _check_room(self, request_id: str) -> None:
        if request_id in self._open:
            raise InvalidRequest(f"request id {brief(request_id)} belongs to an open request")
        if self.closes_at < math.inf:
            raise Unavailable("shutting_down", "the server takes no new requests")
        if self.why_closed:
            raise Unavailable("paused", self.why_closed)
        if len(self._open) >= self._settings.max_open_requests:
            raise queue_full(self._settings.max_open_requests)

    def _await(
        self, state: RequestState, future: Future[T], then: Callable[[RequestState, T], None]
    ) -> None:
        """The request keeps its place and its deadline meanwhile. Its end cancels the future."""

        def go_on() -> None:
            if state.building is future:  # else it has ended meanwhile
                state.building = None
                self._attempt(state, lambda: then(state, future.result()))

        state.building = future
        future.add_done_callback(lambda _: self._call_soon(go_on))

    def _attempt(self, state: RequestState, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.fail(state, refusal(error))

    def _start(self, state: RequestState, request: Request | Output) -> None:
        if isinstance(request, Output):  # its builder could answer it
            state.given = request.samples
            self.succeed(state)
            return
        self._set_request(state, request)
        match request:
            case PendingRequest():
                self._await(state, request.start_building(), self._start)
            case EmbeddingRequest():
                state.num_input_tokens = sum(len(sample.prompt) for sample in request.samples)
                self._enqueue(state, request.samples, None)
            case GenerationRequest():
                self._start_generation(state, request)
            case _:
                raise TypeError(f"a {type(request).__name__} is no kind of request")

    def _set_request(self, state: RequestState, request: Request) -> None:
        allowed_s = min(request.timeout_s or math.inf, self._settings.request_timeout)
        state.request, state.deadline = request, request.arrival + allowed_s

    def _start_generation(self, state: RequestState, request: GenerationRequest) -> None:
        state.num_input_tokens = len(request.samples[0].prompt)
        state.streams = request.stream
        if request.encode_images:
            self._await(state, request.encode_images(), lambda own, _: self.start_samples(own))
        elif request.scoring:
            state.is_scoring = True
            self._enqueue(state, [request.scoring.sample], request.scoring.generation)
        else:
            self.start_samples(state)

    def _enqueue(
        self, state: RequestState, samples: list[SequenceSpec], generation: Generation | None
    ) -> None:
        capacity, is_shared = self.admission.capacity, len(samples) > 1
        state.sequences = [Sequence(state, own, generation, capacity, is_shared) for own in samples]
        self.admission.waiting.add_request(state)

    def _forget(self, state: RequestState) -> None:
        del self._open[state.request_id]
        if self._held:
            self._held.pop(state, None)
        # With no cycle left, its memory need not wait for the collector.
        building, state.building, state.sequences = state.building, None, []
        if building:
            building.cancel()


def send_error(outbox: Outbox, stats: SchedulerStats, request_id: str, error: RequestError) -> None:
    stats.outcomes[error.outcome] += 1
    outbox.put(OutgoingMessage(request_id, "error", error))


def refuse_all(
    inbox: queue.SimpleQueue[Any], outbox: Outbox, stats: SchedulerStats, error: RequestError
) -> None:
    """Answers the requests in the inbox of a scheduler that has stopped."""
    while not inbox.empty():
        message = inbox.get_nowait()
        if getattr(message, "type", None) == "new_request":
            send_error(outbox, stats, message.request_id, error)


def refusal(error: BaseException) -> RequestError:
    """What its sender is told of a request that could not be read or built."""
    if isinstance(error, RequestError):
        return error
    logger.error("could not build a request", exc_info=error)
    return internal_error("building the request")
