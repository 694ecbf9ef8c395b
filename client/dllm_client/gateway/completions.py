"""/v1/completions."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import field_validator
from starlette.responses import Response

from dllm_client.gateway.bodies import Json, Many
from dllm_client.gateway.choices import Choices, ChoicesBody
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol import limits
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.requests import lookup_inputs
from dllm_client.protocol.results import Completion, Sample, TokenChoice, TokenLogprob

TextOrTokens = str | Many[int]


class CompletionBody(ChoicesBody):
    prompt: Many[TextOrTokens]
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_many(cls, prompt: Any) -> Any:
        is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        if is_many and len(prompt) > limits.GATEWAY_PROMPTS:
            raise ValueError(f"at most {limits.GATEWAY_PROMPTS} prompts are allowed")
        return prompt if is_many else [prompt]

    def parameters(self) -> Json:
        parameters = super().parameters()
        if "prompt_logprobs" in parameters:
            raise InvalidRequest("prompt_logprobs is not supported here; use echo with logprobs")
        if self.echo and ("logprobs" in parameters or parameters.get("max_tokens") == 0):
            parameters["prompt_logprobs"] = parameters.get("logprobs", 0)
        return parameters


@dataclass(frozen=True)
class Echo:
    text: str
    first_token: str  # which has no score, and so no entry that would spell it


class CompletionChoices(Choices):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, upstream: Upstream, body: CompletionBody, echoes: list[Echo]) -> None:
        super().__init__(upstream, body)
        self._echoes = echoes
        self._with_logprobs = "logprobs" in body.extras()

    def _content(self, index: int, prompt: int, chunk: Completion, sample: Sample) -> Json:
        echo = self._echoes[prompt] if self._echoes and index not in self._started else None
        text = echo.text + sample.text if echo else sample.text
        if not self._with_logprobs:
            return {"text": text, "logprobs": None}
        entries = [*chunk.prompt_logprobs, *sample.logprobs]
        first = echo and echo.first_token
        logprobs = {
            "tokens": [_key(entry) if entry else first for entry in entries],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and _top_logprobs(entry) for entry in entries],
            "text_offset": [entry.text_offset if entry else 0 for entry in entries],
            "block": [entry and entry.block for entry in entries],
            "step": [entry and entry.step for entry in entries],
            "entropy": [entry and entry.entropy for entry in entries],
        }
        return {"text": text, "logprobs": logprobs}


async def answer(upstream: Upstream, body: CompletionBody) -> Response:
    parameters = body.parameters()
    echoes = await _echoes(upstream, body.prompt, parameters) if body.echo else []
    return await CompletionChoices(upstream, body, echoes).respond(body.prompt, parameters)


async def _echoes(upstream: Upstream, prompts: list[TextOrTokens], parameters: Json) -> list[Echo]:
    skips = {"skip_special_tokens": parameters.get("skip_special_tokens")}
    requests = [{"prompt" if isinstance(prompt, str) else "tokens": prompt} for prompt in prompts]
    replies = await upstream.whole([lookup_inputs(request, None, skips) for request in requests])
    found = [json.loads(reply.text) for reply in replies]
    return [
        Echo(prompt if isinstance(prompt, str) else own["text"], own["first_token"])
        for prompt, own in zip(prompts, found, strict=True)
    ]


def _key(choice: TokenChoice) -> str:
    """OpenAI's spelling, for a token that is not whole characters too."""
    if choice.bytes is None or choice.token.encode() == bytes(choice.bytes):
        return choice.token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in choice.bytes)


def _top_logprobs(entry: TokenLogprob) -> dict[str, float]:
    """The alternatives and the drawn token. Of two that are spelled alike, one goes by its id."""
    top: dict[str, float] = {}
    own_key = _key(entry)
    for choice in entry.alternatives:
        key = _key(choice)
        is_taken = key in top or (key == own_key and choice.token_id != entry.token_id)
        top[f"token_id:{choice.token_id}" if is_taken else key] = choice.logprob
    return top | {own_key: entry.logprob}
