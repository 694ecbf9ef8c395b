"""Failures in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from dllm_client._errors import DllmError, InvalidRequest, Unavailable


class ApiError(DllmError):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InvalidRequest):
            return cls(400, "invalid_request", str(error))
        if isinstance(error, Unavailable):
            status = 429 if error.reason == "queue_full" else 503
            return cls(status, error.reason or "unavailable", str(error))
        return cls(
            500, "internal", str(error) if isinstance(error, DllmError) else "internal error"
        )

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))
