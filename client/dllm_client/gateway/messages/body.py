"""A request to /v1/messages."""

from functools import cached_property
from typing import Literal

from pydantic import Field

from dllm_client.gateway.bodies import (
    LABELS,
    Body,
    Effort,
    Json,
    Many,
    Part,
    TextFormat,
    with_reasoning,
    with_system_role,
)
from dllm_client.gateway.messages.tools import Tool, Toolbox, ToolChoice
from dllm_client.gateway.messages.turns import Texts, Turn, UsersTurn, as_messages, text_of


class ThinkingOptions(Part):
    # The budget is a hint, and `max_tokens` is the limit. The whole thought is always sent.
    passed_over = {"budget_tokens", "display", "block_binding"}

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputConfig(Part):
    passed_over = {"task_budget"}  # a hint, too

    format: TextFormat = TextFormat(type="text")
    effort: Effort = "medium"


class MessagesBody(Body):
    passed_over = LABELS | {"speed", "inference_geo", "diagnostics", "server_timeout_minutes"}
    passed_over |= {"betas", "user_profile_id", "workspace_id", "billing_policy"}
    passed_over |= {"fallbacks", "fallback_credit_token"}  # for a refusal, which we never give
    passed_over |= {"mcp_servers"}  # a provider's tools
    passed_over |= {"context_management"}  # it permits shortening a prompt; we never do

    messages: Many[Turn] = Field(min_length=1)
    system: Texts = []
    stream: bool = False
    stop_sequences: Many[str] = []
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputConfig = OutputConfig()

    def conversation(self) -> list[Json]:
        system = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        return with_system_role(system + self._read_turns[0])

    def parameters(self) -> Json:
        """Its clients must send `max_tokens`, and send a large one, so it is cut to what fits."""
        config, (messages, toolbox) = self.output_config, self._read_turns
        parameters = self.extras_for_text() | {"cut_max_tokens_to_fit": True}
        parameters |= toolbox.parameters(self.tool_choice)
        parameters |= config.format.parameters("output_config.format")
        if self.stop_sequences:
            parameters["stop"] = self.stop_sequences
        if messages and messages[-1]["role"] == "assistant":
            parameters["continue_final_message"] = True
        return with_reasoning(parameters, self._effort)

    @property
    def _effort(self) -> Effort:
        if self.thinking.type == "disabled":
            return "none"
        later = (own.output_config.effort for own in self.messages[::-1] if type(own) is UsersTurn)
        return next(filter(None, later), self.output_config.effort)

    @cached_property
    def _read_turns(self) -> tuple[list[Json], Toolbox]:
        toolbox = Toolbox(self.tools)
        return as_messages(self.messages, toolbox), toolbox
