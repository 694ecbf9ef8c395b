"""OpenAI's /v1/responses."""

from collections.abc import Iterator

from starlette.responses import Response

from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.events import EventStream
from dllm_client.gateway.responses.body import ResponsesBody
from dllm_client.gateway.responses.events import ResponseEvents
from dllm_client.gateway.responses.store import Store, Stores
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import TOO_LONG, InvalidRequest, code_of
from dllm_client.protocol.requests import Inputs, generation_inputs

__all__ = ["ResponsesBody", "answer", "delete", "retrieve"]


async def answer(stores: Stores, upstream: Upstream, body: ResponsesBody) -> Response:
    store = stores[upstream.api_key]
    given = await store.resolved(body.input)
    history = await store.history(body.previous_response_id)
    whole = body.model_copy(update={"input": history + given, "previous_response_id": None})

    def keep(response: Json) -> None:
        if body.store:
            store.save(response, given)

    events = ResponseEvents(upstream, body, whole.toolbox, keep)
    messages, parameters = whole.conversation(), whole.parameters()
    shorter = _shortened(messages) if body.truncation == "auto" else iter(())
    while True:
        try:
            return await _respond(upstream, generation_inputs(messages, parameters), events, body)
        except InvalidRequest as error:
            if code_of(error) != TOO_LONG or not (messages := next(shorter, [])):
                raise


def retrieve(store: Store, response_id: str) -> Response:
    return Response(store.response(response_id), media_type="application/json")


def delete(store: Store, response_id: str) -> Response:
    store.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _respond(
    upstream: Upstream, inputs: Inputs, events: ResponseEvents, body: ResponsesBody
) -> Response:
    if body.stream:
        return await EventStream.of(events, upstream.stream([inputs]))
    (whole,) = await upstream.whole([inputs])
    list(events.of_chunk(0, whole))
    await events.at_end()
    return json_response(events.response)


def _shortened(messages: list[Json]) -> Iterator[list[Json]]:
    """Each lacks a further third of the turns, the oldest first.

    The opening instructions stay, as does the question that the first turn left is about, and no
    result is parted from its call.
    """
    opening = next((i for i, own in enumerate(messages) if own["role"] != "system"), len(messages))
    cuts = [i for i, own in enumerate(messages) if own["role"] != "tool" and i > opening]
    while cuts:
        cut, *cuts = cuts[len(cuts) // 3 :]
        asked = [own for own in messages[opening : cut + 1] if own["role"] == "user"][-1:]
        yield messages[:opening] + asked + messages[cut + (messages[cut]["role"] == "user") :]
