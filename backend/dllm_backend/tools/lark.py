"""Writes a grammar in llguidance's dialect of Lark."""

import json
from typing import Any

from dllm_backend.tools.markers import Markers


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
