"""The models behind the gateway: finding one by its name, and sending it a call's requests."""

import asyncio
import json
import reprlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import islice

from dllm_client.client import DEFAULT_MODEL, AsyncClient, list_models, send_async
from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError
from dllm_client.protocol import limits
from dllm_client.protocol.errors import DllmError, InvalidRequest, Unavailable
from dllm_client.protocol.requests import LIST_ADAPTERS, Inputs, Prompt, lookup_inputs
from dllm_client.protocol.results import Completion, join

Chunks = AsyncGenerator[tuple[int, Completion]]  # with the request's number


class Catalog:
    """`public_names` is by the name in Triton's repository, which always works too."""

    def __init__(self, url: str, public_names: Mapping[str, str], api_keys: Sequence[str]) -> None:
        self._url, self._public_names = url, public_names
        self._clients = {DEFAULT_MODEL: AsyncClient(url)}
        self._api_keys = api_keys
        self._models = list(public_names)  # until Triton says, which a proxy may never let it
        self._ever_listed: set[str] = set()
        self._has_asked = False
        self._parents: dict[str, str] = {}  # by an adapter's name, as last listed

    async def names(self) -> list[str]:
        await self._refresh()
        return list(map(self._public, self._models))

    async def find(self, name: str) -> tuple[AsyncClient, str]:
        """A model's client and its public name. With one model, `name` may be empty."""
        if not self._has_asked or not self._matching(name):
            await self._refresh()
        if found := self._matching(name):
            return self._client(found), self._public(found)
        if not self._models:
            raise ApiError(503, "unavailable", "no model is ready")
        held = ", ".join(repr(self._public(model)) for model in self._models)
        if not name:
            raise InvalidRequest(f"model is missing: this server has {held}")
        message = f"model is {reprlib.repr(name)}: this server has {held}"
        raise ApiError(404, "model_not_found", message)

    async def adapters(self, api_key: str | None) -> dict[str, str]:
        """The public name of each one's model. A model's own name hides an adapter's."""
        parents: dict[str, str] = {}
        for model in self._models[::-1]:
            upstream = Upstream(self._client(model), model, "", api_key)
            with suppress(DllmError):  # the call that follows will say what is wrong
                (reply,) = await upstream.whole([{"sampling_parameters": {LIST_ADAPTERS: True}}])
                parents |= dict.fromkeys(json.loads(reply.text)["adapters"], self._public(model))
        self._parents = {name: own for name, own in parents.items() if not self._matching(name)}
        return self._parents

    async def parent_of(self, name: str, api_key: str | None) -> str | None:
        """The model that has an adapter of this name, if it is one."""
        if not name or self._matching(name):
            return None
        if name not in self._parents:
            await self._refresh()
            await self.adapters(api_key)
        return self._parents.get(name)

    def forget_adapters(self) -> None:
        self._parents = {}

    async def is_ready(self) -> bool:
        """Whether any model is."""
        await self._refresh()
        return any([await self._client(model).is_ready() for model in self._models])

    async def aclose(self) -> None:
        for client in list(self._clients.values()):
            await client.close()

    def _matching(self, name: str) -> str | None:
        # Unloading one of two must not send its callers to the other.
        if not name and len(only := self._ever_listed or self._public_names) == 1:
            (name,) = only
        name = name or DEFAULT_MODEL
        return next((own for own in self._models if name in (own, self._public(own))), None)

    def _public(self, model: str) -> str:
        public = self._public_names.get(model, model)
        return model if public in self._ever_listed else public  # it is another model's own name

    def _client(self, model: str) -> AsyncClient:
        if model not in self._clients:
            self._clients[model] = AsyncClient(self._url, model=model)
        return self._clients[model]

    async def _refresh(self) -> None:
        for key in [*self._api_keys, None]:  # only Triton's first key opens its list
            try:
                self._models = await list_models(self._clients[DEFAULT_MODEL], key)
                self._ever_listed.update(self._models)
                break
            except Unavailable:
                return  # the call itself will say so
            except DllmError:
                pass  # it is another key, or a proxy hides the list
        self._has_asked = True


@dataclass(frozen=True)
class Upstream:
    """The model that one call is for, as the routes see it."""

    client: AsyncClient
    name: str
    request_id: str
    api_key: str | None = field(default=None, repr=False)  # the caller's; each has its own cache
    traceparent: str | None = None
    is_adapter: bool = False  # `name` is an adapter's

    async def whole(self, requests: Sequence[Inputs]) -> list[Completion]:
        parts: list[list[Completion]] = [[] for _ in requests]
        async with aclosing(self.stream(requests)) as chunks:
            async for number, chunk in chunks:
                parts[number].append(chunk)
        return list(map(join, parts))

    def stream(self, requests: Sequence[Inputs]) -> Chunks:
        """Closing the stream, or the failure of one request, cancels all the requests."""
        own = Inputs(id=self.request_id)
        if self.api_key:
            own["api_key"] = self.api_key
        if self.traceparent:
            own["traceparent"] = self.traceparent
        if self.is_adapter:
            requests = list(map(self._with_adapter, requests))
        streams = [send_async(self.client, own | inputs) for inputs in requests]
        return _alone(streams[0]) if len(streams) == 1 else _merged(streams)

    async def look_up(
        self, request: Json, messages: Prompt | None = None, parameters: Json | None = None
    ) -> Json:
        """The reply to a `tokenize_request`."""
        (reply,) = await self.whole([lookup_inputs(request, messages, parameters or {})])
        return dict(json.loads(reply.text))

    def _with_adapter(self, inputs: Inputs) -> Inputs:
        parameters = {"lora_name": self.name} | inputs["sampling_parameters"]
        if parameters["lora_name"] != self.name:
            raise InvalidRequest("model and lora_name name different adapters")
        return {**inputs, "sampling_parameters": parameters}


async def _alone(stream: AsyncGenerator[Completion]) -> Chunks:
    """The usual case needs no task for each chunk."""
    async with aclosing(stream):
        async for chunk in stream:
            yield 0, chunk


async def _merged(streams: list[AsyncGenerator[Completion]]) -> Chunks:
    """Limits how many of a call's requests run at once, since the server sees them as separate."""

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
