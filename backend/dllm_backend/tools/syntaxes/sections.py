"""LLaDA2.2, with all calls inside one section:

<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": "x"}<|tool_call_end|>
"""

import re
from collections.abc import Mapping
from typing import Any

from dllm_backend.tools.choice import NAME, Tool
from dllm_backend.tools.syntaxes.base import (
    Lark,
    Messages,
    Syntax,
    literal,
    whole_match,
    write_json,
)

ARGUMENTS = "<|tool_call_argument_begin|>"


class Sections(Syntax):
    name = "JSON in a section of calls"
    opening, closing = "<|tool_call_begin|>", "<|tool_call_end|>"
    section = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    others = (ARGUMENTS,)

    def parse(self, body: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
        middle = re.escape(self._markers.signed(ARGUMENTS))
        name, arguments = whole_match(rf"\s*functions\.({NAME}):\d+\s*{middle}(.*)", body).groups()
        return name, self._markers.restore(arguments).strip()

    def grammar(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        parts = literal(f"functions.{name}:"), "/[0-9]{1,4}/", lark.marker(ARGUMENTS)
        return " ".join([*parts, lark.json(schema)])

    def adapt(self, messages: Messages, options: dict[str, Any]) -> Messages:
        """The template writes a call's id where its name belongs, and takes the tools as text."""
        if options.get("tools"):
            options.setdefault("tools_ts_str", write_json(options["tools"]))
        own_ids: dict[str, str] = {}
        count = 0
        for message in messages:
            for call in message.get("tool_calls") or ():
                own = f"functions.{call['function']['name']}:{count}"
                own_ids[str(call.get("id"))] = own
                call["id"] = own
                count += 1
            if (answered := str(message.get("tool_call_id"))) in own_ids:
                message["tool_call_id"] = own_ids[answered]
        return messages
