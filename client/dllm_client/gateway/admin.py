"""The routes that change the model, as vLLM and SGLang have them. The model checks their fields."""

import json

from starlette.requests import Request
from starlette.responses import Response

from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError, json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import UNAUTHORIZED, InvalidRequest, code_of
from dllm_client.protocol.requests import ADMIN

PATHS = (
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"),
    *("/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache"),
)


async def read_fields(request: Request) -> Json:
    """From the query and from the body."""
    query = request.query_params
    fields: Json = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
    try:
        body = json.loads(await request.body() or b"{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object")
    return fields | body | {"call": request.scope["path"].rpartition("/")[2]}


async def answer(upstream: Upstream, fields: Json) -> Response:
    try:
        (reply,) = await upstream.whole([{"sampling_parameters": {ADMIN: fields}}])
    except InvalidRequest as error:
        if code_of(error) == UNAUTHORIZED:
            raise ApiError(
                403, "admin_key_differs", f"Triton refuses the admin key: {error}"
            ) from None
        raise
    return json_response(json.loads(reply.text))
