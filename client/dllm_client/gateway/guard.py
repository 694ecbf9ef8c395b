"""Before every route: its id, its caller, the cap on bodies, and the watch for leavers."""

import asyncio
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllm_client.gateway.callers import Callers
from dllm_client.gateway.errors import REQUEST_ID_KEY, ApiError
from dllm_client.protocol import limits

API_KEY = "dllm.api_key"  # in the ASGI scope
BODY_PAUSE_S = 30  # the longest between two parts of a body


class Guard:
    def __init__(self, app: ASGIApp, callers: Callers) -> None:
        self._app, self._callers = app, callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scope[REQUEST_ID_KEY] = headers.get("x-request-id") or uuid.uuid4().hex
        send = _with_request_id(send, scope[REQUEST_ID_KEY])
        try:
            if scope["path"] != "/health":
                scope[API_KEY] = self._callers.admit(headers)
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


def _with_request_id(send: Send, request_id: str) -> Send:
    async def send_with_id(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["x-request-id"] = request_id
        await send(message)

    return send_with_id


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    body, most = bytearray(), limits.INPUT_BYTES
    while (message := await _next_part(receive))["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > most == limits.INPUT_BYTES and b"base64" in body:
            most = limits.BYTES_WITH_IMAGES
        if len(body) > most:
            raise ApiError(413, "body_too_large", f"the body is over {most} bytes")
        if not message.get("more_body"):
            return bytes(body)
    return None


async def _next_part(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(BODY_PAUSE_S):
            return await receive()
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"the body stopped for {BODY_PAUSE_S} s") from None
