"""What stands before every route: its id, the key, the cap on bodies, and the watch for leavers."""

import asyncio
import hmac
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllm_client import _limits as limits
from dllm_client._gateway.errors import REQUEST_ID_KEY, ApiError


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope[REQUEST_ID_KEY] = headers.get("x-request-id") or uuid.uuid4().hex
        send = _with_request_id(send, scope[REQUEST_ID_KEY])
        try:
            if scope["path"] != "/health":
                self._check_key(headers)
            body = await _read_body(receive)
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        if body is None:
            return None
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, replay.get, send))
        # With the body read, the only message left to come is the disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
        await asyncio.wait([work])
        return None if work.cancelled() else work.result()

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [*headers.getlist("x-api-key"), *[bearer] * (scheme.lower() == "bearer")]
        if not any(hmac.compare_digest(k.encode("latin-1"), self._api_key.encode()) for k in keys):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")


def _with_request_id(send: Send, request_id: str) -> Send:
    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = request_id
        await send(message)

    return send_with_id


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    body, most = bytearray(), limits.INPUT_BYTES
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > most == limits.INPUT_BYTES and b"base64" in body:
            most = limits.BYTES_WITH_IMAGES
        if len(body) > most:
            raise ApiError(413, "body_too_large", f"the body is over {most} bytes")
        if not message.get("more_body"):
            return bytes(body)
    return None
