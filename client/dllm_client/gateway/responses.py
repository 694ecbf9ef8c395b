"""/v1/responses. Nothing is stored, so each request brings the whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from starlette.responses import Response

from dllm_client.gateway import items
from dllm_client.gateway.bodies import (
    Body,
    Effort,
    Json,
    Many,
    Part,
    TextFormat,
    with_reasoning,
    with_stray_reasoning,
)
from dllm_client.gateway.errors import ApiError, json_response
from dllm_client.gateway.events import EventStream, named_event, pieces
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.requests import generation_inputs
from dllm_client.protocol.results import Completion

# By a piece's kind: its item, the prefix of that item's id, and the item's one part.
ITEMS = {
    "text": ("message", "msg", "output_text"),
    "reasoning": ("reasoning", "rs", "reasoning_text"),
}


class Function(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def nested(self) -> Json:
        function = self.model_dump(exclude={"type"}, exclude_none=True)
        return {"type": "function", "function": function}


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[Function]

    def nested(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.nested() for tool in self.tools]}
        return {"type": self.type, self.type: allowed}


class TextOptions(Part):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Part):
    passed_over = {"summary"}  # the whole reasoning is sent

    effort: Effort = "medium"


class ResponsesBody(Body):
    input: items.Input
    instructions: str | None = None
    stream: bool = False
    tools: Many[Function] = []
    tool_choice: Literal["none", "auto", "required"] | Function | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    # Stateless clients ask for this to hand reasoning back. Here its plain text does that.
    include: Many[Literal["reasoning.encrypted_content"]] = []

    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + items.as_messages(self.input)

    def parameters(self) -> Json:
        choice = self.tool_choice
        parameters = self.extras_for_text()
        parameters |= self.text.format.parameters("text.format") | {
            "tools": [tool.nested() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.nested(),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        if self.max_output_tokens is not None:
            parameters["max_tokens"] = self.max_output_tokens
        if self.reasoning:
            return with_reasoning(parameters, self.reasoning.effort)
        return with_stray_reasoning(parameters)


class ResponseEvents:
    """Builds the response as it goes, since the last event holds all of it."""

    def __init__(self, upstream: Upstream, body: ResponsesBody) -> None:
        self._upstream = upstream
        self._numbers = itertools.count()
        self._output: list[Json] = []
        asked = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
        self.response: Json = body.model_dump(include=asked) | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": upstream.name,
            "status": "in_progress",
            "output": self._output,
        }
        self._open: str | None = None  # the kind of the last item, until it is done
        self._last: Completion | None = None
        self._written = 0

    def of_chunk(self, number: int, chunk: Completion) -> Iterator[str]:
        if self._last is None:
            yield self._event("created", response=self.response)
            yield self._event("in_progress", response=self.response)
        self._last = chunk
        self._written += len(chunk.token_ids)
        for kind, piece in pieces(chunk.samples[0]):
            if kind != self._open:
                yield from self._close("completed")
                yield from self._call(piece) if kind == "call" else self._begin(kind)
            if self._open:
                part = self._output[-1]["content"][0]
                part["text"] += piece
                yield self._text_event(f"{part['type']}.delta", delta=piece, logprobs=[])

    async def at_end(self) -> list[str]:
        last = self._last
        assert last and last.stats
        status = "incomplete" if last.finish_reason == "length" else "completed"
        events = list(self._close(status))
        texts = [own["content"][0]["text"] for own in self._output if own["type"] == "reasoning"]
        thought = 0
        if texts:
            request = {"prompt": "".join(texts), "add_special_tokens": False}
            thought = min(self._written, len((await self._upstream.look_up(request))["tokens"]))
        usage = items.usage(last.num_input_tokens, last.stats.cached_tokens, self._written, thought)
        self.response |= {"status": status, "usage": usage}
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(status, response=self.response)]

    def of_error(self, error: ApiError) -> list[str]:
        # The SDK raises only for an event that has the key `error`.
        body = error.openai_body()
        number = next(self._numbers)
        return [named_event(body["error"] | body | {"type": "error", "sequence_number": number})]

    def _begin(self, kind: str) -> Iterator[str]:
        item_type, prefix, part_type = ITEMS[kind]
        own: Json = {"role": "assistant"} if kind == "text" else {"summary": []}
        yield self._add(prefix, type=item_type, content=[], **own)
        annotations: Json = {"annotations": []} if kind == "text" else {}
        part = {"type": part_type, "text": "", **annotations}
        self._output[-1]["content"].append(part)
        self._open = kind
        yield self._text_event("content_part.added", part=part)

    def _close(self, status: str) -> Iterator[str]:
        if self._open:
            self._open = None
            part = self._output[-1]["content"][0]
            yield self._text_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._text_event("content_part.done", part=part)
            yield self._finish(status)

    def _call(self, call: Json) -> Iterator[str]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield self._add("fc", type="function_call", call_id=call["id"], name=name, arguments="")
        self._output[-1]["arguments"] = arguments
        yield self._item_event("function_call_arguments.delta", delta=arguments)
        yield self._item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield self._finish("completed")

    def _add(self, prefix: str, **fields: Any) -> str:
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(item)
        return self._item_event("output_item.added", item=item)

    def _finish(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _text_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return named_event(head | fields)


async def answer(upstream: Upstream, body: ResponsesBody) -> Response:
    events = ResponseEvents(upstream, body)
    requests = [generation_inputs(body.conversation(), body.parameters())]
    if body.stream:
        return await EventStream.of(events, upstream.stream(requests))
    (whole,) = await upstream.whole(requests)
    list(events.of_chunk(0, whole))
    await events.at_end()
    return json_response(events.response)
