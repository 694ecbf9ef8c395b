"""gRPC, on tritonclient. Each request has its own stream, because a cancel ends a whole stream."""

import queue
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc as triton
import tritonclient.grpc.aio as async_triton
from tritonclient.utils import InferenceServerException

from dllm_client._errors import (
    Cancelled,
    ConnectionFailed,
    DllmError,
    InvalidRequest,
    ServerError,
    error_for,
)
from dllm_client._wire import READY_TIMEOUT_S, Inputs, Outputs

# The header `triton_grpc_error` would give errors a status, but it can crash Triton 2.51.
ERRORS: dict[str | None, type[DllmError]] = {
    None: InvalidRequest,  # on a stream, unless its text says otherwise
    "StatusCode.INVALID_ARGUMENT": InvalidRequest,
    "StatusCode.NOT_FOUND": InvalidRequest,
    "StatusCode.UNAVAILABLE": ConnectionFailed,
    "StatusCode.CANCELLED": Cancelled,
}


class GrpcTransport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._address, self._model, self._tls = address, model, tls
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._idle: list[Any] = []  # a blocking tritonclient can have one stream at a time

    def send(self, inputs: Inputs) -> Generator[Outputs]:
        client = self._take_client()
        events: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        client.start_stream(
            lambda result, error: events.put((result, error)), headers=self._headers
        )
        is_final = False
        try:
            client.async_stream_infer(self._model, _tensors(inputs))
            while not is_final:
                result, error = events.get()
                is_final = _is_final(result, error)
                yield _read(result, error, self._address)
        except InferenceServerException as error:  # the stream broke before the request was sent
            raise _translate(events.get()[1] or error, self._address) from None
        finally:
            client.stop_stream(cancel_requests=not is_final)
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
            return triton.InferenceServerClient(self._address, ssl=self._tls)


class AsyncGrpcTransport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._address, self._model, self._tls = address, model, tls
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._client: Any = None  # made on first use, inside the caller's event loop

    async def send(self, inputs: Inputs) -> AsyncGenerator[Outputs]:
        async def one_request() -> AsyncIterator[dict[str, Any]]:
            yield {"model_name": self._model, "inputs": _tensors(inputs)}

        responses = self._connected().stream_infer(one_request(), headers=self._headers)
        try:
            async for result, error in responses:
                if _is_final(result, error):
                    await anext(responses, None)  # lets the stream end, with nothing to cancel
                    yield _read(result, error, self._address)
                    return
                yield _read(result, error, self._address)
        except InferenceServerException as error:
            raise _translate(error, self._address) from None
        except grpc.RpcError as error:
            raise _translate(
                InferenceServerException(error.details(), str(error.code())), self._address
            ) from None
        finally:
            responses.cancel()

    async def is_ready(self) -> bool:
        try:
            client = self._connected()
            return bool(
                await client.is_model_ready(self._model, "", self._headers, READY_TIMEOUT_S)
            )
        except InferenceServerException:
            return False

    def _connected(self) -> Any:
        if self._client is None:
            self._client = async_triton.InferenceServerClient(self._address, ssl=self._tls)
        return self._client

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()
            self._client = None


def _tensors(inputs: Inputs) -> list[Any]:
    tensors = []
    for name, value in inputs.items():
        if isinstance(value, str):
            array, kind = np.array([value.encode()], object), "BYTES"
        elif isinstance(value, bool):
            array, kind = np.array([value]), "BOOL"
        else:
            array, kind = np.array(value, np.int32), "INT32"
        tensors.append(triton.InferInput(name, array.shape, kind).set_data_from_numpy(array))
    return tensors


def _is_final(result: Any, error: Any) -> bool:
    return bool(error or result.get_response().parameters["triton_final_response"].bool_param)


def _read(result: Any, error: Any, address: str) -> Outputs:
    if error:
        raise _translate(error, address)
    response = result.get_response()
    outputs = {}
    for output in response.outputs:
        values = result.as_numpy(output.name).tolist()
        outputs[output.name] = (
            [v.decode() for v in values] if output.datatype == "BYTES" else values
        )
    return outputs


def _translate(error: Any, address: str) -> DllmError:
    translated = error_for(error.message(), ERRORS.get(error.status(), ServerError))
    if isinstance(translated, ConnectionFailed):
        return ConnectionFailed(f"no connection to grpc://{address}: {translated}")
    return translated
