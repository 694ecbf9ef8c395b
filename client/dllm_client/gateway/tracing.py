"""Gives each call a span, and passes its trace on to Triton."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dllm_client.protocol.tracing import (
    TRACE_HEADER,
    Tracer,
    end_span,
    traceparent_of,
    valid_traceparent,
)

TRACEPARENT_KEY = "dllm.traceparent"  # in the ASGI scope
PATH_CHARACTERS = 64


class Tracing:
    """With no collector of its own, it passes the caller's traceparent on as it came."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._tracer = app, Tracer.if_configured("dllm-gateway")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            if self._tracer:
                self._tracer.close()
            return None
        parent = scope[TRACEPARENT_KEY] = valid_traceparent(Headers(scope=scope).get(TRACE_HEADER))
        if not self._tracer or scope["method"] != "POST":
            return await self._app(scope, receive, send)

        span = self._tracer.start(
            f"POST {scope['path']:.{PATH_CHARACTERS}}", parent, is_server=True
        )
        scope[TRACEPARENT_KEY], status = traceparent_of(span), 0

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", status := message["status"])
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            end_span(span, str(status) if status >= 500 else None)
