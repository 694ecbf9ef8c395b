"""Failures in the shape of the API that was called."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Scope

from dllm_client.offload import HEAVY_BYTES, json_parts
from dllm_client.protocol import errors

REQUEST_ID_KEY = "dllm.request_id"  # in the ASGI scope
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(errors.DllmError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if errors.code_of(error) == errors.UNAUTHORIZED:  # Triton has a key that the gateway lacks
            return cls(401, "invalid_api_key", "Triton demands a key; give the gateway the same")
        if errors.code_of(error) == errors.TOO_LONG:
            return cls(400, errors.TOO_LONG, str(error).removeprefix(f"{errors.TOO_LONG}: "))
        if isinstance(error, errors.InvalidRequest):
            return cls(400, "invalid_request", str(error))
        if isinstance(error, errors.Unavailable):
            status = 429 if error.reason == "queue_full" else 503
            return cls(status, error.reason or "unavailable", str(error))
        message = str(error) if isinstance(error, errors.DllmError) else "internal error"
        return cls(500, "internal", message)

    def openai_body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        otherwise = "invalid_request_error" if self.status < 500 else "api_error"
        # Its clients look for these words.
        lead = "prompt is too long: " if self.code == errors.TOO_LONG else ""
        error = {"type": ANTHROPIC_KINDS.get(self.status, otherwise), "message": f"{lead}{self}"}
        return {"type": "error", "error": error}

    def response(self, scope: Scope) -> Response:
        is_anthropic = scope["path"].startswith(ANTHROPIC_PATH)
        body = self.anthropic_body() if is_anthropic else self.openai_body()
        body["request_id"] = scope[REQUEST_ID_KEY]
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
        }
        return json_response(body, self.status, headers.get(self.status))


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None, *, depth: int = 0
) -> Response:
    """In ASCII, so that half a surrogate pair that a request sent can be sent back."""
    pieces = [bytearray()]
    for part in json_parts(body, depth):
        if len(pieces[-1]) > HEAVY_BYTES:
            pieces.append(bytearray())
        pieces[-1] += part.encode()
    if len(pieces) == 1:
        return Response(bytes(pieces[0]), status, headers, "application/json")
    length = {"content-length": str(sum(map(len, pieces)))}
    headers = (headers or {}) | length
    return StreamingResponse(_one_by_one(pieces), status, headers, "application/json")


async def _one_by_one(pieces: list[bytearray]) -> AsyncIterator[bytes]:
    """Written at once, a large body would be copied while every stream waits."""
    for piece in pieces:
        yield bytes(piece)
        await asyncio.sleep(0)
