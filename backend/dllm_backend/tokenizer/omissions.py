"""Finds what a chat template would leave out, such as a message whose role it does not know.

The conversation is rendered a second time, with a numbered mark in place of each of its pieces.
Thoughts have none, since templates leave out the older ones on purpose.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.tools.syntaxes.base import Messages
from dllm_backend.validation import brief

ROLES = ("system", "user", "assistant", "tool")
MARK = f"m{secrets.token_hex(4)}x"  # which survives any quoting, and is a valid name of a tool
MARKED = re.compile(rf"{MARK}(\d+)x", re.IGNORECASE)

Render = Callable[[Messages, dict[str, Any]], str]


def refuse_omissions(
    render: Render, messages: Messages, options: Mapping[str, Any], *, lists_tools: bool
) -> None:
    """A template that writes calls, yet never `lists_tools`, is for a model that knows its own."""
    pieces: list[str] = []  # by number: how a refusal names each

    def mark(piece: str) -> str:
        pieces.append(piece)
        return f"{MARK}{len(pieces) - 1}x"

    outline = [_outline(message, index, mark) for index, message in enumerate(messages)]
    options = dict(options)
    if options.get("tools"):
        parameters = {"type": "object", "properties": {}}
        tool = {
            "name": mark("the tools") if lists_tools else "f",
            "description": "",
            "parameters": parameters,
        }
        options["tools"] = [{"type": "function", "function": tool}]
    try:
        written = set(map(int, MARKED.findall(render(outline, options))))
    except InvalidRequest:
        return  # it demands something of the text itself, and the real text has passed
    for number, piece in enumerate(pieces):
        if number not in written:
            raise InvalidRequest(f"the chat template would leave out {piece}")


def _outline(message: dict[str, Any], index: int, mark: Callable[[str], str]) -> dict[str, Any]:
    role, content, field = message.get("role"), message.get("content"), f"messages[{index}]"
    if role == "tool":
        name = f"{field}; put a tool's result directly after its call"
    elif role in ROLES:
        name = f"{field}, which is the {role}'s"
    else:
        name = f"{field}, whose role is {brief(role)}; the usual ones are {', '.join(ROLES)}"
    outline = dict(message)
    if isinstance(content, list):
        outline["content"] = [
            part | {"text": mark(name)} if "text" in part else part for part in content
        ]
    elif content or role != "assistant":
        outline["content"] = mark(name)
    if calls := message.get("tool_calls"):
        outline["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": {"a": mark(f"a call of {field}")}}}
            for call in calls
        ]
    return outline
