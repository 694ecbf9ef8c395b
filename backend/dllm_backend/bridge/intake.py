"""Turns Triton requests into inbox messages, without letting a costly one hold up the rest."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.inputs import (
    ABORT_KEY,
    CALL_KEY,
    CALLERS_PARAMETERS,
    Wishes,
    is_costly,
    read_parameters,
    read_request,
)
from dllm_backend.bridge.outputs import Renderer
from dllm_backend.bridge.responder import Responder
from dllm_backend.errors import (
    Cancelled,
    InvalidRequest,
    RequestError,
    deadline,
    internal_error,
    queue_full,
)
from dllm_backend.messages import IncomingMessage
from dllm_backend.request import Request
from dllm_backend.settings import Settings
from dllm_backend.text.parameters import Urgency
from dllm_backend.validation import parse_fields

if TYPE_CHECKING:
    from dllm_backend.text.builder import RequestBuilder

logger = logging.getLogger(__name__)

Deliver = Callable[[IncomingMessage], None]


@dataclass(frozen=True, slots=True)
class _Unbuilt:
    send: Callable[[Request | RequestError], None]
    arrival: float
    allowed_s: float


class Intake:
    """Never raises: that would end every request of the same `execute` call. A refusal travels
    as its message's data, so that the scheduler ends and counts every request.
    """

    def __init__(self, responder: Responder, build: "RequestBuilder", settings: Settings) -> None:
        self._responder, self._build_request = responder, build
        self._settings = settings
        self._unbuilt: dict[str, _Unbuilt] = {}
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
            if self._responder.admitted_requests >= self._settings.most_requests:
                raise queue_full(self._settings.most_requests)  # before any work is spent on it
            fields, wishes = read_request(request, parameters)
        except Exception as error:
            refusal, wishes = _refusal(error), Wishes()
        render = Renderer(wishes, self._spell)
        request_id = self._responder.adopt(
            request,
            render,
            parameters.get(CALL_KEY),
            is_admitted=not refusal,
            is_forwarded=CALLERS_PARAMETERS in parameters,
        )

        def send(data: Request | RequestError) -> None:
            deliver(IncomingMessage(request_id, "new_request", data))

        if refusal:
            send(refusal)
        elif is_costly(request, fields):
            allowed = min(timeout, _own_timeout(fields), self._settings.request_timeout)
            self._unbuilt[request_id] = _Unbuilt(send, arrival, allowed)
            self._slow_lane.submit(self._build_later, request_id, fields, arrival, timeout)
        else:
            send(self._build(fields, arrival, timeout))

    @property
    def backlog(self) -> int:
        return len(self._unbuilt)

    def sweep(self) -> None:
        """The scheduler can't end a request that it hasn't seen yet, so this does."""
        now = time.monotonic()
        for request_id, unbuilt in self._unbuilt.copy().items():
            if now > unbuilt.arrival + unbuilt.allowed_s:
                self._finish(request_id, deadline(unbuilt.allowed_s))
            elif self._responder.is_abandoned(request_id):
                self._finish(request_id, Cancelled())

    def close(self) -> None:
        self._slow_lane.shutdown()

    def _build_later(
        self, request_id: str, fields: dict[str, Any], arrival: float, timeout: float
    ) -> None:
        if request_id in self._unbuilt:
            self._finish(request_id, self._build(fields, arrival, timeout))

    def _finish(self, request_id: str, data: Request | RequestError) -> None:
        if unbuilt := self._unbuilt.pop(request_id, None):  # atomic, so only one thread sends
            unbuilt.send(data)

    def _build(
        self, fields: dict[str, Any], arrival: float, timeout: float
    ) -> Request | RequestError:
        try:
            built = self._build_request(fields)
        except Exception as error:
            return _refusal(error)
        return replace(built, arrival=arrival, timeout_s=min(built.timeout_s or math.inf, timeout))


def _own_timeout(fields: dict[str, Any]) -> float:
    try:
        given = {"timeout_s": fields["sampling_parameters"].get("timeout_s")}
        return parse_fields(Urgency, given, "parameter").timeout_s or math.inf
    except ValueError:
        return math.inf  # building it will say what is wrong


def _refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValueError):
        return InvalidRequest(str(error))
    logger.error("could not read a request", exc_info=error)
    return internal_error("reading the request")
