"""How a model writes calls and thoughts. Its chat template and its vocabulary tell us."""

import contextlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from dllm_backend.tokenizer.chat_template import ASKED, QUESTION, ChatTemplate
from dllm_backend.tools.markers import THOUGHTS, Markers
from dllm_backend.tools.showing import Function, choose_way
from dllm_backend.tools.syntaxes import SYNTAXES
from dllm_backend.tools.syntaxes.base import Messages, Syntax, read_json, write_json
from dllm_backend.tools.syntaxes.hermes import Hermes

KNOWN_MARKERS = {marker for syntax in SYNTAXES for marker in syntax.all_markers()}
THOUGHT_MARKERS = {marker for thought in THOUGHTS for marker in (thought.opening, thought.closing)}
KNOWN_MARKERS |= THOUGHT_MARKERS
PROBE_CALL = "probe_tool", {"city": "Oslo", "days": 2}
INSTRUCTIONS = """You can call these functions:
{tools}
To call one, write
<tool_call>
{{"name": "its name", "arguments": {{"an argument": "its value"}}}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>.

"""


class Dialect:
    def __init__(self, template: ChatTemplate, added_ids: Mapping[str, int]) -> None:
        self.markers = markers = Markers({m: added_ids[m] for m in KNOWN_MARKERS & {*added_ids}})
        candidates = (syntax(markers) for syntax in SYNTAXES)
        own = next((syntax for syntax in candidates if self._is_written(syntax, template)), None)
        self.syntax: Syntax = own or Instructed(markers)
        thoughts = (t for t in THOUGHTS if t.opening in markers.ids or template.mentions(t.closing))
        self.thought = next(thoughts, None)
        self._way = choose_way(partial(self._with_tool, template))

    def shown(self, tool: Any) -> Any:
        """As the template must get it."""
        match tool:
            case {"function": dict(function)}:
                return tool | {"function": self._way(function)}
        return tool

    def _with_tool(self, template: ChatTemplate, function: Function) -> str:
        options = {"tools": [{"type": "function", "function": function}]}
        try:
            return template.render(self.syntax.adapt([dict(ASKED)], options), options)
        except ValueError:
            return ""

    def _is_written(self, syntax: Syntax, template: ChatTemplate) -> bool:
        """Whether a call that the template writes comes back whole through this syntax."""
        name, arguments = PROBE_CALL
        call = {"id": "0", "type": "function", "function": {"name": name, "arguments": arguments}}
        messages: Messages = [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": QUESTION, "tool_call_id": "0"},
        ]
        opening, closing = (self.markers.signed(m) for m in (syntax.opening, syntax.closing))
        with contextlib.suppress(ValueError):
            text = self.markers.sign_all(template.render(syntax.adapt(messages, {}), {}))
            bodies = re.findall(f"{re.escape(opening)}(.*?){re.escape(closing)}", text, re.S)
            for body in bodies[-1:]:
                found_name, found = syntax.parse(body, {})
                return (found_name, read_json(found)) == PROBE_CALL
        return False


class Instructed(Hermes):
    """For a template that would drop tools and calls: they are written into the messages' text."""

    name = "not in the template, so explained in the first message"

    def adapt(self, messages: Messages, options: dict[str, Any]) -> Messages:
        roles: list[str] = []
        contents: list[list[Any]] = []  # of texts, and the parts that stand for images
        follows_result = False
        for message in messages:
            given = message["content"]
            is_result = message["role"] == "tool"
            own = [given] if isinstance(given, str) else [part.get("text", part) for part in given]
            for call in message.get("tool_calls") or ():
                body = write_json({key: call["function"][key] for key in ("name", "arguments")})
                own.append("\n" * any(own) + f"{self.opening}\n{body}\n{self.closing}")
            if is_result:
                own = [f"{self.result[0]}\n", *own, f"\n{self.result[1]}"]
            if is_result and follows_result:
                contents[-1] += ["\n", *own]
            else:
                roles.append("user" if is_result else message["role"])
                contents.append(own)
            follows_result = is_result
        if tools := options.pop("tools", None):
            contents[0].insert(0, INSTRUCTIONS.format(tools="\n".join(map(write_json, tools))))
        return [
            {"role": r, "content": _joined(own)} for r, own in zip(roles, contents, strict=True)
        ]


def _joined(parts: list[Any]) -> str | list[Any]:
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
