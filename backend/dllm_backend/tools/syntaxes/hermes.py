"""SDAR, Dream, Fast-dLLM, LLaDA2.0 and 2.1, and Qwen:

<tool_call>
{"name": "f", "arguments": {"a": "x"}}
</tool_call>
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from dllm_backend.tools.choice import Tool
from dllm_backend.tools.syntaxes.base import (
    Lark,
    Syntax,
    literal,
    read_json,
    whole_match,
    write_json,
)

USUAL_ORDER = r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"\s*:(.*)\}'


class Hermes(Syntax):
    name = "JSON in <tool_call>"
    opening, closing, separator = "<tool_call>", "</tool_call>", "\n"
    result = "<tool_response>", "</tool_response>"

    def parse(self, body: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
        text = self._markers.restore(body).strip()
        match read_json(text):
            case {"name": str(name), "arguments": str(quoted)}:
                return name, write_json(read_json(quoted.strip() or "null"))
            case {"name": str(name), "arguments": arguments}:
                with contextlib.suppress(ValueError):  # as written, so that numbers keep digits
                    read_json(written := whole_match(USUAL_ORDER, text)[1].strip())
                    return name, written
                return name, write_json(arguments)
            case {"name": str(name), "parameters": arguments}:
                return name, write_json(arguments)
            case {"name": str(name), **others} if not others:
                return name, "{}"
        raise ValueError("not a call")

    def grammar(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        head = f'\n{{"name": "{name}", "arguments": '
        return " ".join([literal(head), lark.json(schema), literal("}\n")])
