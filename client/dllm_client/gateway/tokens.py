"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from starlette.responses import Response

from dllm_client.gateway.bodies import Body, Json, Many, with_system_role, with_template_options
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import InvalidRequest


class TokenizeBody(Body):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Many[Json] | None = None
    tools: Many[Json] = []
    add_generation_prompt: bool | None = None


class DetokenizeBody(Body):
    tokens: Many[int]


async def tokenize(upstream: Upstream, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (body.messages is None) or (body.tools and not body.messages):
        raise InvalidRequest("send either prompt, or messages and any tools")
    parameters = body.extras()
    if body.messages is None:
        request = {"prompt": body.prompt, "add_special_tokens": body.add_special_tokens}
        found = await upstream.look_up(request, None, parameters)
    else:
        if (adds := body.add_generation_prompt) is not None:
            parameters = with_template_options(parameters, add_generation_prompt=adds)
        found = await upstream.look_up(
            {}, with_system_role(body.messages), parameters | {"tools": body.tools}
        )
    tokens, longest = found["tokens"], found["max_model_len"]
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": longest})


async def detokenize(upstream: Upstream, body: DetokenizeBody) -> Response:
    parameters = {"skip_special_tokens": False} | body.extras()
    found = await upstream.look_up({"tokens": body.tokens}, None, parameters)
    return json_response({"prompt": found["text"]})


async def describe(upstream: Upstream) -> Response:
    found = await upstream.look_up({})
    return json_response({key: found[key] for key in ("eos_token", "bos_token", "max_model_len")})
