"""The gateway's routes on an engine in this process, so that a test can script the answers."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dllm_backend.errors import RequestError
from dllm_backend.outputs.results import ResultWriter
from dllm_backend.wire.inputs import RequestedOutputs, parse_tensors, read_tensors
from dllm_client.gateway import chat, completions, embeddings, messages, responses
from dllm_client.gateway.decisions import openai, system_one
from dllm_client.gateway.responses.store import Stores
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.tensors import as_arrays, write_body
from support.engine import Engine

STORES = Stores()
ROUTES = {
    "chat": (chat.ChatBody, chat.answer),
    "completions": (completions.CompletionBody, completions.answer),
    "embeddings": (embeddings.EmbeddingBody, embeddings.answer),
    "responses": (responses.ResponsesBody, partial(responses.answer, STORES)),
    "decisions": (openai.DecisionBody, openai.answer),
    "systemone": (system_one.SystemOneBody, system_one.answer),
    "messages": (messages.MessagesBody, messages.answer),
}


def as_received(inputs):
    """What the request builder gets of them, after the way through tensors."""
    arrays = {name: np.asarray(array) for name, array in as_arrays(write_body(inputs)).items()}
    return parse_tensors(read_tensors(arrays), {}, RequestedOutputs())


@dataclass(frozen=True)
class LocalUpstream(Upstream):
    engine: Engine = None
    scripting: object = None  # a prompt's tokens -> further sampling parameters
    prompts: list = field(default_factory=list)

    async def stream(self, requests):
        results = ResultWriter(self.engine.build.tokenizer.token_bytes.bytes_of)
        try:
            fields = as_received(requests[0])
            if self.scripting and "tokenize_request" not in fields:
                self.prompts.append(self.engine.build.tokenize(fields).prompt)
                fields["sampling_parameters"] |= self.scripting(self.prompts[-1])
            (key,) = self.engine.submit([fields])
            self.engine.wait([key])
            for message in [own for own in self.engine.log if own.request_id == key]:
                if message.type == "error":
                    raise message.data
                yield 0, results.completion(message.data)
        except RequestError as error:
            if error.code != "INVALID_ARG":
                raise
            raise InvalidRequest(str(error)) from None


def post(upstream, route, **body):
    """The reply, which is read as strictly as any client would."""
    kind, answer = ROUTES[route]
    response = asyncio.run(answer(upstream, kind.read(json.dumps(body).encode())))
    return json.loads(response.body, parse_constant=lambda constant: 1 / 0)
