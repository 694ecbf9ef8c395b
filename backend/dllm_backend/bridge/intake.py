"""Turns Triton requests into inbox messages, without letting a costly one hold up the rest."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.inputs import (
    ABORT_KEY,
    CALL_KEY,
    Wishes,
    is_costly,
    read_parameters,
    read_request,
)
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
        self._spell = cache(lambda token: build.tokenizer.decode([token]))
        self._slow_lane = ThreadPoolExecutor(4, "dllm-intake")

    def admit(self, request: Any, deliver: Deliver) -> None:
        arrival, timeout = time.monotonic(), request.timeout() / 1e6 or math.inf
        parameters, refusal = {}, None
        try:
            parameters = read_parameters(request)
            if ABORT_KEY in parameters:
                self._responder.abort_by_key(parameters[ABORT_KEY], request)
                return
            if self._responder.admitted_requests >= self._most_requests:
                raise queue_full(self._most_requests)  # before any work is spent on it
            fields, wishes = read_request(request, parameters)
        except Exception as error:
            refusal, wishes = _refusal(error), Wishes()
        render = Renderer(wishes, self._spell)
        request_id = self._responder.adopt(request, render, parameters.get(CALL_KEY), not refusal)

        def finish() -> None:
            data = refusal or self._build(request_id, fields, arrival, timeout)
            deliver(IncomingMessage(request_id, "new_request", data))

        if not refusal and is_costly(request, fields):
            self._slow_lane.submit(finish)
        else:
            finish()

    def close(self) -> None:
        self._slow_lane.shutdown()

    def _build(
        self, request_id: str, fields: dict[str, Any], arrival: float, timeout: float
    ) -> Request | RequestError:
        if self._responder.is_abandoned(request_id):
            return Cancelled()
        try:
            built = self._build_request(fields)
        except Exception as error:
            return _refusal(error)
        return replace(built, arrival=arrival, timeout_s=min(built.timeout_s or math.inf, timeout))


def _refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValueError):
        return InvalidRequest(str(error))
    logger.error("could not read a request", exc_info=error)
    return internal_error("reading the request")
