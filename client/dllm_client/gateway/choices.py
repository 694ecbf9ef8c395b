"""What OpenAI's completions and chat share: an answer is a list of choices."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict
from starlette.responses import Response

from dllm_client.gateway.bodies import Body, Echoed, Json, Part, TextFormat
from dllm_client.gateway.errors import ApiError, json_response
from dllm_client.gateway.events import EventStream, event, logprob_bytes
from dllm_client.gateway.upstream import Upstream
from dllm_client.offload import free_in_parts, offload_if_large
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.requests import Prompt, generation_inputs, lookup_inputs
from dllm_client.protocol.results import Completion, Sample

DONE = "data: [DONE]\n\n"


class StreamOptions(Part):
    model_config = ConfigDict(extra="allow")  # others pass if they are off
    passed_over = {"include_obfuscation"}  # padding, which no client reads

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ResponseFormat(Echoed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}


class ChoicesBody(Body):
    stream: bool = False
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Annotated[ResponseFormat, BeforeValidator(lambda v: v or {"type": "text"})] = (
        ResponseFormat(type="text")
    )

    def parameters(self) -> Json:
        for name, is_on in (self.stream_options.model_extra or {}).items():
            if is_on:
                raise InvalidRequest(f"stream_options {name!a:.80} is not supported; leave it out")
        given = self.response_format
        form = TextFormat(type=given.type, schema=given.json_schema.get("schema"))
        return self.generation_extras() | form.parameters("response_format")


class Choices(ABC):
    """The response to one call. Choices are numbered prompt by prompt."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    has_one_prompt: ClassVar[bool] = False  # then its tokens stand beside the choices, not in each

    def __init__(self, upstream: Upstream, body: ChoicesBody) -> None:
        identifier = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": upstream.name}
        self._upstream, self._body = upstream, body
        self._prompt_tokens: dict[int, int] = {}
        self._cached_tokens = self._written_tokens = 0
        self._started: set[int] = set()
        self._finished: set[int] = set()
        self._prompt_ids: list[list[int]] = []
        self._first_head: Json = {}  # for the first event alone

    async def respond(self, prompts: Sequence[Prompt], parameters: Json) -> Response:
        requests = [generation_inputs(prompt, parameters) for prompt in prompts]
        if self._body.return_token_ids:
            replies = await self._upstream.whole(
                [lookup_inputs({}, p, parameters) for p in prompts]
            )
            self._prompt_ids = [json.loads(reply.text)["tokens"] for reply in replies]
            if self.has_one_prompt:
                self._first_head = {"prompt_token_ids": self._prompt_ids[0]}
        if self._body.stream:
            return await EventStream.of(self, self._upstream.stream(requests))
        completions = await self._upstream.whole(requests)
        size = sum(map(logprob_bytes, completions))
        return await offload_if_large(partial(self._whole, completions), size)

    def of_chunk(self, number: int, chunk: Completion) -> Iterator[str]:
        for choice in self._choices(number, chunk):
            yield self._event([choice], self._body.stream_options.continuous_usage_stats)
            free_in_parts(choice, 3 * bool(choice["logprobs"]))  # down to a token's entry
        _free_logprobs(chunk)

    async def at_end(self) -> list[str]:
        return [self._event([], True), DONE] if self._body.stream_options.include_usage else [DONE]

    def of_error(self, error: ApiError) -> list[str]:
        return [event(error.openai_body()), DONE]

    @abstractmethod
    def _content(self, index: int, prompt: int, chunk: Completion, sample: Sample) -> Json:
        """A choice's fields that differ between the two APIs."""

    def _whole(self, completions: list[Completion]) -> Response:
        choices = [choice for pair in enumerate(completions) for choice in self._choices(*pair)]
        whole = {"object": self.whole_kind, "choices": choices, "usage": self._usage()}
        depth = _depth(choices)
        response = json_response(self._head | self._first_head | whole, depth=depth)
        free_in_parts(whole, depth)
        for completion in completions:
            _free_logprobs(completion)
        return response

    def _choices(self, prompt: int, chunk: Completion) -> Iterator[Json]:
        self._prompt_tokens[prompt] = chunk.num_input_tokens
        self._cached_tokens += chunk.stats.cached_tokens if chunk.stats else 0
        for index, sample in enumerate(chunk.samples, prompt * len(chunk.samples)):
            has_update = sample.token_ids or sample.finish_reason or chunk.prompt_logprobs
            if index in self._finished or not (has_update or sample.text):
                continue
            self._written_tokens += len(sample.token_ids)
            own = {"index": index, "finish_reason": sample.finish_reason}
            if self._prompt_ids:
                own |= self._token_ids(index, prompt, chunk, sample)
            yield own | self._content(index, prompt, chunk, sample)
            (self._finished if sample.finish_reason else self._started).add(index)

    def _token_ids(self, index: int, prompt: int, chunk: Completion, sample: Sample) -> Json:
        own: Json = {"token_ids": sample.token_ids}
        if not self.has_one_prompt and index not in self._started:
            own["prompt_token_ids"] = self._prompt_ids[prompt]
        if chunk.stats:
            own["weight_version"] = chunk.stats.weight_version
        return own

    def _event(self, choices: list[Json], with_usage: bool) -> str:
        usage = {"usage": self._usage()} if with_usage else {}
        own = {"object": self.chunk_kind, "choices": choices}
        first, self._first_head = self._first_head, {}
        return event(self._head | first | own | usage, _depth(choices))

    def _usage(self) -> Json:
        read = sum(self._prompt_tokens.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": self._written_tokens,
            "total_tokens": read + self._written_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


def _free_logprobs(chunk: Completion) -> None:
    free_in_parts([chunk.prompt_logprobs, *(sample.logprobs for sample in chunk.samples)], 2)


def _depth(choices: list[Json]) -> int:
    """Down to a token's entry: the body, its choices, one of them, its logprobs, and a list."""
    return 5 if choices and choices[0]["logprobs"] else 0
