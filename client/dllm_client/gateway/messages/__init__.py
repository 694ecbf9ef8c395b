"""Anthropic's /v1/messages."""

from starlette.responses import Response

from dllm_client.gateway.errors import json_response
from dllm_client.gateway.events import EventStream
from dllm_client.gateway.messages.body import MessagesBody
from dllm_client.gateway.messages.events import MessageEvents
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.requests import generation_inputs

__all__ = ["MessagesBody", "answer", "count"]


async def answer(upstream: Upstream, body: MessagesBody) -> Response:
    parameters = body.parameters()
    inputs = generation_inputs(body.conversation(), parameters)
    if body.stop_sequences:
        inputs["return_stop_string"] = True
    events = MessageEvents(upstream.name, parameters.get("max_tokens"))
    if body.stream:
        return await EventStream.of(events, upstream.stream([inputs]))
    (whole,) = await upstream.whole([inputs])
    return json_response(events.whole(whole))


async def count(upstream: Upstream, body: MessagesBody) -> Response:
    found = await upstream.look_up({}, body.conversation(), body.parameters())
    return json_response({"input_tokens": len(found["tokens"])})
