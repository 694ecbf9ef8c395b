"""The model that one call is for, as the routes see it."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import islice

from dllm_client.client import AsyncClient, send_async
from dllm_client.gateway.bodies import Json
from dllm_client.protocol import limits
from dllm_client.protocol.requests import Inputs, Prompt, lookup_inputs
from dllm_client.protocol.results import Completion, join

Chunks = AsyncGenerator[tuple[int, Completion]]  # with the request's number


@dataclass(frozen=True)
class Upstream:
    client: AsyncClient
    name: str
    request_id: str
    api_key: str | None = field(default=None, repr=False)  # the caller's, which parts the caches

    async def whole(self, requests: Sequence[Inputs]) -> list[Completion]:
        parts: list[list[Completion]] = [[] for _ in requests]
        async with aclosing(self.stream(requests)) as chunks:
            async for number, chunk in chunks:
                parts[number].append(chunk)
        return list(map(join, parts))

    def stream(self, requests: Sequence[Inputs]) -> Chunks:
        """Closing it, or one's failure, cancels the others."""
        own = Inputs(id=self.request_id)
        if self.api_key:
            own["api_key"] = self.api_key
        streams = [send_async(self.client, own | inputs) for inputs in requests]
        return _alone(streams[0]) if len(streams) == 1 else _merged(streams)

    async def look_up(
        self, request: Json, messages: Prompt | None = None, parameters: Json | None = None
    ) -> Json:
        """The reply to a `tokenize_request`."""
        (reply,) = await self.whole([lookup_inputs(request, messages, parameters or {})])
        return dict(json.loads(reply.text))


async def _alone(stream: AsyncGenerator[Completion]) -> Chunks:
    """The usual case needs no task for each chunk."""
    async with aclosing(stream):
        async for chunk in stream:
            yield 0, chunk


async def _merged(streams: list[AsyncGenerator[Completion]]) -> Chunks:
    """The server sees separate requests, so it is here that a wide call leaves room for others."""

    def read(number: int) -> None:
        waiting[asyncio.ensure_future(anext(streams[number], None))] = number

    waiting: dict[asyncio.Future[Completion | None], int] = {}
    unsent = iter(range(len(streams)))
    try:
        for number in islice(unsent, limits.GATEWAY_AT_ONCE):
            read(number)
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                number = waiting.pop(task)
                if chunk := task.result():
                    read(number)
                    yield number, chunk
                elif (following := next(unsent, None)) is not None:
                    read(following)
    finally:
        for task in waiting:
            task.cancel()
        await asyncio.gather(*waiting, return_exceptions=True)
        for stream in streams:
            await stream.aclose()
