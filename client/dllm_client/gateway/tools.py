"""The kinds of tool that the APIs have, as the one kind that a model knows: a function."""

import json
from collections.abc import Mapping
from typing import Literal

from dllm_client.gateway.bodies import Json, Part


class InputFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


def as_tool(
    name: str, description: str | None, notes: Mapping[str, object], **rest: object
) -> Json:
    """`notes` have no place in a function, so those that are given join its description."""
    lines = [description] + [f"{lead}: {_spelled(own)}" for lead, own in notes.items() if own]
    fields = {"name": name, "description": "\n".join(filter(None, lines)) or None, **rest}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def custom_tool(name: str, description: str | None, form: InputFormat) -> Json:
    """It takes one text. A regex is enforced, and a Lark grammar only shown."""
    text: Json = {"type": "string"}
    if is_regex := form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    notes = {} if is_regex else {"The input must follow this Lark grammar": form.definition}
    return as_tool(name, description, notes, parameters=parameters, strict=is_regex or None)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text})


def custom_input(arguments: str) -> str:
    """A model may give its one text another name. With any other arguments, the tool gets those."""
    match list(json.loads(arguments).values()):
        case [str(text)]:
            return text
    return arguments


def choice_of(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed_choice(mode: str, names: list[str]) -> Json:
    allowed = {"mode": mode, "tools": list(map(choice_of, names))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _spelled(note: object) -> str:
    return note if isinstance(note, str) else json.dumps(note, ensure_ascii=False)
