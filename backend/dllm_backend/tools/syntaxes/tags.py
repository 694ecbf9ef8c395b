"""Nemotron's, with one tag per argument. A string stands bare, and any other value as JSON:

<tool_call>
<function=f>
<parameter=a>
x
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping
from typing import Any

from dllm_backend.grammar import schemas
from dllm_backend.tools.choice import NAME, Tool
from dllm_backend.tools.syntaxes.base import Lark, literal, read_json, whole_match, write_json
from dllm_backend.tools.syntaxes.hermes import Hermes

END = "\n</parameter>\n"
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as in past calls
PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)


class Tags(Hermes):
    name = "tags in <tool_call>"

    def parse(self, body: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
        text = self._markers.restore(body)
        name, inner = whole_match(rf"\s*<function=({NAME})>(.*)</function>\s*", text).groups()
        if inner.lstrip().startswith("{"):
            return name, inner.strip()
        root = tools[name].parameters if name in tools else {}
        described = schemas.properties(root)
        members = []
        at = 0
        while match := PARAMETER.match(inner, at):
            own = schemas.followed(root, described.get(match[1]))
            members.append(f"{write_json(match[1])}: {_as_json(match[2], own)}")
            at = match.end()
        if inner[at:].strip():
            raise ValueError("not a call")
        return name, "{" + ", ".join(members) + "}"

    def grammar(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        head, tail = literal(f"\n<function={name}>\n"), literal("</function>\n")
        members = schemas.members(schema) if schemas.has_only_named_refs(schema) else None
        if members is None or any(re.search(r"^$|[>\n]", key) for key, _, _ in members):
            return f"{head} {lark.json(schema)} {tail}"  # tags can't say it
        parts = []
        for key, own, is_required in members:
            if _is_any_text(own):
                value = lark.text_until("</parameter>") + " " + literal("\n")
            elif words := _bare_words(own):
                value = lark.rule(" | ".join(literal(word + END) for word in words))
            else:
                value = lark.json(schemas.inside(schema, own)) + " " + literal(END)
            member = lark.rule(literal(f"<parameter={key}>\n") + " " + value)
            parts.append(member if is_required else f"{member}?")
        return " ".join([head, *parts, tail])

    def ends_in_string(self, body: str) -> bool:
        return body.rfind("<parameter=") > body.rfind("</parameter>")


def _is_any_text(schema: object) -> bool:
    return schemas.constraints(schema) == {"type": "string"}


def _bare_words(schema: object) -> list[str]:
    words = schemas.words(schema)
    return words if all(re.fullmatch(r'[^"<\n]+', word) for word in words) else []


def _as_json(value: str, schema: object) -> str:
    """A string that a grammar holds to a pattern or a length is written in quotes."""
    as_json = PYTHON_LITERALS.get(value.strip(), value.strip())
    try:
        parsed = read_json(as_json)
    except ValueError:
        return write_json(value)
    kinds = schemas.types(schema)
    is_text = kinds - {"null"} == {"string"} or value in _bare_words(schema)
    if as_json != value.strip() and "string" in kinds:  # a word, unless the schema has its type too
        is_text = ("null" if parsed is None else "boolean") not in kinds
    is_json = isinstance(parsed, str) or (parsed is None and "null" in kinds)
    return write_json(value) if _is_any_text(schema) or (is_text and not is_json) else as_json
