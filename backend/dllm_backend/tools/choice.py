"""The tools of a request, and what `tool_choice` lets the model do with them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar import schemas
from dllm_backend.validation import Fields, Text, brief, parse_fields
from dllm_client.protocol import limits

NAME = r"[A-Za-z0-9_.:-]{1,128}"  # templates write it unquoted
ANY_ARGUMENTS = {"type": "object"}
# With any of these, `properties` may not list all that an object can hold.
EXTENDING = {"additionalProperties", "patternProperties", "propertyNames", "minProperties", "$ref"}
EXTENDING |= {"allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}


class Tool(Fields):
    name: Annotated[str, Field(pattern=f"^{NAME}$")]
    description: Text = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    @cached_property
    def schema_of_arguments(self) -> schemas.Prepared:
        """A function takes only the arguments that it names, unless its schema says otherwise."""
        schema: dict[str, Any] = ANY_ARGUMENTS | self.parameters
        if schema["type"] != "object":
            raise InvalidRequest(
                f"the parameters of the tool {self.name} must have the type object"
            )
        named, required = schema.get("properties") or {}, schema.get("required") or []
        is_plain = isinstance(named, dict) and isinstance(required, list)
        if is_plain and EXTENDING.isdisjoint(schema) and set(map(str, required)) <= named.keys():
            schema["additionalProperties"] = False
        return schemas.prepare(schema, f"the tool {self.name}")


@dataclass(frozen=True, slots=True)
class ToolUse:
    shown: list[Any]  # for the chat template, as the request wrote them
    callable: Mapping[str, Tool]
    is_required: bool
    is_parallel: bool

    def is_guaranteed(self, tool: Tool) -> bool:
        return self.is_required or tool.strict

    def schema_for_grammar(self, tool: Tool) -> dict[str, Any]:
        """If one tool needs a grammar, the others' schemas are enforced too, where they compile."""
        try:
            return tool.schema_of_arguments.schema
        except ValueError:
            if self.is_guaranteed(tool):
                raise
            return ANY_ARGUMENTS

    @property
    def needs_grammar(self) -> bool:
        return any(map(self.is_guaranteed, self.callable.values()))


def read_tools(given: object, tool_choice: object, may_be_parallel: bool) -> ToolUse | None:
    """None if the model may call nothing."""
    given = [] if given is None else given
    if not isinstance(given, list) or len(given) > limits.TOOLS:
        raise InvalidRequest(
            f"tools is {brief(given)}: it must be a list of at most {limits.TOOLS} tools"
        )
    tools: dict[str, Tool] = {}
    for index, item in enumerate(given):
        tool = _tool(item, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"tools has two functions named {tool.name}")

    mode, names, is_one_call = _choice(tool_choice, list(tools))
    for name in names:
        if name not in tools:
            raise InvalidRequest(f"tool_choice names {brief(name)}, which is not in tools")
    if mode == "required" and not names:
        raise InvalidRequest("tool_choice is 'required', which needs tools")
    if mode == "none" or not names:
        return None
    is_parallel = may_be_parallel and not is_one_call
    use = ToolUse(
        _shown(given), {name: tools[name] for name in names}, mode == "required", is_parallel
    )
    described = [tool.parameters for tool in use.callable.values()]
    if use.needs_grammar and len(json.dumps(described)) > limits.GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"with a strict or required tool, the parameters of all tools may have "
            f"{limits.GRAMMAR_CHARACTERS} characters"
        )
    return use


def _shown(given: list[Any]) -> list[Any]:
    """A deferred tool can be called, but it is the conversation that describes it, once it is
    needed. So the start of the prompt stays as it was, and in the cache.
    """
    listed = [item for item in given if not item.get("defer_loading")] or given
    return [{"type": "function", "function": item["function"]} for item in listed]


def _tool(item: object, field: str) -> Tool:
    match item:
        case {"type": "function", "function": dict(function), **others}:
            if others.keys() <= {"cache_control", "defer_loading"}:
                return parse_fields(Tool, function, f"{field}.function key")
    raise InvalidRequest(
        f'{field} is {brief(item)}: it must be {{"type": "function", "function": {{...}}}}'
    )


def _choice(choice: object, names: list[str]) -> tuple[str, list[str], bool]:
    """The mode, the names that may be called, and whether that is one call exactly."""
    match choice:
        case "none" | "auto" | "required":
            return str(choice), names, False
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name], True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)},
        }:
            return mode, [_tool(item, "one of tool_choice's tools").name for item in allowed], False
    raise InvalidRequest(
        f"tool_choice is {brief(choice)}: it must be none, auto, required, a function by name, "
        "or allowed_tools"
    )
