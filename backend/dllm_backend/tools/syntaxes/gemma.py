"""DiffusionGemma's. Keys stand bare, and strings between two markers, with no escapes:

<|tool_call>call:f{a:<|"|>x<|"|>,n:1}<tool_call|>
"""

import re
from collections.abc import Mapping
from typing import Any

from dllm_backend.grammar import schemas
from dllm_backend.tools.choice import NAME, Tool
from dllm_backend.tools.syntaxes.base import (
    JSON_STRING,
    Lark,
    Messages,
    Syntax,
    literal,
    whole_match,
    write_json,
)

QUOTE = '<|"|>'
# A key may hold colons, as `og:title` does. It ends at the first that a value follows.
KEY = r'[^\s{}\[\],:"<\ud800][^{},"<\ud800]*?'
VALUE_START = r'\s*(?:["<\ud800{\[]|(?:-?\d[\d.eE+-]*|true|false|null)\s*[,}])'
BARE_KEY = rf"(?!.*:\s*\[){KEY}(?<!\s)"  # one that is read back as it was written


class Gemma(Syntax):
    name = "Gemma's notation"
    opening, closing = "<|tool_call>", "<tool_call|>"
    result = "<|tool_response>", "<tool_response|>"
    others = QUOTE, "<|tool>", "<tool|>"

    def parse(self, body: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
        """JSON passes as it is, so a value may be in either notation."""
        name, arguments = whole_match(rf"\s*call:({NAME})\s*(\{{.*\}})\s*", body).groups()

        def as_json(part: re.Match[str]) -> str:
            text = part[1] if part[1] is not None else part[3]
            restored = self._markers.restore(part[0] if text is None else text)
            return restored if text is None else write_json(restored)

        bare_key = rf"(?<=[{{,])\s*({KEY})(?<!\s)\s*+(?=:{VALUE_START})"
        return name, re.sub(f"{self._strings}|{bare_key}", as_json, arguments, flags=re.S)

    def grammar(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        rules = _Rules(lark, schema, QUOTE in self._markers.ids)
        has_rules = schemas.has_only_named_refs(schema)
        arguments = rules.value(schema) if has_rules else lark.json(schema)
        return f"{literal(f'call:{name}')} {arguments}"

    def ends_in_string(self, body: str) -> bool:
        return '"' in re.sub(self._strings, "", body, flags=re.S)

    def adapt(self, messages: Messages, options: dict[str, Any]) -> Messages:
        """The template would write text beside a call after its result, and end the turn there."""
        adapted: Messages = []
        names: dict[str, str] = {}
        for message in messages:
            for call in message.get("tool_calls") or ():
                names[str(call.get("id"))] = call["function"]["name"]
            # It looks for a result's name only in the last message with calls.
            if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
                message = message | {"name": name}
            if message.get("tool_calls") and message["content"]:
                adapted.append({k: v for k, v in message.items() if k != "tool_calls"})
                message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
            adapted.append(message)
        return adapted

    @property
    def _strings(self) -> str:
        quote = re.escape(self._markers.signed(QUOTE))
        return f"{quote}(.*?){quote}|({JSON_STRING.pattern})"


class _Rules:
    """A schema as rules for the notation. What it has no rule for is written as JSON."""

    def __init__(self, lark: Lark, root: dict[str, Any], quote_is_token: bool) -> None:
        self._lark, self._root = lark, root
        self._quote = lark.marker(QUOTE)
        self._character = "(?s:.)" if quote_is_token else "[^<]"
        self._by_ref: dict[str, str] = {}

    def value(self, schema: object) -> str:
        lark = self._lark
        if (members := schemas.members(schema)) is not None:
            return self._object(members)
        if (words := schemas.words(schema)) and all(word and "<" not in word for word in words):
            return f"{self._quote} ({' | '.join(map(literal, words))}) {self._quote}"
        match schemas.constraints(schema):
            case {"$ref": str(ref), **others} if not others:
                if ref not in self._by_ref:
                    self._by_ref[ref] = name = lark.rule()
                    lark.define(name, self.value(schemas.resolve(self._root, ref)))
                return self._by_ref[ref]
            case {"type": list(kinds), **others} if "enum" not in others and "const" not in others:
                typed = [others | {"type": kind} for kind in kinds]
                scalars = {"null", "boolean"}  # to which no other keyword applies
                options = [
                    {"type": own["type"]} if own["type"] in scalars else own for own in typed
                ]
                return lark.rule(" | ".join(map(self.value, options)))
            case {"anyOf": list(options), **others} if not others and all(options):
                return lark.rule(" | ".join(map(self.value, options)))
            case {"type": "string", **sizes} if sizes.keys() <= {"minLength", "maxLength"}:
                min_count, max_count = sizes.get("minLength", 0), sizes.get("maxLength", "")
                return f"{self._quote} /{self._character}{{{min_count},{max_count}}}/ {self._quote}"
            case {"type": "array", "items": dict(items), **sizes} if (
                sizes.keys() <= {"minItems", "maxItems"} and 1 < sizes.get("maxItems", 2) <= 64
            ):
                item = lark.rule(self.value(items))
                min_count = sizes.get("minItems", 0)
                max_count = sizes["maxItems"] - 1 if "maxItems" in sizes else ""
                some = f'({item} ("," {item}){{{max(0, min_count - 1)},{max_count}}})'
                return f'"[" {some}{"" if min_count else "?"} "]"'
        return lark.json(schemas.inside(self._root, schema))

    def _object(self, members: list[tuple[str, object, bool]]) -> str:
        """In the template's order. Built from the end, with a comma before all but the first."""
        first = later = '"}"'
        for key, own, is_required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            written = key if re.fullmatch(BARE_KEY, key) else write_json(key)
            member = self._lark.rule(f"{literal(written + ':')} {self.value(own)} {later}")
            first = self._lark.rule(member if is_required else f"{member} | {first}")
            later = self._lark.rule(f'"," {member}' + ("" if is_required else f" | {later}"))
        return f'"{{" {first}'
