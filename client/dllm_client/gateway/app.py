"""The gateway's routes, and the server that runs them."""

import gc
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from dllm_client.gateway import (
    admin,
    chat,
    completions,
    embeddings,
    messages,
    page,
    responses,
    tokens,
)
from dllm_client.gateway.access import Access
from dllm_client.gateway.bodies import Body
from dllm_client.gateway.connections import BoundedServer
from dllm_client.gateway.decisions import openai, system_one
from dllm_client.gateway.errors import REQUEST_ID_KEY, ApiError
from dllm_client.gateway.guard import API_KEY, Callers, Guard
from dllm_client.gateway.metrics import MetricsRelay
from dllm_client.gateway.responses.store import Stores
from dllm_client.gateway.tracing import TRACEPARENT_KEY, Tracing
from dllm_client.gateway.upstream import Catalog, Upstream
from dllm_client.offload import offload_if_large
from dllm_client.protocol.errors import DllmError

BodyT = TypeVar("BodyT", bound=Body)
METHODS = "GET", "POST", "DELETE"


def make_server(
    url: str,
    public_names: Mapping[str, str],
    access: Access,
    host: str,
    port: int,
    grace_s: float = 30,
    metrics_url: str | None = None,
) -> uvicorn.Server:
    catalog = Catalog(url, public_names, access.api_keys)
    app: ASGIApp = Tracing(Guard(Gateway(catalog, metrics_url).app, Callers(access, host)))
    if access.origins:
        # Outermost, so that a preflight needs no key and a refusal can be read too.
        exposed = ["Retry-After", "x-request-id"]
        app = CORSMiddleware(app, access.origins, METHODS, ["*"], expose_headers=exposed)
    config = uvicorn.Config(
        app,
        host,
        port,
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=int(grace_s),
        ssl_certfile=access.tls_cert,
        ssl_keyfile=access.tls_key,
    )
    # Over HTTP, a call also has a connection of its own to Triton.
    return BoundedServer(config, files_per_call=2 if url.startswith("http") else 1)


class Gateway:
    def __init__(self, catalog: Catalog, metrics_url: str | None = None) -> None:
        self._catalog, self._metrics = catalog, MetricsRelay(metrics_url)
        self._started = int(time.time())
        self._stores = Stores()
        respond = partial(responses.answer, self._stores)
        self.app = Starlette(
            routes=[
                Route("/health", self._health),
                Route("/metrics", self._metrics.answer),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/tokenizer_info", self._tokenizer_info),
                self._post("/v1/completions", completions.CompletionBody, completions.answer),
                self._post("/v1/chat/completions", chat.ChatBody, chat.answer),
                self._post("/v1/responses", responses.ResponsesBody, respond),
                Route("/v1/responses/{id}", self._stored_response, methods=["GET", "DELETE"]),
                self._post("/v1/decisions", openai.DecisionBody, openai.answer),
                self._post("/v1/systemone", system_one.SystemOneBody, system_one.answer),
                self._post("/v1/embeddings", embeddings.EmbeddingBody, embeddings.answer),
                self._post("/v1/messages", messages.MessagesBody, messages.answer),
                self._post("/v1/messages/count_tokens", messages.MessagesBody, messages.count),
                self._post("/tokenize", tokens.TokenizeBody, tokens.tokenize),
                self._post("/detokenize", tokens.DetokenizeBody, tokens.detokenize),
                *(Route(path, page.send_file) for path in page.FILES),
                Route("/page/model", self._page_model),
                self._post("/page/chat/completions", chat.ChatBody, page.answer),
                self._post("/page/completions", completions.CompletionBody, page.answer),
                *(Route(path, self._admin, methods=["POST"]) for path in admin.PATHS),
            ],
            exception_handlers=dict.fromkeys((DllmError, HTTPException, Exception), _refuse),
            lifespan=self._lifespan,
        )

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        # A full garbage collection stops every stream while it walks a large answer's objects.
        gc.freeze()
        gc.set_threshold(10_000, 10, 1000)
        async with aclosing(self._catalog), aclosing(self._metrics):
            yield

    async def _health(self, request: Request) -> Response:
        if not await self._catalog.is_ready():
            raise ApiError(503, "unavailable", "the model is not ready")
        return JSONResponse({"status": "ready"})

    async def _models(self, request: Request) -> Response:
        cards = list(map(self._card, await self._catalog.names()))
        adapters = await self._catalog.adapters(request.scope[API_KEY])
        cards += [self._card(name) | {"parent": parent} for name, parent in adapters.items()]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        return JSONResponse(
            self._card((await self._upstream(request, request.path_params["name"])).name)
        )

    async def _admin(self, request: Request) -> Response:
        fields = await admin.read_fields(request)
        try:
            upstream = await self._upstream(request, str(fields.pop("model", "")))
            return await admin.answer(upstream, fields)
        finally:
            self._catalog.forget_adapters()

    async def _tokenizer_info(self, request: Request) -> Response:
        model = request.query_params.get("model", "")
        return await tokens.describe(await self._upstream(request, model))

    async def _page_model(self, request: Request) -> Response:
        model = request.query_params.get("model", "")
        return await page.describe(await self._upstream(request, model))

    async def _stored_response(self, request: Request) -> Response:
        act = responses.delete if request.method == "DELETE" else responses.retrieve
        return act(self._stores[request.scope[API_KEY]], request.path_params["id"])

    def _post(
        self, path: str, kind: type[BodyT], answer: Callable[[Upstream, BodyT], Awaitable[Response]]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            raw = await request.body()
            body = await offload_if_large(partial(kind.read, raw), len(raw))
            return await answer(await self._upstream(request, body.model), body)

        return Route(path, endpoint, methods=["POST"])

    async def _upstream(self, request: Request, model: str) -> Upstream:
        scope = request.scope
        parent = await self._catalog.parent_of(model, scope[API_KEY])
        client, name = await self._catalog.find(parent or model)
        return Upstream(
            client,
            name=model if parent else name,
            request_id=scope[REQUEST_ID_KEY],
            api_key=scope[API_KEY],
            traceparent=scope[TRACEPARENT_KEY],
            is_adapter=parent is not None,
        )

    def _card(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "dllm-triton"}


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, "unknown_route", error.detail)
    return ApiError.of(error).response(request.scope)
