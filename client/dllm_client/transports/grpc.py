"""gRPC, on tritonclient. Each request has its own stream, because a cancel ends a whole stream.

Triton 2.51 can hang or crash when a stream's cancel meets a response. So a caller that leaves
sends an abort down the stream and lets it end. It is cancelled only if it does not.
"""

import asyncio
import queue
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from functools import partial
from typing import Any

import grpc
import tritonclient.grpc as triton
import tritonclient.grpc.aio as async_triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from dllm_client.protocol import errors
from dllm_client.protocol.keys import KEY_PARAMETER
from dllm_client.protocol.tensors import (
    READY_TIMEOUT_S,
    REQUEST_ID,
    Body,
    Outputs,
    as_arrays,
    as_values,
    headers_of,
)
from dllm_client.transports.address import is_local

ABORT_PATIENCE_S = 2.0
# The header `triton_grpc_error` would give errors a status, but it ends a stream as a cancel does.
ERRORS: dict[str | None, type[errors.DllmError]] = {
    None: errors.InvalidRequest,  # on a stream, unless its text says otherwise
    "StatusCode.INVALID_ARGUMENT": errors.InvalidRequest,
    "StatusCode.NOT_FOUND": errors.InvalidRequest,
    "StatusCode.UNAVAILABLE": errors.ConnectionFailed,
    "StatusCode.CANCELLED": errors.Cancelled,
}
# These replace tritonclient's own. gRPC would wait up to two minutes before it tried again to
# reach a server that has been away, and 30 s before it looked up its address again.
CHANNEL = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 250,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
}

Event = tuple[Any, Any]  # a result or an error, as tritonclient gives them


class Transport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._address, self._model, self._tls = address, model, tls
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._idle: list[Any] = []  # a blocking tritonclient can have one stream at a time

    def send(self, body: Body) -> Generator[Outputs]:
        request, abort = _request_and_abort(self._model, body)
        client = self._take_client()
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        client.start_stream(
            lambda result, error: events.put((result, error)), headers=self._headers
        )
        is_final = False
        try:
            client.async_stream_infer(**request)
            while not is_final:
                result, error = events.get()
                is_final = _is_final(result, error)
                yield _read(result, error, self._address)
        except InferenceServerException as error:  # the stream broke before the request was sent
            raise _translate(events.get()[1] or error, self._address) from None
        finally:
            client.stop_stream(cancel_requests=not (is_final or _abort(client, abort, events)))
            self._idle.append(client)

    def is_ready(self) -> bool:
        client = self._take_client()
        try:
            return bool(client.is_model_ready(self._model, "", self._headers, READY_TIMEOUT_S))
        except InferenceServerException:
            return False
        finally:
            self._idle.append(client)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take_client(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return triton.InferenceServerClient(self._address, **_options(self._address, self._tls))


class AsyncTransport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._address, self._model, self._tls = address, model, tls
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._client: Any = None  # made on first use, inside the caller's event loop
        self._calls: set[_AsyncCall] = set()

    async def send(self, body: Body) -> AsyncGenerator[Outputs]:
        request, abort = _request_and_abort(self._model, body)
        if "return_prompt_logprobs" in body:  # gRPC stops the event loop to read a message
            request["parameters"]["prompt_logprobs_in_parts"] = True
        call = _AsyncCall(self._connected(), self._headers | headers_of(body), request, abort)
        self._calls.add(call)
        call.reader.add_done_callback(lambda _: self._calls.discard(call))
        try:
            is_final, scores = False, list[str]()
            while not is_final:
                result, error = await call.events.get()
                is_final = _is_final(result, error)
                outputs = _read(result, error, self._address)
                scores += outputs.pop("prompt_logprobs", ())
                if outputs or not scores:  # else it is a part that has gone ahead of its response
                    yield outputs | {"prompt_logprobs": scores}
                    scores = []
        finally:
            call.end(abort=True)

    async def is_ready(self) -> bool:
        try:
            client = self._connected()
            asked = client.is_model_ready(self._model, "", self._headers, READY_TIMEOUT_S)
            return bool(await asked)
        except InferenceServerException:
            return False

    async def index(self, credentials: dict[str, str]) -> list[dict[str, Any]]:
        headers = {f"triton-grpc-protocol-{name}": value for name, value in credentials.items()}
        return list((await self._ask("get_model_repository_index", headers)).get("models", ()))

    async def config(self, model: str) -> dict[str, Any]:
        return dict((await self._ask("get_model_config", {}, model))["config"])

    async def _ask(self, method: str, headers: dict[str, str], *arguments: str) -> Any:
        try:
            call = partial(getattr(self._connected(), method), headers=self._headers | headers)
            return await call(*arguments, as_json=True, client_timeout=READY_TIMEOUT_S)
        except InferenceServerException as error:
            raise _translate(error, self._address) from None

    def _connected(self) -> Any:
        if self._client is None:
            options = _options(self._address, self._tls)
            self._client = async_triton.InferenceServerClient(self._address, **options)
        return self._client

    async def close(self) -> None:
        for call in self._calls:
            call.end(abort=True)
        await asyncio.gather(*(call.reader for call in self._calls), return_exceptions=True)
        if self._client is not None:
            await self._client.close()
            self._client = None


class _AsyncCall:
    """A stream, read by a task of its own: gRPC cancels a stream whose reader is cancelled."""

    def __init__(
        self, client: Any, headers: dict[str, str], request: dict[str, Any], abort: dict[str, Any]
    ) -> None:
        self.events: asyncio.Queue[Event] = asyncio.Queue()
        self._must_abort: asyncio.Future[bool] = asyncio.Future()

        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield request
            if await self._must_abort:
                yield abort

        responses = client.stream_infer(requests(), headers=headers)
        self.reader = asyncio.create_task(self._read(responses))

    def end(self, *, abort: bool) -> None:
        """Closes our side of the stream. Only the first call counts."""
        if not self._must_abort.done():
            self._must_abort.set_result(abort)
            timer = self.reader.get_loop().call_later(ABORT_PATIENCE_S, self.reader.cancel)
            self.reader.add_done_callback(lambda _: timer.cancel())

    async def _read(self, responses: Any) -> None:
        # Follows every other event, so that no caller can wait for ever.
        last = InferenceServerException("the stream closed early", "StatusCode.CANCELLED")
        try:
            async for event in responses:
                if not self._must_abort.done():  # or it may be the abort's own answer
                    self.events.put_nowait(event)
                if _is_final(*event):
                    self.end(abort=False)
        except InferenceServerException as error:
            last = error
        except grpc.RpcError as error:
            last = InferenceServerException(error.details(), str(error.code()))
        finally:
            responses.cancel()
            self.events.put_nowait((None, last))
            self.end(abort=False)


def _options(address: str, tls: bool) -> dict[str, Any]:
    no_proxy = {"grpc.enable_http_proxy": 0} if is_local(address) else {}
    return {"ssl": tls, "channel_args": list((CHANNEL | no_proxy).items())}


def _request_and_abort(model: str, body: Body) -> tuple[dict[str, Any], dict[str, Any]]:
    key = secrets.token_hex(16)
    api_key = {KEY_PARAMETER: body[KEY_PARAMETER]} if KEY_PARAMETER in body else {}
    request = {"model_name": model, "request_id": body.get(REQUEST_ID, "")}
    request |= {"inputs": _tensors(body), "parameters": {"call_key": key, **api_key}}
    abort = {"model_name": model, "inputs": [], "parameters": {"abort_call_key": key, **api_key}}
    return request, abort


def _abort(client: Any, abort: dict[str, Any], events: queue.SimpleQueue[Event]) -> bool:
    """Whether both the open request and its abort have had their last response in time."""
    give_up_at, unanswered = time.monotonic() + ABORT_PATIENCE_S, 2
    try:
        client.async_stream_infer(**abort)
        while unanswered:
            unanswered -= _is_final(*events.get(timeout=max(0, give_up_at - time.monotonic())))
    except (InferenceServerException, queue.Empty):
        return False
    return True


def _tensors(body: Body) -> list[Any]:
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in as_arrays(body).items()
    ]


def _is_final(result: Any, error: Any) -> bool:
    return bool(error or result.get_response().parameters["triton_final_response"].bool_param)


def _read(result: Any, error: Any, address: str) -> Outputs:
    if error:
        raise _translate(error, address)
    return {own.name: as_values(result.as_numpy(own.name)) for own in result.get_response().outputs}


def _translate(error: Any, address: str) -> errors.DllmError:
    kind = ERRORS.get(error.status(), errors.ServerError)
    if error.message().startswith("This protocol is restricted"):  # its status is UNAVAILABLE
        kind = errors.InvalidRequest
    translated = errors.error_for(error.message(), kind, is_vague=error.status() is None)
    if isinstance(translated, errors.ConnectionFailed):
        return errors.ConnectionFailed(f"no connection to grpc://{address}: {translated}")
    return translated
