"""The one thread that touches response senders: it sends, and it polls for cancellation."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton_python_backend_utils as pb_utils

from dllm_backend.errors import RequestError, internal_error
from dllm_backend.messages import OutgoingMessage

logger = logging.getLogger(__name__)

IDLE_S = 0.25
# A poll blocks for about 0.04 ms, so sweeps are spaced to take a tenth of the time at most.
LEAST_SWEEP_GAP_S, SWEEP_GAP_PER_SENDER_S = 0.01, 0.0004


@dataclass(slots=True)
class _Reply:
    sender: Any
    render: Callable[[Any], list[Any]]
    aborted: bool = False


class Responder:
    """Each sender gets exactly one FINAL, and is forgotten with it: Triton then frees it."""

    def __init__(
        self,
        outbox: queue.Queue[OutgoingMessage],
        abort: Callable[[str], None],
        on_sweep: Callable[[], None] = lambda: None,
    ) -> None:
        self._outbox = outbox
        self._abort = abort
        self._on_sweep = on_sweep
        self._replies: dict[str, _Reply] = {}
        self._ids = itertools.count()  # clients' own ids may be empty or repeated
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="dllm-responder", daemon=True)

    @property
    def open_requests(self) -> int:
        return len(self._replies)

    def start(self) -> None:
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def adopt(self, request: Any, render: Callable[[Any], list[Any]]) -> str:
        """Takes over the request's sender. Returns the id that its messages must carry."""
        request_id = str(next(self._ids))
        self._replies[request_id] = _Reply(request.get_response_sender(), render)
        return request_id

    def fail_all(self, error: RequestError) -> None:
        for request_id in self._replies.copy():
            self._outbox.put(OutgoingMessage(request_id, "error", error))

    def close(self) -> None:
        self._closing = True
        self._thread.join()

    def _run(self) -> None:
        next_sweep = 0.0
        while not (self._closing and self._outbox.empty()):
            gap = max(LEAST_SWEEP_GAP_S, SWEEP_GAP_PER_SENDER_S * len(self._replies))
            with contextlib.suppress(queue.Empty):
                self._deliver(self._outbox.get(timeout=gap if self._replies else IDLE_S))
            if time.monotonic() >= next_sweep:
                for request_id, reply in self._replies.copy().items():
                    self._poll(request_id, reply)
                self._on_sweep()
                next_sweep = time.monotonic() + gap

    def _deliver(self, message: OutgoingMessage) -> None:
        reply = self._replies.get(message.request_id)
        if reply is None:
            return  # it has had its FINAL, from `fail_all` or the fallback below
        is_final = message.type != "stream"
        try:
            if message.type == "error":
                response = _error_response(message.data)
            else:
                response = pb_utils.InferenceResponse(reply.render(message.data))
            _send(reply.sender, response, is_final)
        except Exception:
            logger.exception("could not send a response")
            is_final = True
            self._abort(message.request_id)
            try:
                _send(reply.sender, _error_response(internal_error("sending a response")), True)
            except Exception:
                logger.exception("could not send the error either")
        if is_final:
            del self._replies[message.request_id]
        else:
            # Triton notices a dropped HTTP connection only when it writes.
            self._poll(message.request_id, reply)

    def _poll(self, request_id: str, reply: _Reply) -> None:
        if not reply.aborted and reply.sender.is_cancelled():
            reply.aborted = True
            self._abort(request_id)


def _send(sender: Any, response: Any, is_final: bool) -> None:
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_final else 0)


def _error_response(error: RequestError) -> Any:
    code = getattr(pb_utils.TritonError, error.code)
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
