"""Turns Triton requests into inbox messages, without letting a costly one hold up the rest."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.responder import Responder
from dllm_backend.errors import InvalidRequest, RequestError
from dllm_backend.inputs.parameters import Urgency
from dllm_backend.logs import Trace
from dllm_backend.messages import IncomingMessage
from dllm_backend.request import PendingRequest, Request
from dllm_backend.scheduler.requests import refusal
from dllm_backend.settings import Settings
from dllm_backend.thread_pool import PriorityPool
from dllm_backend.validation import parse_fields
from dllm_backend.wire.credentials import Keyring, siblings_secret, take_call_keys
from dllm_backend.wire.inputs import (
    IN_PARTS,
    RequestedOutputs,
    Tensors,
    is_costly,
    may_hold_images,
    parse_tensors,
    read_parameters,
    read_requested_outputs,
    read_tensors,
    size_of,
    take_forwarded,
    take_request_id,
)
from dllm_backend.wire.outputs import Renderer, TokenJson
from dllm_client.protocol import limits
from dllm_client.protocol.keys import digest

if TYPE_CHECKING:
    from dllm_backend.inputs.builder import RequestBuilder

LARGE_BYTES = 16 << 10

Deliver = Callable[[IncomingMessage], None]
MessageData = Request | PendingRequest | RequestError


class Intake:
    """Chooses only where a request is built. The scheduler admits, ends and counts every one.

    It never raises: that would end every request of the same `execute` call. So an error travels
    as its message's data.
    """

    def __init__(
        self, responder: Responder, build: "RequestBuilder", settings: Settings, model: str
    ) -> None:
        self._model = model
        self._responder, self._build_request = responder, build
        self._max_open_requests = settings.max_open_requests
        self._tokens = TokenJson(build.tokenizer.token_bytes.bytes_of)
        self._keyring, self._secret = Keyring(), siblings_secret()
        # A lane for each kind, so that none waits behind a slower kind.
        self._small, self._large, self._images = (
            PriorityPool(4, f"dllm-intake-{kind}") for kind in ("small", "large", "images")
        )

    def admit(self, request: Any, deliver: Deliver) -> None:
        arrival, timeout = time.monotonic(), request.timeout() / 1e6 or math.inf
        wishes, own_id, call_key, forwarded, in_parts = RequestedOutputs(), "", None, None, False
        data: MessageData
        try:
            parameters = read_parameters(request)
            own_id = take_request_id(request, parameters)
            forwarded = take_forwarded(parameters, self._secret)
            api_key = self._keyring.take_key(parameters)
            call_key, abort_key = take_call_keys(parameters)
            if abort_key:
                self._responder.abort_by_key(abort_key, request)
                return
            in_parts = isinstance(parameters.get(IN_PARTS), bool) and parameters.pop(IN_PARTS)
            arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            wishes = read_requested_outputs(tensors := read_tensors(arrays))
            if forwarded is not None:
                parameters, tensors["stream"] = forwarded, False
            if api_key:
                tensors["caller"] = digest(api_key)
            parse = partial(parse_tensors, parameters=parameters, wishes=wishes)
            build = partial(self._build, wishes=wishes, arrival=arrival, timeout=timeout)
            is_large = len(request.parameters()) + sum(map(size_of, tensors.values())) > LARGE_BYTES
            fields = parse(_with_the_urgency(tensors) if is_large else tensors)
            if lane := self._choose_lane(tensors, fields, is_large):
                urgency = _urgency(fields)
                start = partial(lane.submit, lambda: build(parse(tensors)), urgency.priority)
                data = PendingRequest(start, arrival, min(timeout, urgency.timeout_s or math.inf))
            else:
                data = build(fields)
        except Exception as error:
            data = refusal(error)
        request_id = self._responder.adopt(
            request,
            Renderer(wishes, self._tokens, in_parts=in_parts),
            call_key,
            is_forwarded=forwarded is not None,
            trace=Trace(self._model, own_id),
        )
        deliver(IncomingMessage(request_id, "new_request", data))

    def close(self) -> None:
        for lane in (self._small, self._large, self._images):
            lane.close()

    def _choose_lane(
        self, tensors: Tensors, fields: dict[str, Any], is_large: bool
    ) -> PriorityPool | None:
        """None for a request that is quick enough to build at once."""
        if may_hold_images(tensors):
            return self._images
        if is_large or self._build_request.identity.must_read_for(fields["sampling_parameters"]):
            return self._large
        # Work on a request that may well be refused also waits for the scheduler's word.
        is_full = self._responder.open_requests >= self._max_open_requests
        return self._small if is_full or is_costly(fields) else None

    def _build(
        self, fields: dict[str, Any], wishes: RequestedOutputs, arrival: float, timeout: float
    ) -> Request:
        try:
            built = self._build_request(fields)
        except Exception:
            raise
        except BaseException as error:  # a library's panic, or a plugin's exit
            raise RuntimeError("building a request tried to end its thread") from error
        if (echoed := len(wishes.echo) * len(built.samples)) > limits.ECHO_BYTES:
            raise InvalidRequest(
                f"text_input would be echoed in {echoed} bytes: at most {limits.ECHO_BYTES}; "
                "set exclude_input_in_output"
            )
        return replace(built, arrival=arrival, timeout_s=min(built.timeout_s or math.inf, timeout))


def _with_the_urgency(tensors: Tensors) -> Tensors:
    """As much of a large request as is worth parsing at once."""
    given = tensors.get("sampling_parameters", b"")
    return {"sampling_parameters": given} if len(given) <= LARGE_BYTES else {}


def _urgency(fields: dict[str, Any]) -> Urgency:
    given = {name: fields["sampling_parameters"].get(name) for name in ("priority", "timeout_s")}
    try:
        return parse_fields(Urgency, given, "parameter")
    except InvalidRequest:
        return Urgency()  # building it will say what is wrong
