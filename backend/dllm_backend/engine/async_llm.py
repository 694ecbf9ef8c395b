"""`AsyncLLM`: `LLM` for asyncio, with `AsyncClient`'s calls."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, Self

from dllm_backend.engine.llm import LLM, Weights
from dllm_client.client import EmbeddingInput, as_vectors, probabilities, read_parameters
from dllm_client.protocol.requests import Inputs, OwnPrompt, own_embedding_inputs, own_inputs
from dllm_client.protocol.results import Completion, join


class AsyncLLM:
    """It loads on a thread, and `async with` waits for that. Cancelling a task cancels its request.

    A call that changes the model runs to its end, even if its task is cancelled.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        loader = ThreadPoolExecutor(1, "dllm-loading")
        self._loading = loader.submit(LLM, model, **settings)
        loader.shutdown(wait=False)

    async def generate(self, prompt: OwnPrompt, /, **parameters: Any) -> Completion:
        return join([chunk async for chunk in self.stream(prompt, **parameters)])

    def stream(
        self, prompt: OwnPrompt, /, *, canvas: bool = False, **parameters: Any
    ) -> AsyncGenerator[Completion]:
        return self._send(own_inputs(prompt, parameters, canvas))

    async def embed(self, inputs: EmbeddingInput, /, **parameters: Any) -> list[list[float]]:
        chunks = self._send(own_embedding_inputs(inputs, parameters))
        return as_vectors([chunk async for chunk in chunks])

    async def classify(
        self, prompt: OwnPrompt, /, labels: Sequence[str], **parameters: Any
    ) -> dict[str, float]:
        return (await self.classify_holes(prompt, labels, "{{1}}", **parameters))[0]

    async def classify_holes(
        self, prompt: OwnPrompt, /, labels: Sequence[str], template: str, **parameters: Any
    ) -> list[dict[str, float]]:
        parameters = read_parameters(labels, template, parameters)
        return probabilities(labels, await self.generate(prompt, **parameters))

    async def update_weights(self, source: Weights, version: str | int | None = None) -> str:
        return await asyncio.to_thread((await self._loaded()).update_weights, source, version)

    async def load_lora(self, name: str, path: str | os.PathLike[str]) -> None:
        await asyncio.to_thread((await self._loaded()).load_lora, name, path)

    async def unload_lora(self, name: str) -> None:
        await asyncio.to_thread((await self._loaded()).unload_lora, name)

    async def sleep(self) -> None:
        await asyncio.to_thread((await self._loaded()).sleep)

    async def wake_up(self) -> None:
        await asyncio.to_thread((await self._loaded()).wake_up)

    async def reset_prefix_cache(self) -> None:
        await asyncio.to_thread((await self._loaded()).reset_prefix_cache)

    async def is_ready(self) -> bool:
        loading = self._loading
        return loading.done() and not loading.exception() and bool(loading.result()._client)

    async def close(self) -> None:
        if not await asyncio.to_thread(self._loading.exception):
            await asyncio.to_thread(self._loading.result().close)

    async def __aenter__(self) -> Self:
        await self._loaded()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _loaded(self) -> LLM:
        if not self._loading.done():
            await asyncio.to_thread(self._loading.exception)
        return self._loading.result()

    async def _send(self, inputs: Inputs) -> AsyncGenerator[Completion]:
        async with aclosing((await self._loaded())._open().send_async(inputs)) as chunks:
            async for chunk in chunks:
                yield chunk
