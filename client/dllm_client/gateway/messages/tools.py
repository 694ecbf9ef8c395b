"""The tools of a Messages request.

A provider's tool, such as web search, is one whose schema is Anthropic's own. It is left out.
"""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dllm_client.gateway import tools
from dllm_client.gateway.bodies import Echoed, Json, Many, Part
from dllm_client.protocol.errors import InvalidRequest

PROVIDERS = re.compile(r"\w+_20\d{6}|tool_search_tool_\w+|mcp_toolset")


class OwnTool(Part):
    passed_over = {"cache_control", "eager_input_streaming"}

    type: Literal["custom"]
    name: str
    description: str | None = None
    input_schema: Json = {}
    input_examples: Many[Json] = []
    strict: bool | None = None
    defer_loading: bool = False
    allowed_callers: Many[str] = ["direct"]

    def as_tool(self) -> Json:
        notes, schema = {"Examples of its input": self.input_examples}, self.input_schema
        return tools.as_tool(
            self.name, self.description, notes, strict=self.strict, parameters=schema
        )


class ProvidersTool(Echoed):
    type: Literal["providers"]
    name: str = ""


def _typed(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    kind = tool.get("type") or "custom"
    return tool | {"type": "providers" if PROVIDERS.fullmatch(str(kind)) else kind}


Tool = Annotated[OwnTool | ProvidersTool, Field(discriminator="type"), BeforeValidator(_typed)]


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolbox:
    """Follows the tools through a conversation, whose blocks may load, add and remove them."""

    def __init__(self, listed: Iterable[Tool]) -> None:
        listed = list(listed)
        self._own = [own for own in listed if isinstance(own, OwnTool)]
        self._by_name = {tool.name: tool for tool in self._own}
        self._providers = {own.name for own in listed if isinstance(own, ProvidersTool)}
        self._described: set[str] = set()
        self._removed: set[str] = set()

    def describe(self, name: str) -> str:
        """The text that stands for a reference to the tool. A deferred one is seen only there."""
        self._removed.discard(name)
        if (tool := self._by_name.get(name)) is None:
            return f"The tool {name} is not available."
        if not self._is_deferred(tool) or name in self._described:
            return f"The tool {name} is available."
        self._described.add(name)
        function = json.dumps(tool.as_tool()["function"], ensure_ascii=False)
        return f"This tool is now available: {function}"

    def add(self, tool: Tool) -> str:
        if isinstance(tool, OwnTool):
            deferred = tool.model_copy(update={"defer_loading": True})
            self._own = [*(own for own in self._own if own.name != tool.name), deferred]
            self._by_name[tool.name] = deferred
            self._described.discard(tool.name)
        return self.describe(tool.name)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def parameters(self, choice: ToolChoice) -> Json:
        """Once the conversation has been read."""
        if choice.type == "tool" and choice.name in self._providers:
            raise InvalidRequest(
                f"tool_choice names {choice.name!a:.80}, which is not run here; "
                "offer a tool of your own"
            )
        usable = [tool for tool in self._own if "direct" in tool.allowed_callers]
        listed = [
            tool.as_tool() | ({"defer_loading": True} if self._is_hidden(tool, choice) else {})
            for tool in usable
        ]
        mode = "required" if choice.type == "any" else choice.type
        chosen: str | Json = tools.choice_of(choice.name) if mode == "tool" else mode
        if self._removed and mode in ("auto", "required"):
            left = [tool.name for tool in usable if tool.name not in self._removed]
            chosen = tools.allowed_choice(mode, left)
        is_parallel = not choice.disable_parallel_tool_use
        return {"tools": listed, "tool_choice": chosen, "parallel_tool_calls": is_parallel}

    def _is_deferred(self, tool: OwnTool) -> bool:
        """The provider's search is left out, so the tools that it would find are shown at once."""
        return tool.defer_loading and not any("tool_search" in own for own in self._providers)

    def _is_hidden(self, tool: OwnTool, choice: ToolChoice) -> bool:
        is_unseen_choice = tool.name == choice.name and tool.name not in self._described
        return self._is_deferred(tool) and not is_unseen_choice
