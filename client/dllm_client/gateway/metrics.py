"""Triton's metrics on the gateway's own port, which is where routers look for them."""

import httpx
from starlette.requests import Request
from starlette.responses import Response

from dllm_client.gateway.errors import ApiError


class MetricsRelay:
    def __init__(self, url: str | None) -> None:
        self._url = url
        self._web = httpx.AsyncClient(trust_env=False)

    async def answer(self, request: Request) -> Response:
        if not self._url:
            raise ApiError(404, "unknown_route", "start the gateway with Triton's --metrics-url")
        try:
            reply = (await self._web.get(self._url)).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ApiError(503, "unavailable", f"Triton gave no metrics: {error!r}") from None
        return Response(reply.content, media_type="text/plain; version=0.0.4")

    async def aclose(self) -> None:
        await self._web.aclose()
