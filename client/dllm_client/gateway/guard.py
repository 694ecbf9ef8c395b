"""Runs before every route: gives a request its id, authenticates it, caps its body, and cancels
its work if the caller disconnects.
"""

import asyncio
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllm_client.gateway import admin, page
from dllm_client.gateway.access import Access, host_name
from dllm_client.gateway.errors import REQUEST_ID_KEY, ApiError
from dllm_client.protocol import limits
from dllm_client.protocol.keys import ADMIN_KEY_VARIABLE, digest, keys_in
from dllm_client.transports.address import is_loopback

API_KEY = "dllm.api_key"  # in the ASGI scope
BODY_PAUSE_S = 30  # the longest between two parts of a body

OPEN_PATHS = {"/health", "/metrics", *page.FILES}


class Callers:
    """Decides who may call.

    A browser lets any page post to any address, and a page can point its own name at loopback. It
    can't know a key, so a gateway without keys goes by the Host and Origin headers.
    """

    def __init__(self, access: Access, listens_on: str) -> None:
        self._access = access
        self._digests = set(map(digest, access.api_keys))
        self._admin_digests = {digest(access.admin_key)} if access.admin_key else set()
        # On any other address we can't know the server's names, unless they were given.
        self._checks_host = is_loopback(listens_on) or bool(access.hosts)

    def admit(self, headers: Headers) -> str | None:
        """Returns the caller's key, if the gateway has keys. Raises ApiError."""
        if not self._digests:
            self._check_host(headers.get("host"))
            self._check_origin(headers.get("origin"), headers.get("host"))
            return None
        return _find_key(headers, self._digests | self._admin_digests, "API key")

    def admit_admin(self, headers: Headers) -> str:
        if not self._admin_digests:
            message = (
                f"this route is off, since the gateway was started without {ADMIN_KEY_VARIABLE}"
            )
            raise ApiError(403, "no_admin_key", message)
        return _find_key(headers, self._admin_digests, "admin key")

    def _check_host(self, header: str | None) -> None:
        if header is None or not self._checks_host:
            return
        name = host_name(header)
        if not (is_loopback(name) or {name, "*"} & set(self._access.hosts)):
            remedy = "start the gateway with that name in --allowed-host, or with an API key"
            raise ApiError(403, "host_not_allowed", f"the host {header!a:.80} is foreign; {remedy}")

    def _check_origin(self, origin: str | None, host: str | None) -> None:
        if origin in (None, f"http://{host}", f"https://{host}"):
            return
        if not {origin, "*"} & set(self._access.origins):
            remedy = "start the gateway with it in --cors-origin, or with an API key"
            message = f"the origin {origin!a:.80} is foreign; {remedy}"
            raise ApiError(403, "origin_not_allowed", message)


def _find_key(headers: Headers, digests: set[str], kind: str) -> str:
    pairs = ((name.decode("latin-1"), own.decode(errors="replace")) for name, own in headers.raw)
    for key in keys_in(pairs):
        if digest(key) in digests:
            return key
    raise ApiError(401, "invalid_api_key", f"the {kind} is missing or wrong")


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
            if scope["path"] in admin.PATHS:
                scope[API_KEY] = self._callers.admit_admin(headers)
            elif scope["path"] not in OPEN_PATHS:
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
    body = bytearray()
    max_bytes = limits.INPUT_BYTES
    while (message := await _next_part(receive))["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > max_bytes == limits.INPUT_BYTES and b"base64" in body:
            max_bytes = limits.BYTES_WITH_IMAGES
        if len(body) > max_bytes:
            raise ApiError(413, "body_too_large", f"the body is over {max_bytes} bytes")
        if not message.get("more_body"):
            return bytes(body)
    return None


async def _next_part(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(BODY_PAUSE_S):
            return await receive()
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"the body stopped for {BODY_PAUSE_S} s") from None
