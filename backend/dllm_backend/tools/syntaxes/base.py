"""What a syntax of tool calls says: its markers, how to read a call, and a grammar for one."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from dllm_backend.tools.choice import Tool
from dllm_backend.tools.markers import Markers

JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.S)
ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
Messages = list[dict[str, Any]]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """The methods return expressions, to be joined by spaces or by "|"."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._rules: dict[str, str] = {}
        self._included: list[dict[str, Any]] = []

    def rule(self, expression: str = "", *, lazy: bool = False) -> str:
        """A recursive rule is made empty, and then defined."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = f"{name}{'[lazy]' * lazy}: {expression}"
        return name

    def define(self, name: str, expression: str) -> None:
        self._rules[name] = f"{name}: {expression}"

    def marker(self, marker: str) -> str:
        """Text never matches an added token, so such a marker goes by its id."""
        ids = self._markers.ids
        return f"<[{ids[marker]}]>" if marker in ids else literal(marker)

    def text_until(self, marker: str) -> str:
        """Any text, and then the marker."""
        return self.rule(f"TEXT {self.marker(marker)}", lazy=marker not in self._markers.ids)

    def json(self, schema: dict[str, Any]) -> str:
        """Spaced as chat templates write it. The schema has been through `schemas.prepare`."""
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return self.rule("%json " + json.dumps(schema | {"x-guidance": spacing}))

    def include(self, grammar: str) -> str:
        """A whole grammar, as LLMatcher's functions write it."""
        (own,) = json.loads(grammar)["grammars"]
        name = f"included_{len(self._included)}"
        self._included.append(own | {"name": name})
        return f"@{name}"

    def source(self, start: str) -> str:
        text = "\n".join([f"start: {start}", "TEXT: /(?s:.*)/", *self._rules.values()])
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": text}, *self._included]})


class Syntax(ABC):
    """A call's body is the text between `opening` and `closing`, with its markers signed."""

    name: ClassVar[str]
    opening: ClassVar[str]
    closing: ClassVar[str]
    separator: ClassVar[str] = ""  # between two calls
    section: ClassVar[tuple[str, ...]] = ()  # the markers before and after all of them
    result: ClassVar[tuple[str, ...]] = ()  # those before and after a tool's result
    others: ClassVar[tuple[str, ...]] = ()

    def __init__(self, markers: Markers) -> None:
        self._markers = markers

    @classmethod
    def all_markers(cls) -> tuple[str, ...]:
        return cls.opening, cls.closing, *cls.section, *cls.result, *cls.others

    @abstractmethod
    def parse(self, body: str, tools: Mapping[str, Tool]) -> tuple[str, str]:
        """The function's name, and its arguments as JSON. Raises ValueError."""

    @abstractmethod
    def grammar(self, lark: Lark, name: str, schema: dict[str, Any]) -> str:
        """For the bodies of all valid calls to one function."""

    def ends_in_string(self, body: str) -> bool:
        """Whether the body ends inside a string, so that a closing marker there is only text."""
        return '"' in JSON_STRING.sub("", body)

    def adapt(self, messages: Messages, options: dict[str, Any]) -> Messages:
        """For a chat template that needs more than OpenAI's form. It may add options."""
        return messages


def read_json(text: str) -> Any:
    """Strings may hold raw line breaks, as models write them. Numbers must be finite."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not a finite number")
        return value

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite, strict=False)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def as_arguments(text: str) -> str:
    """A JSON object that any client can parse, spelled as it was written. Raises ValueError."""
    if (value := read_json(text.strip() or "null")) is None:
        return "{}"
    if not isinstance(value, dict):
        raise ValueError("the arguments are not an object")
    return JSON_STRING.sub(lambda string: string[0].translate(ESCAPES), text)


def write_json(value: object) -> str:
    """An escaped half of a surrogate pair stays escaped."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()


def whole_match(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text, re.S)):
        raise ValueError("not a call")
    return match
