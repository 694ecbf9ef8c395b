"""Answers as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from dllm_client._errors import DllmError
from dllm_client._gateway.bodies import Json
from dllm_client._gateway.errors import ApiError
from dllm_client._gateway.upstream import Chunks
from dllm_client._results import Completion, Sample


class Events(Protocol):
    """One API's events, as text."""

    def of_chunk(self, number: int, chunk: Completion) -> Iterable[str]: ...

    async def at_end(self) -> Iterable[str]: ...

    def of_error(self, error: ApiError) -> Iterable[str]: ...


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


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

    async def _write(self, item: tuple[int, Completion] | None) -> AsyncIterator[str]:
        try:
            while item:
                if text := "".join(self._events.of_chunk(*item)):
                    yield text
                item = await anext(self._rest, None)
            yield "".join(await self._events.at_end())
        except DllmError as error:
            yield "".join(self._events.of_error(ApiError.of(error)))
