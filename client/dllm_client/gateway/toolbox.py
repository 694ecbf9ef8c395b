"""The tools of a Responses request: functions, custom tools, namespaces of them, and a provider's.

A provider's tool, such as web search, has a schema and code that are OpenAI's own. It is left out.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, ConfigDict, Field

from dllm_client.gateway import tools
from dllm_client.gateway.bodies import Json, Many, Part
from dllm_client.protocol.errors import InvalidRequest

PROVIDERS = re.compile(
    r"(web_search|computer)\w*|file_search|mcp|code_interpreter|image_generation|tool_search"
    r"|(local_)?shell|apply_patch|clock|programmatic_tool_calling|video_read"
)


def is_providers(tool: object) -> bool:
    return isinstance(tool, dict) and bool(PROVIDERS.fullmatch(str(tool.get("type"))))


def full_name(namespace: str | None, name: str) -> str:
    """What the model calls it. `functions` is the namespace of those that have none."""
    return name if namespace in (None, "", "functions") else f"{namespace}.{name}"


class OwnTool(Part):
    passed_over = {"async", "defer_loading"}  # both permit something, which we never do

    name: str
    description: str | None = None
    allowed_callers: Many[str] | None = None


class Function(OwnTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None
    output_schema: Json | None = None

    def as_tool(self, name: str, description: str | None) -> Json:
        notes = {"It returns": self.output_schema}
        return tools.as_tool(
            name, description, notes, parameters=self.parameters, strict=self.strict
        )


class Custom(OwnTool):
    type: Literal["custom"]
    format: tools.InputFormat = tools.InputFormat()

    def as_tool(self, name: str, description: str | None) -> Json:
        return tools.custom_tool(name, description, self.format)


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Many[Annotated[Function | Custom, Field(discriminator="type")]]


class ProvidersTool(Part):
    type: Literal["providers"]


Tool = Annotated[
    Function | Custom | Namespace | ProvidersTool,
    Field(discriminator="type"),
    BeforeValidator(lambda tool: {"type": "providers"} if is_providers(tool) else tool),
]


class NamedChoice(Part):
    model_config = ConfigDict(extra="ignore")  # clients may repeat the whole tool

    type: Literal["function", "custom", "namespace"]
    name: str
    namespace: str | None = None


def _own_only(listed: Any) -> Any:
    return [own for own in listed if not is_providers(own)] if isinstance(listed, list) else listed


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Many[NamedChoice], BeforeValidator(_own_only)]


def _not_providers(choice: Any) -> Any:
    if is_providers(choice):
        raise ValueError(f"{choice['type']:.80} is not run here; offer a function of your own")
    return choice


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedChoice | AllowedTools,
    BeforeValidator(_not_providers),
]


class Entry(NamedTuple):
    namespace: str | None
    tool: Function | Custom
    description: str | None


class Toolbox:
    """The tools that the model may call, by its names for them."""

    def __init__(self, lists: Iterable[list[Tool]]) -> None:
        """A later list's tool replaces an earlier list's."""
        self.entries: dict[str, Entry] = {}
        for listed in lists:
            own: dict[str, Entry] = {}
            for entry in (entry for tool in listed for entry in _entries(tool)):
                name = full_name(entry.namespace, entry.tool.name)
                if own.setdefault(name, entry) is not entry:
                    raise InvalidRequest(f"tools has two functions named {name!a:.80}")
            self.entries |= own

    def parameters(self, choice: ToolChoice) -> Json:
        listed = [own.tool.as_tool(name, own.description) for name, own in self.entries.items()]
        return {"tools": listed, "tool_choice": self._choice(choice)}

    def _choice(self, choice: ToolChoice) -> str | Json:
        if isinstance(choice, AllowedTools):
            names = [name for own in choice.tools for name in self._names(own)]
            return tools.allowed_choice(choice.mode, names)
        if isinstance(choice, str):
            return choice
        names = self._names(choice)
        return (
            tools.choice_of(*names) if len(names) == 1 else tools.allowed_choice("required", names)
        )

    def _names(self, choice: NamedChoice) -> list[str]:
        if choice.type == "namespace":
            return [name for name, own in self.entries.items() if own.namespace == choice.name]
        return [full_name(choice.namespace, choice.name)]


def _entries(tool: Tool) -> list[Entry]:
    if isinstance(tool, ProvidersTool):
        return []
    namespace, members = (tool, tool.tools) if isinstance(tool, Namespace) else (None, [tool])
    entries = [
        Entry(namespace.name if namespace else None, own, own.description)
        for own in members
        if own.allowed_callers is None or "direct" in own.allowed_callers
    ]
    if namespace and namespace.description and entries:  # once, since it may be long
        about = f"About {namespace.name}: {namespace.description}\n{entries[0].description or ''}"
        entries[0] = entries[0]._replace(description=about.rstrip())
    return entries
