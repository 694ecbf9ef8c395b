"""The body of `dllm_sync`: a thread for each call, which waits for the decoupled model."""

import contextlib
import json
import logging
import queue
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from dllm_backend.bridge.quirks import KeptResponses, prepare_process, take_traceparent
from dllm_backend.bridge.responder import FAILURE_TENSOR, Responder
from dllm_backend.control import Control
from dllm_backend.engine.engine import Router
from dllm_backend.errors import RequestError, Unavailable, internal_error
from dllm_backend.repository import forwarding_target
from dllm_backend.request import OutgoingMessage
from dllm_backend.wire import credentials
from dllm_backend.wire.inputs import (
    CALLERS_PARAMETERS,
    FORWARDERS_SECRET,
    ID_HEADER,
    read_parameters,
    take_request_id,
)
from dllm_backend.wire.outputs import Arrays
from dllm_client.protocol.keys import KEY_PARAMETER
from dllm_client.protocol.tracing import TRACE_HEADER

logger = logging.getLogger(__name__)

HEAVY_BYTES = 1 << 20


class Forwarder:
    def __init__(self, args: dict[str, str]) -> None:
        prepare_process()
        target = json.loads(args["model_config"])["parameters"]["target"]["string_value"]
        self._target = forwarding_target(Path(args["model_repository"]), target)
        self._control = Control.of_this_process()
        self._control.drained.send()  # its calls are the target's to drain
        self._outbox: queue.SimpleQueue[OutgoingMessage] = queue.SimpleQueue()
        # The target's queue limit bounds these threads: past it, calls return at once.
        self._threads = ThreadPoolExecutor(sys.maxsize, "dllm-sync")
        self._kept = KeptResponses()
        self._keyring, self._secret = credentials.Keyring(), credentials.siblings_secret()
        # The latest caller's. Any valid key lets an abort in.
        self._credentials: dict[str, str] = {}
        self._call_prefix = secrets.token_hex(16)
        router = Router(self._outbox)
        self._responder = Responder(router, self._abort, self._keep_house, _is_heavy)
        router.start(self._responder.sweep)

    def forward(self, request: Any) -> None:
        try:
            own = read_parameters(request)
            request_id = take_request_id(request, own)
            traceparent = take_traceparent(request, own)
            api_key = self._keyring.take_key(own)
            call_key, abort_key = credentials.take_call_keys(own)
        except RequestError as error:
            self._outbox.put(OutgoingMessage(self._responder.adopt(request, dict), "error", error))
            return
        if abort_key:
            self._responder.abort_by_key(abort_key, request)
            return
        self._credentials = {KEY_PARAMETER: api_key} if api_key else {}
        call = self._responder.adopt(request, render=dict, key=call_key)
        parameters = self._credentials | {
            credentials.CALL_KEY: self._call_prefix + call,
            ID_HEADER: request_id,
            CALLERS_PARAMETERS: json.dumps(own),
            FORWARDERS_SECRET: self._secret,
            TRACE_HEADER: traceparent or "",
        }
        # With no thread to be had, the call stays queued for the next that falls free.
        with contextlib.suppress(RuntimeError):
            self._threads.submit(
                self._answer, call, request.inputs(), parameters, request.timeout()
            )

    def close(self) -> None:
        self._threads.shutdown()
        self._responder.close()
        self._kept.release_all()
        self._control.close()

    def _keep_house(self) -> None:
        self._control.heartbeat.renew()
        self._kept.release_old()

    def _answer(
        self, call: str, inputs: list[Any], parameters: dict[str, str], timeout: int
    ) -> None:
        try:
            message = OutgoingMessage(call, "result", self._call(inputs, parameters, timeout))
        except RequestError as error:
            message = OutgoingMessage(call, "error", error)
        except Exception:
            logger.exception("could not forward a call")
            message = OutgoingMessage(call, "error", internal_error("forwarding the call"))
        self._outbox.put(message)

    def _abort(self, call: str) -> None:
        # In Triton 2.51 a call can't be cancelled, so the abort travels as a second request.
        parameters = {credentials.ABORT_KEY: self._call_prefix + call, **self._credentials}
        self._threads.submit(self._call, [], parameters)

    def _call(self, inputs: list[Any], parameters: dict[str, str], timeout: int = 0) -> Arrays:
        """The tensors of the target's last response."""
        try:
            request = pb_utils.InferenceRequest(
                model_name=self._target,
                inputs=inputs,
                requested_output_names=[],
                parameters=parameters,
                timeout=timeout,
            )
            responses = list(request.exec(decoupled=True))
        except Exception as error:
            raise Unavailable("engine_down", f"{self._target} can't be reached: {error}") from None
        self._kept.add(responses)
        arrays: dict[str, Any] = {}
        for response in responses:
            if response.has_error():
                reason = response.error().message()
                raise Unavailable("engine_down", f"{self._target} can't be reached: {reason}")
            arrays |= _arrays_of(response)
        if arrays.keys() == {FAILURE_TENSOR}:
            code, message = (text.decode() for text in arrays[FAILURE_TENSOR])
            failure = RequestError(message)
            failure.code = code
            raise failure
        return arrays


def _arrays_of(response: Any) -> Arrays:
    return {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}


def _is_heavy(arrays: Arrays) -> bool:
    texts = (text for array in arrays.values() if array.dtype == object for text in array.flat)
    return sum(map(len, texts)) > HEAVY_BYTES
