"""Anthropic's /v1/messages, whose turns are lists of content blocks."""

import json
import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from dllm_client.gateway.bodies import (
    LABELS,
    Body,
    Echoed,
    Effort,
    Json,
    Many,
    Part,
    TextFormat,
    with_reasoning,
)
from dllm_client.gateway.errors import ApiError, json_response
from dllm_client.gateway.events import EventStream, named_event, pieces
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.requests import generation_inputs
from dllm_client.protocol.results import Completion

BLOCKS = {"text": "text", "reasoning": "thinking"}  # by a piece's kind
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _listed(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Text(Echoed):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[Text], BeforeValidator(_listed)]


class Source(Echoed):
    type: Literal["base64"]
    data: str


class ImageBlock(Echoed):
    type: Literal["image"]
    source: Source


Shown = Annotated[Text | ImageBlock, Field(discriminator="type")]


class ThinkingBlock(Echoed):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Shown], BeforeValidator(_listed)] = []
    is_error: bool = False

    def as_message(self) -> Json:
        content = _parts([Text(type="text", text="Error:")] * self.is_error + self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


UsersBlock = Annotated[Text | ImageBlock | ToolResultBlock, Field(discriminator="type")]
AssistantsBlock = Annotated[Text | ThinkingBlock | ToolUseBlock, Field(discriminator="type")]


class UsersTurn(Echoed):
    role: Literal["user", "system"]
    content: Annotated[Many[UsersBlock], BeforeValidator(_listed)]

    def as_messages(self) -> list[Json]:
        """Results come first, as the API demands."""
        results = [own.as_message() for own in self.content if isinstance(own, ToolResultBlock)]
        parts = _parts([block for block in self.content if not isinstance(block, ToolResultBlock)])
        own = {"role": self.role, "content": parts}
        return [*results, own] if parts or not results else results


class AssistantsTurn(Echoed):
    role: Literal["assistant"]
    content: Annotated[Many[AssistantsBlock], BeforeValidator(_listed)]

    def as_messages(self) -> list[Json]:
        text = text_of([block for block in self.content if isinstance(block, Text)])
        thought = "".join(own.thinking for own in self.content if isinstance(own, ThinkingBlock))
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
            for b in self.content
            if isinstance(b, ToolUseBlock)
        ]
        own = {"content": text, "reasoning": thought or None, "tool_calls": calls}
        return [{"role": self.role, **own}]


Turn = Annotated[UsersTurn | AssistantsTurn, Field(discriminator="role")]


def text_of(blocks: list[Text]) -> str:
    return "\n".join(block.text for block in blocks)


def _parts(blocks: Sequence[Text | ImageBlock]) -> list[Json]:
    parts: list[Json] = []
    for is_text, run in groupby(blocks, lambda block: isinstance(block, Text)):
        if is_text:
            parts.append({"type": "text", "text": text_of([b for b in run if isinstance(b, Text)])})
        else:
            urls = (f"data:;base64,{b.source.data}" for b in run if isinstance(b, ImageBlock))
            parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return parts


class Tool(Part):
    passed_over = {"cache_control", "eager_input_streaming"}

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json = {}
    strict: bool | None = None

    def as_function(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"}, exclude_none=True)
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def parameters(self) -> Json:
        named = {"type": "function", "function": {"name": self.name}}
        choice = {"any": "required", "tool": named}.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(Part):
    passed_over = {"budget_tokens", "display"}  # the budget is a hint; `max_tokens` is the limit

    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class OutputConfig(Part):
    format: TextFormat = TextFormat(type="text")
    effort: Effort = "medium"


class MessagesBody(Body):
    passed_over = LABELS | {"context_management"}  # it permits shortening a prompt; we never do

    messages: Many[Turn] = Field(min_length=1)
    system: Texts = []
    stream: bool = False
    stop_sequences: Many[str] = []
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        return system + [message for turn in self.messages for message in turn.as_messages()]

    def parameters(self) -> Json:
        config = self.output_config
        parameters = self.extras_for_text() | self.tool_choice.parameters()
        parameters |= config.format.parameters("output_config.format")
        parameters["tools"] = [tool.as_function() for tool in self.tools]
        if self.stop_sequences:
            parameters["stop"] = self.stop_sequences
        if self.messages[-1].role == "assistant":
            parameters["continue_final_message"] = True
        effort = "none" if self.thinking.type == "disabled" else config.effort
        return with_reasoning(parameters, effort)


class MessageEvents:
    def __init__(self, model: str, max_tokens: object) -> None:
        self._max_tokens = max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}
        self._last: Completion | None = None
        self._open: str | None = None  # the kind of the last block, until it stops
        self._index = -1  # of the last block
        self._written = 0

    def whole(self, answer: Completion) -> Json:
        self._last = answer
        self._written = len(answer.token_ids)
        content = [_block(kind, piece) for kind, piece in pieces(answer.samples[0])]
        return self._message(content) | self._ending()

    def of_chunk(self, number: int, chunk: Completion) -> Iterator[str]:
        is_first = self._last is None
        self._last = chunk
        if is_first:
            yield _event("message_start", message=self._message([]))
        self._written += len(chunk.token_ids)
        for kind, piece in pieces(chunk.samples[0]):
            if kind != self._open or kind == "call":
                yield from self._stop_block()
                self._open = kind
                self._index += 1
                empty = _block(kind, piece) | {"input": {}} if kind == "call" else _block(kind, "")
                yield _event("content_block_start", index=self._index, content_block=empty)
            if kind == "call":
                delta = {"type": "input_json_delta", "partial_json": piece["function"]["arguments"]}
            else:
                delta = {"type": f"{BLOCKS[kind]}_delta", BLOCKS[kind]: piece}
            yield _event("content_block_delta", index=self._index, delta=delta)

    async def at_end(self) -> list[str]:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return [*self._stop_block(), ending, _event("message_stop")]

    def of_error(self, error: ApiError) -> list[str]:
        return [named_event(error.anthropic_body())]

    def _stop_block(self) -> list[str]:
        return [_event("content_block_stop", index=self._index)] if self._open else []

    def _message(self, content: list[Json]) -> Json:
        open_end = {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return self._head | {"role": "assistant", "content": content} | open_end

    def _ending(self) -> Json:
        assert self._last and self._last.finish_reason
        reason = STOP_REASONS[self._last.finish_reason]
        stop = self._last.samples[0].stop_string
        was_cut = isinstance(self._max_tokens, int) and self._written < self._max_tokens
        if reason == "max_tokens" and was_cut:
            reason = "model_context_window_exceeded"
        if stop and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here cached tokens are not among the input's. Their number comes with the last chunk."""
        assert self._last
        cached = self._last.stats.cached_tokens if self._last.stats else 0
        return {
            "input_tokens": self._last.num_input_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": self._written,
        }


async def answer(upstream: Upstream, body: MessagesBody) -> Response:
    """Its clients must send `max_tokens`, and send a large one, so it is cut to what fits."""
    parameters = body.parameters()
    inputs = generation_inputs(body.conversation(), parameters | {"cut_max_tokens_to_fit": True})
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


def _block(kind: str, piece: Any) -> Json:
    if kind == "call":
        name, arguments = piece["function"]["name"], piece["function"]["arguments"]
        return {"type": "tool_use", "id": piece["id"], "name": name, "input": json.loads(arguments)}
    signature = {"signature": ""} if kind == "reasoning" else {}
    return {"type": BLOCKS[kind], BLOCKS[kind]: piece} | signature


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
