"""/v1/embeddings."""

import base64
import json
from functools import partial
from typing import Any, Literal

import numpy as np
from starlette.responses import Response

from dllm_client.gateway.bodies import Body
from dllm_client.gateway.errors import json_response
from dllm_client.gateway.upstream import Upstream
from dllm_client.offload import offload_if_large
from dllm_client.protocol.requests import embedding_inputs
from dllm_client.protocol.results import Completion


class EmbeddingBody(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"


async def answer(upstream: Upstream, body: EmbeddingBody) -> Response:
    (result,) = await upstream.whole([embedding_inputs(body.input, body.extras())])
    size = sum(len(sample.text) for sample in result.samples)
    return await offload_if_large(partial(_response, result, body, upstream.name), size)


def _response(result: Completion, body: EmbeddingBody, model: str) -> Response:
    data = []
    for index, sample in enumerate(result.samples):
        vector = json.loads(sample.text)
        if body.encoding_format == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector})
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), result.num_input_tokens)
    return json_response({"object": "list", "data": data, "model": model, "usage": usage}, depth=2)
