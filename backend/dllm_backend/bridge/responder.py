"""Owns the response senders. On the router's thread it sends, and polls for cancellation."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import triton_python_backend_utils as pb_utils

from dllm_backend.bridge.quirks import reserve_shared_memory
from dllm_backend.engine.engine import Router
from dllm_backend.errors import Cancelled, RequestError, internal_error
from dllm_backend.logs import Trace
from dllm_backend.request import OutgoingMessage
from dllm_backend.thread_pool import PriorityPool
from dllm_backend.wire.outputs import Arrays, as_responses
from dllm_client.protocol.errors import TRITONS_OWN_FAULT

logger = logging.getLogger(__name__)

IDLE_S = 0.25
# A poll or a changed metric costs about 0.1 ms and interrupts a CPU's pass, so sweeps aim at no
# more than 25 polls a second. A stream is also polled after each of its responses.
MIN_SWEEP_GAP_S, SWEEP_GAP_PER_SENDER_S, MAX_SWEEP_GAP_S = 0.1, 0.04, 0.45
# An abort can come before its request has reached the scheduler, so it is repeated.
ABORT_AGAIN_S = 0.1
FAILURE_TENSOR = "finish_reason"  # alone, it carries a forwarded call's error code and message
RESUME = object()  # as a message's data: a job on the request's next response has ended

T = TypeVar("T")


@dataclass(slots=True)
class _Reply:
    sender: Any
    render: Callable[[Any], Arrays]
    key: str | None  # lets another request abort this one
    is_forwarded: bool  # by dllm_sync
    trace: Trace | None
    is_abandoned: bool = False
    next_abort: float = 0.0
    unsent: deque[OutgoingMessage] = field(default_factory=deque)
    # If the first of those is heavy, two jobs follow each other. The second has the sender.
    rendering: Future[list[list[Any]]] | None = None
    sending: Future[bool] | None = None

    def responses(self, data: object) -> list[list[Any]]:
        """The tensors of each."""
        return [[]] if data is None else [*map(_as_tensors, as_responses(self.render(data)))]


class Responder:
    """Each sender gets exactly one FINAL, and is forgotten with it: Triton then frees it."""

    def __init__(
        self,
        router: Router,
        abort: Callable[[str], None],
        on_sweep: Callable[[], None],
        is_heavy: Callable[[Any], bool],
    ) -> None:
        self._router, self._outbox = router, router.outbox
        self._abort, self._on_sweep, self._is_heavy = abort, on_sweep, is_heavy
        self._pool = PriorityPool(2, "dllm-render")
        self._replies: dict[str, _Reply] = {}

    @property
    def open_requests(self) -> int:
        return len(self._replies)

    def adopt(
        self,
        request: Any,
        render: Callable[[Any], Arrays],
        key: str | None = None,
        *,
        is_forwarded: bool = False,
        trace: Trace | None = None,
    ) -> str:
        """Takes over the request's sender. Returns the id that its messages must carry."""
        reply = _Reply(request.get_response_sender(), render, key, is_forwarded, trace)
        request_id = self._router.new_id()
        self._router.add(request_id, partial(self._receive, reply))
        self._replies[request_id] = reply
        if is_forwarded:
            # Until a forwarded call's first response, it holds one of Triton's few threads.
            self._outbox.put(OutgoingMessage(request_id, "stream", None))
        return request_id

    def abort_by_key(self, key: str, request: Any) -> None:
        """`request` is the one that brought the key. It gets an empty answer."""
        for request_id, reply in self._replies.copy().items():
            if reply.key == key:
                reply.is_abandoned = True
                self._poll(request_id, reply)  # abandoned, so its sender is not touched
        self._outbox.put(OutgoingMessage(self.adopt(request, lambda _: {}), "result", None))

    def sweep(self) -> float:
        """Polls every sender. Returns the seconds until the next sweep."""
        for request_id, reply in self._replies.copy().items():
            self._poll(request_id, reply)
        try:
            self._on_sweep()
        except Exception:  # metrics need shared memory too
            logger.exception("could not report to Triton")
        gap = min(SWEEP_GAP_PER_SENDER_S * len(self._replies), MAX_SWEEP_GAP_S)
        return max(gap, MIN_SWEEP_GAP_S) if gap else IDLE_S

    def close(self) -> None:
        """Waits until every request has had its last response."""
        self._router.stop()
        self._router.thread.join()
        self._pool.close()

    def _receive(self, reply: _Reply, message: OutgoingMessage) -> bool:
        request_id = message.request_id
        if message.data is not RESUME:
            reply.unsent.append(message)
        while reply.unsent and not self._is_under_way(reply.unsent[0], reply):
            message, sending = reply.unsent.popleft(), reply.sending
            if sending.result() if sending else self._deliver(message, reply):
                del self._replies[request_id]
                return True
            reply.rendering = reply.sending = None
            # Triton notices a dropped HTTP connection only when it writes.
            self._poll(request_id, reply)
        return False

    def _is_under_way(self, message: OutgoingMessage, reply: _Reply) -> bool:
        """Renders and sends a heavy response on another thread: a send waits for Triton's JSON."""
        if not reply.rendering:
            if message.type == "error" or message.data is None or not self._is_heavy(message.data):
                return False
            reply.rendering = self._start_job(message, partial(reply.responses, message.data))
        if reply.is_abandoned:
            reply.rendering.cancel()
        if reply.rendering.done() and not reply.sending:
            reply.sending = self._start_job(message, partial(self._deliver, message, reply))
        return not (reply.sending and reply.sending.done())

    def _start_job(self, message: OutgoingMessage, work: Callable[[], T]) -> Future[T]:
        job = self._pool.submit(work)
        resume = OutgoingMessage(message.request_id, "stream", RESUME)
        job.add_done_callback(lambda _: self._outbox.put(resume))
        return job

    def _deliver(self, message: OutgoingMessage, reply: _Reply) -> bool:
        """True if that has ended the request."""
        request_id, is_final = message.request_id, message.type != "stream"
        rendering = reply.rendering
        try:
            if message.type == "error":
                _send(reply.sender, _error_response(message.data, reply), is_final)
            elif not (rendering and rendering.cancelled()):
                *ahead, last = rendering.result() if rendering else reply.responses(message.data)
                for tensors in ahead:
                    _send(reply.sender, pb_utils.InferenceResponse(tensors), False)
                _send(reply.sender, pb_utils.InferenceResponse(last), is_final)
            elif is_final:
                _send(reply.sender, _error_response(Cancelled(), reply), is_final)
        except Exception as error:
            logger.exception("could not send a response")
            is_final = True
            told = (
                error if isinstance(error, RequestError) else internal_error("sending a response")
            )
            message = OutgoingMessage(request_id, "error", told)
            try:
                _send(reply.sender, _error_response(told, reply), True)
                self._abort(request_id)
            except Exception:
                logger.exception("could not end the request either")
        if reply.trace:
            reply.trace.note(message)
        return is_final

    def _poll(self, request_id: str, reply: _Reply) -> None:
        try:
            if not reply.is_abandoned and not reply.sending:
                reply.is_abandoned = reply.sender.is_cancelled()
            if reply.is_abandoned and (now := time.monotonic()) >= reply.next_abort:
                reply.next_abort = now + ABORT_AGAIN_S
                self._abort(request_id)
                if rendering := reply.rendering:
                    rendering.cancel()
        except Exception:  # no shared memory, or no thread to do it on; it will be tried again
            logger.exception("could not poll or abort a request")


def _as_tensors(arrays: Arrays) -> list[Any]:
    tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items()]
    reserve_shared_memory(arrays, tensors)
    return tensors


def _send(sender: Any, response: Any, is_final: bool) -> None:
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_final else 0)


def _error_response(error: RequestError, reply: _Reply) -> Any:
    text = reply.trace.describe(error) if reply.trace else str(error)
    message = text.encode(errors="backslashreplace")
    if error.code == "INVALID_ARG" and TRITONS_OWN_FAULT.match(str(error)):
        message = b"refused: " + message  # a plugin's, which clients would take for Triton's fault
    if reply.is_forwarded:
        # Triton 2.51 loses an error that follows another response on its way to a calling model.
        failure = np.array([error.code.encode(), message], object)
        return pb_utils.InferenceResponse([pb_utils.Tensor(FAILURE_TENSOR, failure)])
    code = getattr(pb_utils.TritonError, error.code)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(message.decode(), code))
