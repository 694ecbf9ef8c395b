"""The two clients. Keyword arguments of a call are the server's sampling parameters."""

import json
import math
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from dllm_client.offload import offload_if_large
from dllm_client.protocol import keys
from dllm_client.protocol.errors import ConnectionFailed, InvalidRequest
from dllm_client.protocol.requests import Inputs, OwnPrompt, own_embedding_inputs, own_inputs
from dllm_client.protocol.results import Completion, join
from dllm_client.protocol.tensors import Body, json_bytes, read_chunk, write_body

if TYPE_CHECKING:
    from dllm_client.transports import grpc, http

DEFAULT_URL = "grpc://127.0.0.1:8001"
DEFAULT_MODEL = "dllm"
CUT_SHORT = "the connection closed before the answer's end"

EmbeddingInput = str | Sequence[int] | Sequence[str | Sequence[int]]


class _Connection:
    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str = DEFAULT_MODEL,
        headers: Mapping[str, str] | None = None,
        api_key: str | None = None,
    ) -> None:
        # The server imports this package too, and needs neither of these slow imports.
        from dllm_client.transports import grpc, http

        is_grpc, tls, address = _parse_url(url)
        own = grpc if is_grpc else http
        transport = own.AsyncTransport if isinstance(self, AsyncClient) else own.Transport
        self._api_key = _choose_key(api_key, headers or {})
        self._transport: Any = transport(address, model, tls, headers or {})


class Client(_Connection):
    """Blocking, and safe to share between threads."""

    _transport: "grpc.Transport | http.Transport"

    def generate(self, prompt: OwnPrompt, /, **parameters: Any) -> Completion:
        """`prompt` is raw text, a list of chat messages, or a list of token ids.

        Besides sampling parameters, it takes `tools`, `images` as paths or bytes, and a
        `request_id` for the server's log.
        """
        return join(list(send(self, own_inputs(prompt, parameters))))

    def stream(
        self, prompt: OwnPrompt, /, *, canvas: bool = False, **parameters: Any
    ) -> Generator[Completion]:
        """Yields each finished block, and with `canvas` each pass's snapshot too.

        Closing or dropping the generator cancels the request.
        """
        return send(self, own_inputs(prompt, parameters, canvas))

    def embed(self, inputs: EmbeddingInput, /, **parameters: Any) -> list[list[float]]:
        """One unit vector for each text or list of token ids."""
        return as_vectors(list(send(self, own_embedding_inputs(inputs, parameters))))

    def classify(
        self, prompt: OwnPrompt, /, labels: Sequence[str], **parameters: Any
    ) -> dict[str, float]:
        """Each label's probability as the answer's first token, from one pass."""
        return self.classify_holes(prompt, labels, "{{1}}", **parameters)[0]

    def classify_holes(
        self, prompt: OwnPrompt, /, labels: Sequence[str], template: str, **parameters: Any
    ) -> list[dict[str, float]]:
        """The same for each `{{1}}` of a template, all from one pass."""
        parameters = read_parameters(labels, template, parameters)
        return probabilities(labels, self.generate(prompt, **parameters))

    def is_ready(self) -> bool:
        return self._transport.is_ready()

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """Client's calls for asyncio. Cancelling a task cancels its request."""

    _transport: "grpc.AsyncTransport | http.AsyncTransport"

    async def generate(self, prompt: OwnPrompt, /, **parameters: Any) -> Completion:
        return join([chunk async for chunk in send_async(self, own_inputs(prompt, parameters))])

    def stream(
        self, prompt: OwnPrompt, /, *, canvas: bool = False, **parameters: Any
    ) -> AsyncGenerator[Completion]:
        return send_async(self, own_inputs(prompt, parameters, canvas))

    async def embed(self, inputs: EmbeddingInput, /, **parameters: Any) -> list[list[float]]:
        chunks = send_async(self, own_embedding_inputs(inputs, parameters))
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

    async def is_ready(self) -> bool:
        return await self._transport.is_ready()

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def send(client: Client, inputs: Inputs) -> Generator[Completion]:
    """The commands and the gateway make their own inputs. These are read at once."""
    return _chunks(client, _body(inputs, client._api_key))


def send_async(client: AsyncClient, inputs: Inputs) -> AsyncGenerator[Completion]:
    return _async_chunks(client, _body(inputs, client._api_key))


def _chunks(client: Client, body: Body) -> Generator[Completion]:
    chunk = None
    with closing(client._transport.send(body)) as responses:
        for outputs in responses:
            yield (chunk := read_chunk(outputs))
    if not chunk or not chunk.stats:
        raise ConnectionFailed(CUT_SHORT)


async def _async_chunks(client: AsyncClient, body: Body) -> AsyncGenerator[Completion]:
    chunk = None
    async with aclosing(client._transport.send(body)) as responses:
        async for outputs in responses:
            chunk = await offload_if_large(partial(read_chunk, outputs), json_bytes(outputs))
            yield chunk
    if not chunk or not chunk.stats:
        raise ConnectionFailed(CUT_SHORT)


async def list_models(client: AsyncClient, key: str | None) -> list[str]:
    """The names of the server's ready models that are ours, without their `_sync` twins."""
    transport = client._transport
    index = await transport.index({keys.DIGEST_HEADER: keys.digest(key)} if key else {})
    ready = {own["name"] for own in index if own.get("state") == "READY"}
    return [name for name in sorted(ready) if _is_ours(await transport.config(name))]


def _is_ours(config: dict[str, Any]) -> bool:
    is_decoupled = config.get("model_transaction_policy", {}).get("decoupled", False)
    return is_decoupled and any(own["name"] == "canvas" for own in config.get("output", ()))


def _choose_key(given: str | None, headers: Mapping[str, str]) -> str | None:
    return given or keys.key_from_environment() or next(iter(keys.keys_in(headers.items())), None)


def _body(inputs: Inputs, key: str | None) -> Body:
    """The gateway's inputs already have their caller's."""
    return ({keys.KEY_PARAMETER: key} if key else {}) | write_body(inputs)


def _parse_url(url: str) -> tuple[bool, bool, str]:
    """(is gRPC, uses TLS, address). A bare host:port means gRPC."""
    scheme, _, address = url.rpartition("://")
    if scheme not in ("", "grpc", "grpcs", "http", "https") or not address:
        raise InvalidRequest(
            f"url is {url!r}: it must be grpc://, grpcs://, http:// or https://HOST:PORT"
        )
    return not scheme.startswith("http"), scheme.endswith("s"), address.rstrip("/")


def as_vectors(chunks: list[Completion]) -> list[list[float]]:
    return [json.loads(sample.text) for sample in join(chunks).samples]


def read_parameters(
    labels: Sequence[str], template: str, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    if isinstance(labels, str) or len({label.strip() for label in labels}) < max(2, len(labels)):
        raise InvalidRequest("labels must be a list of two or more different texts")
    fixed = {"diffusion_read_only": True, "diffusion_max_steps": 1, "diffusion_constrained": True}
    return {**parameters, **fixed, "labels": list(labels), "template": template}


def probabilities(labels: Sequence[str], completion: Completion) -> list[dict[str, float]]:
    """For each slot that the pass filled. A label's spellings count together."""
    holes = []
    for entry in completion.logprobs:
        if entry.step:
            shares = dict.fromkeys(map(str.strip, labels), 0.0)
            for spelling in entry.alternatives:
                shares[spelling.token.strip()] += math.exp(spelling.logprob)
            holes.append({label: shares[label.strip()] for label in labels})
    return holes
