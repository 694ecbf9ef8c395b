"""What stands before every route: the key, the cap on bodies, and the watch for clients that go."""

import asyncio
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllm_client._gateway.errors import ApiError

MAX_BODY_BYTES = 4 << 20


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            if scope["path"] != "/health":
                self._check_key(Headers(scope=scope).get("authorization", ""))
            body = await _read_body(receive)
        except ApiError as error:
            return await error.response()(scope, receive, send)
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

    def _check_key(self, authorization: str) -> None:
        if self._api_key is None:
            return
        scheme, _, key = authorization.partition(" ")
        is_right = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, "body_too_large", f"the body is over {MAX_BODY_BYTES} bytes")
        if not message.get("more_body"):
            return bytes(body)
    return None
