"""A request to /v1/responses."""

from functools import cached_property
from typing import Literal

from dllm_client.gateway import items
from dllm_client.gateway.bodies import (
    LABELS,
    Body,
    Effort,
    Json,
    Many,
    Part,
    TextFormat,
    Verbosity,
    with_reasoning,
    with_system_role,
    with_template_options,
)
from dllm_client.gateway.toolbox import Tool, Toolbox, ToolChoice
from dllm_client.protocol.errors import InvalidRequest

# Gemma's and Nemotron's templates have a switch for the thoughts of earlier turns.
KEEPS_THOUGHTS = {"preserve_thinking": True, "truncate_history_thinking": False}


class TextOptions(Part):
    format: TextFormat = TextFormat(type="text")
    verbosity: Verbosity | None = None


class ReasoningOptions(Part):
    passed_over = {"summary", "generate_summary"}  # the whole reasoning is sent

    effort: Effort = "medium"
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(Body):
    passed_over = LABELS - {"store"} | {"access_programs", "storage_routing", "stream_options"}
    passed_over |= {"max_tool_calls"}  # it counts only a provider's tools
    passed_over |= {"context_management", "image"}  # they permit shortening a prompt; we never do

    input: items.Input
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Many[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    # Most are about a provider's tools. In place of encrypted reasoning, its plain text is sent.
    include: Many[str] = []

    @cached_property
    def toolbox(self) -> Toolbox:
        added = [item.tools for item in self.input if isinstance(item, items.AdditionalTools)]
        return Toolbox([self.tools, *added])

    def conversation(self) -> list[Json]:
        if self.previous_response_id:
            raise InvalidRequest("previous_response_id is not supported here; send the whole input")
        messages = items.as_messages(self.input)
        if self.reasoning and self.reasoning.context == "current_turn":
            asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
            for message in messages[: max(asked, default=0)]:
                message.pop("reasoning", None)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return with_system_role(system + messages)

    def parameters(self) -> Json:
        if "message.output_text.logprobs" in self.include:
            raise InvalidRequest("include: message.output_text.logprobs is not supported; use chat")
        parameters = self.extras_for_text() | self.text.format.parameters("text.format")
        parameters |= self.toolbox.parameters(self.tool_choice)
        parameters["parallel_tool_calls"] = self.parallel_tool_calls
        if self.max_output_tokens is not None:
            parameters["max_tokens"] = self.max_output_tokens
        if self.reasoning and self.reasoning.context == "all_turns":
            parameters = with_template_options(parameters, **KEEPS_THOUGHTS)
        effort = self.reasoning.effort if self.reasoning else None
        return with_reasoning(parameters, effort, self.text.verbosity)
