"""/v1/chat/completions."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.responses import Response

from dllm_client.gateway import tools
from dllm_client.gateway.bodies import (
    LABELS,
    Effort,
    Json,
    Many,
    Part,
    Verbosity,
    with_reasoning,
    with_system_role,
    with_template_options,
)
from dllm_client.gateway.choices import Choices, ChoicesBody
from dllm_client.gateway.documents import file_text
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.results import Completion, Sample, TokenChoice


def _flat(form: Any) -> Any:
    match form:
        case {"grammar": dict(grammar), **others}:
            return others | grammar
    return form


class Custom(Part):
    name: str
    description: str | None = None
    format: Annotated[tools.InputFormat, BeforeValidator(_flat)] = tools.InputFormat()


class CustomTool(Part):
    type: Literal["custom"]
    custom: Custom

    def as_tool(self) -> Json:
        return tools.custom_tool(self.custom.name, self.custom.description, self.custom.format)


class FunctionTool(Part):
    type: Literal["function"]
    function: Json  # the model checks it

    def as_tool(self) -> Json:
        return {"type": self.type, "function": self.function}


class ChatBody(ChoicesBody):
    passed_over = LABELS | {"prediction"}  # a guess at the answer, which could only speed it up

    messages: Many[Json] = Field(min_length=1)
    tools: Many[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    max_completion_tokens: int | None = None
    add_generation_prompt: bool | None = None  # clients send it beside continue_final_message
    logprobs: bool = False
    top_logprobs: int = 0

    def conversation(self) -> list[Json]:
        own = [_message(message, f"messages[{i}]") for i, message in enumerate(self.messages)]
        return with_system_role(own)

    def parameters(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true")
        own = {
            "tools": [tool.as_tool() for tool in self.tools],
            "tool_choice": _choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_completion_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        parameters = super().parameters() | {k: v for k, v in own.items() if v is not None}
        if "prompt_logprobs" in parameters:
            raise InvalidRequest("prompt_logprobs is not supported here; use echo in completions")
        if (adds := self.add_generation_prompt) is not None:
            parameters = with_template_options(parameters, add_generation_prompt=adds)
        return with_reasoning(parameters, self.reasoning_effort, self.verbosity)


class ChatChoices(Choices):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, upstream: Upstream, body: ChatBody) -> None:
        super().__init__(upstream, body)
        self._with_logprobs = body.logprobs
        self._custom = {own.custom.name for own in body.tools if isinstance(own, CustomTool)}
        self._calls: Counter[int] = Counter()  # sent so far, by choice

    def _content(self, index: int, prompt: int, chunk: Completion, sample: Sample) -> Json:
        message: Json = {} if index in self._started else {"role": "assistant"}
        message["content"] = sample.text
        if sample.reasoning:  # clients differ in the name that they read
            message["reasoning"] = message["reasoning_content"] = sample.reasoning
        if sample.tool_calls:
            calls = list(map(self._call, sample.tool_calls))
            if self._body.stream:
                calls = [call | {"index": n} for n, call in enumerate(calls, self._calls[index])]
                self._calls[index] += len(calls)
            message |= {"content": sample.text or None, "tool_calls": calls}
        entries = [
            _token(entry)
            | {"top_logprobs": list(map(_token, entry.alternatives))}
            | {"block": entry.block, "step": entry.step, "entropy": entry.entropy}
            for entry in sample.logprobs
        ]
        logprobs = {"content": entries} if self._with_logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: Json) -> Json:
        if (name := call["function"]["name"]) not in self._custom:
            return call
        custom = {"name": name, "input": tools.custom_input(call["function"]["arguments"])}
        return {"id": call["id"], "type": "custom", "custom": custom}


async def answer(upstream: Upstream, body: ChatBody) -> Response:
    return await ChatChoices(upstream, body).respond([body.conversation()], body.parameters())


def _message(message: Json, field: str) -> Json:
    """In the form that the model takes, which checks whatever is left as it came."""
    if message.get("role") == "function" or message.get("function_call"):
        raise InvalidRequest(
            f"{field}: function_call and the role function are not supported; use tools"
        )
    if isinstance(calls := message.get("tool_calls"), list):
        message = message | {"tool_calls": list(map(_as_function, calls))}
    if isinstance(parts := message.get("content"), list):
        message = message | {"content": [_part(part, field) for part in parts]}
    return message


def _part(part: Any, field: str) -> Any:
    match part:
        case {"type": "file", "file": dict(file)}:
            text = file_text(file.get("file_data"), file.get("filename"), f"a file in {field}")
            return {"type": "text", "text": text}
    return part


def _as_function(given: Any) -> Any:
    """A call to a custom tool, or a choice of one."""
    match given:
        case {"type": "custom", "custom": {"name": str(name), "input": str(text)}}:
            function = {"name": name, "arguments": tools.custom_arguments(text)}
            return {"id": given.get("id"), "type": "function", "function": function}
        case {"type": "custom", "custom": {"name": str(name)}}:
            return tools.choice_of(name)
    return given


def _choice(choice: Any) -> Any:
    match choice:
        case {"allowed_tools": {"tools": list(listed)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": list(map(_as_function, listed))}}
    return _as_function(choice)


def _token(choice: TokenChoice) -> Json:
    return {"token": choice.token, "logprob": choice.logprob, "bytes": choice.bytes}
