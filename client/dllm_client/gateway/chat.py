"""/v1/chat/completions."""

from collections import Counter

from pydantic import Field
from starlette.responses import Response

from dllm_client.gateway.bodies import (
    Effort,
    Json,
    Many,
    with_reasoning,
    with_system_role,
    with_template_options,
)
from dllm_client.gateway.choices import Choices, ChoicesBody
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.results import Completion, Sample, TokenChoice


class ChatBody(ChoicesBody):
    messages: Many[Json] = Field(min_length=1)
    tools: Many[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    max_completion_tokens: int | None = None
    add_generation_prompt: bool | None = None  # clients send it beside continue_final_message
    logprobs: bool = False
    top_logprobs: int = 0

    def conversation(self) -> list[Json]:
        for index, message in enumerate(self.messages):
            if message.get("role") == "function" or message.get("function_call"):
                raise InvalidRequest(f"messages[{index}]: functions are not supported; use tools")
        return with_system_role(self.messages)

    def parameters(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true")
        own = {
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        parameters = super().parameters() | {k: v for k, v in own.items() if v is not None}
        if "prompt_logprobs" in parameters:
            raise InvalidRequest("prompt_logprobs is not supported here; use echo in completions")
        if (adds := self.add_generation_prompt) is not None:
            parameters = with_template_options(parameters, add_generation_prompt=adds)
        return with_reasoning(parameters, self.reasoning_effort)


class ChatChoices(Choices):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, upstream: Upstream, body: ChatBody) -> None:
        super().__init__(upstream, body)
        self._with_logprobs = body.logprobs
        self._calls: Counter[int] = Counter()  # sent so far, by choice

    def _content(self, index: int, prompt: int, chunk: Completion, sample: Sample) -> Json:
        message: Json = {} if index in self._started else {"role": "assistant"}
        message["content"] = sample.text
        if sample.reasoning:  # clients differ in the name that they read
            message["reasoning"] = message["reasoning_content"] = sample.reasoning
        if calls := sample.tool_calls:
            if self._body.stream:
                calls = [call | {"index": n} for n, call in enumerate(calls, self._calls[index])]
                self._calls[index] += len(calls)
            message |= {"content": sample.text or None, "tool_calls": calls}
        entries = [
            _token(entry) | {"top_logprobs": list(map(_token, entry.alternatives))}
            for entry in sample.logprobs
        ]
        logprobs = {"content": entries} if self._with_logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}


async def answer(upstream: Upstream, body: ChatBody) -> Response:
    return await ChatChoices(upstream, body).respond([body.conversation()], body.parameters())


def _token(choice: TokenChoice) -> Json:
    return {"token": choice.token, "logprob": choice.logprob, "bytes": choice.bytes}
