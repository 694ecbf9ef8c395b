"""Turns Triton requests into inbox messages, without letting a costly one hold up the rest."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.quirks import take_traceparent
from dllm_backend.bridge.responder import Responder
from dllm_backend.errors import Cancelled, InvalidRequest, RequestError, queue_full
from dllm_backend.inputs.parameters import Urgency
from dllm_backend.logs import Trace
from dllm_backend.outputs.results import ResultWriter
from dllm_backend.request import IncomingMessage, OutgoingMessage, Output, PendingRequest, Request
from dllm_backend.scheduler.requests import Outbox, refusal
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
from dllm_backend.wire.outputs import Renderer
from dllm_client.protocol import limits
from dllm_client.protocol.keys import digest
from dllm_client.protocol.requests import ADMIN, is_lookup
from dllm_client.protocol.tracing import Tracer

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from dllm_backend.engine.admin import Admin
    from dllm_backend.inputs.builder import RequestBuilder

LARGE_BYTES = 16 << 10

Deliver = Callable[[IncomingMessage], None]


@dataclass(slots=True)
class _Call:
    """What is known of a Triton request so far. Its error needs some of that too."""

    arrival: float
    timeout_s: float
    own_id: str = ""
    span: "Span | None" = None
    call_key: str | None = None
    is_forwarded: bool = False
    in_parts: bool = False
    requested: RequestedOutputs = field(default_factory=RequestedOutputs)
    is_lookup: bool = False


class Intake:
    """Chooses where a request is built. The scheduler admits, ends and counts it.

    It never raises, since that would end every request of the same `execute` call. An error travels
    as its message's data. A lookup needs no pass, so its answer goes straight to the outbox.
    """

    def __init__(
        self,
        responder: Responder,
        outbox: Outbox,
        build: "RequestBuilder",
        settings: Settings,
        model: str,
        admin: "Admin",
    ) -> None:
        self._admin, self._admin_calls = admin, PriorityPool(1, "dllm-admin")
        self._responder, self._outbox, self._build_request = responder, outbox, build
        self._max_open_requests, self._model = settings.max_open_requests, model
        self._results = ResultWriter(build.tokenizer.token_bytes.bytes_of)
        self._keyring, self._secret = Keyring(), siblings_secret()
        self._tracer = Tracer.if_configured("dllm-triton")
        self._lookups: dict[str, Future[Any]] = {}  # those that are in a pool
        # A pool for each kind, so that none waits behind a slower kind.
        self._small, self._large, self._images = (
            PriorityPool(4, f"dllm-intake-{kind}") for kind in ("small", "large", "images")
        )

    def admit(self, request: Any, deliver: Deliver) -> None:
        call = _Call(arrival=time.monotonic(), timeout_s=request.timeout() / 1e6 or math.inf)
        data: Request | Output | RequestError | None
        try:
            data = self._read(request, call)
        except Exception as error:
            data = refusal(error)
        if data is None:
            return
        render = Renderer(call.requested, self._results, in_parts=call.in_parts)
        trace = Trace(self._model, call.own_id, call.span)
        request_id = self._responder.adopt(
            request, render, call.call_key, is_forwarded=call.is_forwarded, trace=trace
        )
        if call.is_lookup:
            self._answer_lookup(request_id, data)
        else:
            deliver(IncomingMessage(request_id, "new_request", data))

    def cancel_lookups(self, request_id: str | None = None) -> None:
        """That one, or else all."""
        for own in [request_id] if request_id else list(self._lookups):
            if job := self._lookups.get(own):
                job.cancel()

    def close(self) -> None:
        for pool in (self._small, self._large, self._images, self._admin_calls):
            pool.close()

    def flush_spans(self) -> None:
        """Once every request has ended."""
        if self._tracer:
            self._tracer.close()

    def _read(self, request: Any, call: _Call) -> Request | Output | None:
        """None for a request that only aborts another, and has been answered."""
        parameters = read_parameters(request)
        call.own_id = take_request_id(request, parameters)
        forwarded = take_forwarded(parameters, self._secret)
        call.is_forwarded = forwarded is not None
        api_key = self._keyring.take_key(parameters)
        call.call_key, abort_key = take_call_keys(parameters)
        if abort_key:
            self._responder.abort_by_key(abort_key, request)
            return None
        parent = take_traceparent(request, parameters)
        if self._tracer and parent:
            call.span = self._tracer.start("llm_request", parent)
        call.in_parts = isinstance(parameters.get(IN_PARTS), bool) and parameters.pop(IN_PARTS)
        tensors = read_tensors({tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        call.requested = read_requested_outputs(tensors, request.requested_output_names())
        if forwarded is not None:
            parameters = forwarded
            tensors["stream"] = False
        if api_key:
            tensors["caller"] = digest(api_key)
        parse = partial(parse_tensors, parameters=parameters, requested=call.requested)
        is_large = len(request.parameters()) + sum(map(size_of, tensors.values())) > LARGE_BYTES
        inputs = parse(_with_the_urgency(tensors) if is_large else tensors)
        if (asked := inputs["sampling_parameters"].get(ADMIN)) is not None:
            self._keyring.require_admin(api_key)
            call.is_lookup = True
            change = partial(self._admin.call, asked)
            return PendingRequest(lambda: self._admin_calls.submit(change))
        call.is_lookup = "tokenize_request" in tensors or is_lookup(inputs)
        if not (pool := self._choose_pool(tensors, inputs, is_large)):
            return self._build(inputs, call)
        urgency = _urgency(inputs)
        start = partial(pool.submit, lambda: self._build(parse(tensors), call), urgency.priority)
        timeout_s = min(call.timeout_s, urgency.timeout_s or math.inf)
        return PendingRequest(start, arrival=call.arrival, timeout_s=timeout_s)

    def _answer_lookup(self, request_id: str, data: Request | Output | RequestError) -> None:
        def finish(job: Future[Any]) -> None:
            del self._lookups[request_id]
            error = Cancelled() if job.cancelled() else job.exception()
            self._answer_lookup(request_id, refusal(error) if error else job.result())

        if isinstance(data, PendingRequest) and len(self._lookups) >= self._max_open_requests:
            data = queue_full(self._max_open_requests)
        if isinstance(data, PendingRequest):
            job = self._lookups[request_id] = data.start_building()
            job.add_done_callback(finish)
        else:
            is_answer = isinstance(data, Output)
            self._outbox.put(OutgoingMessage(request_id, "result" if is_answer else "error", data))

    def _choose_pool(
        self, tensors: Tensors, inputs: dict[str, Any], is_large: bool
    ) -> PriorityPool | None:
        """None for a request that is quick enough to build at once."""
        if may_hold_images(tensors):
            return self._images
        if is_large or self._build_request.identity.must_read_for(inputs["sampling_parameters"]):
            return self._large
        # Work on a request that may well be refused also waits for the scheduler's word.
        is_full = self._responder.open_requests >= self._max_open_requests
        return self._small if is_full or is_costly(inputs) else None

    def _build(self, inputs: dict[str, Any], call: _Call) -> Request | Output:
        try:
            built = self._build_request(inputs)
        except Exception:
            raise
        except BaseException as error:  # a library's panic, or a plugin's exit
            raise RuntimeError("building a request tried to end its thread") from error
        if (echoed := len(call.requested.echo) * len(built.samples)) > limits.ECHO_BYTES:
            raise InvalidRequest(
                f"text_input would be echoed in {echoed} bytes: at most {limits.ECHO_BYTES}; "
                "set exclude_input_in_output"
            )
        if isinstance(built, Output):
            return built
        timeout_s = min(built.timeout_s or math.inf, call.timeout_s)
        return replace(built, arrival=call.arrival, timeout_s=timeout_s)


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
