"""Turns Triton requests into inbox messages, without letting a costly one hold up the rest."""

import json
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.inputs import ABORT_KEY, CALL_KEY, is_costly, read_request
from dllm_backend.bridge.outputs import Renderer
from dllm_backend.bridge.responder import Responder
from dllm_backend.errors import Cancelled, InvalidRequest, RequestError, internal_error, queue_full
from dllm_backend.messages import IncomingMessage
from dllm_backend.request import Request

if TYPE_CHECKING:
    from dllm_backend.text.builder import RequestBuilder

logger = logging.getLogger(__name__)

Deliver = Callable[[IncomingMessage], None]


class Intake:
    """Never raises: that would end every request of the same `execute` call. A refusal travels
    as its message's data, so that the scheduler ends and counts every request.
    """

    def __init__(self, responder: Responder, build: "RequestBuilder", most_requests: int) -> None:
        self._responder, self._build_request = responder, build
        self._most_requests = most_requests
        self._slow_lane = ThreadPoolExecutor(4, "dllm-intake")

    def admit(self, request: Any, deliver: Deliver) -> None:
        arrival, parameters = time.monotonic(), json.loads(request.parameters() or "{}")
        if ABORT_KEY in parameters:
            self._responder.abort_by_key(parameters[ABORT_KEY], request)
            return
        is_full = self._responder.admitted_requests >= self._most_requests
        renderer = Renderer(self._build_request.tokenizer.decode)
        request_id = self._responder.adopt(request, renderer, parameters.get(CALL_KEY), not is_full)
        timeout = request.timeout() / 1e6 or math.inf

        def build(fields: dict[str, Any]) -> Request:
            if self._responder.is_abandoned(request_id):
                raise Cancelled()
            built = self._build_request(fields)
            timeout_s = min(built.timeout_s or math.inf, timeout)
            return replace(built, arrival=arrival, timeout_s=timeout_s)

        def send(data: Request | RequestError) -> None:
            deliver(IncomingMessage(request_id, "new_request", data))

        if is_full:
            send(queue_full(self._most_requests))  # before any work is spent on it
            return
        try:
            fields, renderer.wishes = read_request(request, parameters)
        except Exception as error:
            send(_refusal(error))
            return

        def finish() -> None:
            try:
                send(build(fields))
            except Exception as error:
                send(_refusal(error))

        if is_costly(request, fields):
            self._slow_lane.submit(finish)
        else:
            finish()

    def close(self) -> None:
        self._slow_lane.shutdown()


def _refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValueError):
        return InvalidRequest(str(error))
    logger.error("could not read a request", exc_info=error)
    return internal_error("reading the request")
