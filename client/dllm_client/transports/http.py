"""HTTP, with server-sent events. tritonclient has no call for Triton's generate endpoints."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from dllm_client.protocol import errors
from dllm_client.protocol.tensors import READY_TIMEOUT_S, Body, Outputs, headers_of
from dllm_client.transports.address import is_local


class Transport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._url, self._ready_url = _urls(address, model, tls)
        self._http = httpx.Client(**_options(address, tls, headers))

    def send(self, body: Body) -> Generator[Outputs]:
        with _translated(self._url), self._http.stream("POST", self._url, json=body) as response:
            if not response.is_success:
                raise _refusal(response.status_code, response.read())
            events = _Events()
            for data in response.iter_bytes():
                yield from events.feed(data)

    def is_ready(self) -> bool:
        try:
            return self._http.get(self._ready_url, timeout=READY_TIMEOUT_S).is_success
        except httpx.HTTPError:
            return False

    def close(self) -> None:
        self._http.close()


class AsyncTransport:
    def __init__(self, address: str, model: str, tls: bool, headers: Mapping[str, str]) -> None:
        self._url, self._ready_url = _urls(address, model, tls)
        self._http = httpx.AsyncClient(**_options(address, tls, headers))

    async def send(self, body: Body) -> AsyncGenerator[Outputs]:
        headers = headers_of(body)
        body = {name: value for name, value in body.items() if name not in headers}
        with _translated(self._url):
            async with self._http.stream("POST", self._url, json=body, headers=headers) as response:
                if not response.is_success:
                    raise _refusal(response.status_code, await response.aread())
                events = _Events()
                async for data in response.aiter_bytes():
                    for outputs in events.feed(data):
                        yield outputs

    async def is_ready(self) -> bool:
        try:
            return (await self._http.get(self._ready_url, timeout=READY_TIMEOUT_S)).is_success
        except httpx.HTTPError:
            return False

    async def index(self, credentials: dict[str, str]) -> list[dict[str, Any]]:
        return list(await self._ask("POST", "repository/index", credentials))

    async def config(self, model: str) -> dict[str, Any]:
        return dict(await self._ask("GET", f"models/{quote(model)}/config", {}))

    async def _ask(self, method: str, path: str, headers: dict[str, str]) -> Any:
        url = f"{self._url.rpartition('/v2/models/')[0]}/v2/{path}"
        with _translated(url):
            response = await self._http.request(
                method, url, headers=headers, timeout=READY_TIMEOUT_S
            )
        if not response.is_success:
            raise _refusal(response.status_code, response.content)
        return response.json()

    async def close(self) -> None:
        await self._http.aclose()


class _Events:
    """Splits bytes, not text: httpx also ends a line at U+2028, which a model may write."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> Iterator[Outputs]:
        self._rest += data
        if b"\n" not in data:  # or a long event would be searched again at each of its parts
            return
        *lines, self._rest = self._rest.split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise errors.error_for(event["error"], errors.ServerError)
                # Triton writes a tensor of one element as a scalar.
                yield {name: v if isinstance(v, list) else [v] for name, v in event.items()}


def _urls(address: str, model: str, tls: bool) -> tuple[str, str]:
    base = f"{'https' if tls else 'http'}://{address}/v2/models/{quote(model)}"
    return f"{base}/generate_stream", f"{base}/ready"


def _options(address: str, tls: bool, headers: Mapping[str, str]) -> dict[str, Any]:
    return {
        # A mount of None means no proxy, and the most specific mount counts.
        "mounts": {f"all://{address.partition('/')[0]}": None} if is_local(address) else None,
        "headers": dict(headers),
        "verify": tls,  # reading the certificates takes a tenth of a second
        "timeout": httpx.Timeout(None, connect=10),  # the server's deadline bounds the rest
        "limits": httpx.Limits(max_connections=None),
    }


@contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise errors.ConnectionFailed(f"no connection to {url}: {error}") from None


def _refusal(status: int, body: bytes) -> errors.DllmError:
    try:
        message = str(json.loads(body.removeprefix(b"data:"))["error"])
        is_tritons = True
    except (ValueError, KeyError, TypeError):
        message, is_tritons = f"HTTP {status}: {body[:200]!r}", False
    if status in (429, 502, 503, 504):
        return errors.error_for(message, errors.Unavailable)
    kind = errors.InvalidRequest if 400 <= status < 500 else errors.ServerError
    return errors.error_for(message, kind, is_vague=is_tritons and status == 400)
