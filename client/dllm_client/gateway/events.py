"""Answers as server-sent events."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any, Protocol

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.upstream import Chunks
from dllm_client.offload import json_parts, offload_if_large
from dllm_client.protocol.errors import DllmError
from dllm_client.protocol.results import Completion, Sample

ENTRY_BYTES = 64  # of a log-probability, roughly


class Events(Protocol):
    """One API's events, as text."""

    def of_chunk(self, number: int, chunk: Completion) -> Iterable[str]: ...

    async def at_end(self) -> Iterable[str]: ...

    def of_error(self, error: ApiError) -> Iterable[str]: ...


def logprob_bytes(chunk: Completion) -> int:
    entries = chain(chunk.prompt_logprobs, *(sample.logprobs for sample in chunk.samples))
    return ENTRY_BYTES * sum(1 + len(entry.alternatives) for entry in entries if entry)


def event(data: Json, depth: int = 0) -> str:
    return f"data: {''.join(json_parts(data, depth))}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"


def pieces(sample: Sample) -> Iterator[tuple[str, Any]]:
    """For the APIs whose answer is a list of blocks: what is new, each with its kind."""
    if sample.reasoning:
        yield "reasoning", sample.reasoning
    if sample.text:
        yield "text", sample.text
    for call in sample.tool_calls:
        yield "call", call


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, events: Events, first: tuple[int, Completion], rest: Chunks) -> None:
        super().__init__(self._write(first), headers={"Cache-Control": "no-cache"})
        self._events, self._rest = events, rest

    @classmethod
    async def of(cls, events: Events, chunks: Chunks) -> "EventStream":
        """The first chunk decides the status, so a refusal is not sent as a 200."""
        return cls(events, await anext(chunks), chunks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await self.stream_response(send)

    def _text_of(self, number: int, chunk: Completion) -> str:
        return "".join(self._events.of_chunk(number, chunk))

    async def _write(self, item: tuple[int, Completion] | None) -> AsyncIterator[str]:
        try:
            while item:
                write = partial(self._text_of, *item)
                if text := await offload_if_large(write, logprob_bytes(item[1])):
                    yield text
                item = await anext(self._rest, None)
            yield "".join(await self._events.at_end())
        except DllmError as error:
            yield "".join(self._events.of_error(ApiError.of(error)))
