"""Markers, such as <tool_call>, in an answer's text. A vocabulary may have them as tokens."""

import re
from collections.abc import Collection, Iterable, Mapping

# A marker that came as its own token has this in place of its "<". No tokenizer can decode to a
# lone surrogate, so text that merely spells the marker is never taken for it.
TOKEN_SIGN = "\ud800"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has those that are tokens. The others are plain text."""
        self.ids = ids
        self._signed = any_of(map(self.signed, ids))

    def signed(self, marker: str) -> str:
        """As it stands in the text that the parsers read."""
        return TOKEN_SIGN + marker[1:] if marker in self.ids else marker

    def sign_all(self, text: str) -> str:
        return any_of(self.ids).sub(lambda marker: self.signed(marker[0]), text)

    def restore(self, text: str, skipped: Collection[int] = ()) -> str:
        def spell(signed: re.Match[str]) -> str:
            marker = "<" + signed[0][1:]
            return "" if self.ids[marker] in skipped else marker

        return self._signed.sub(spell, text) if TOKEN_SIGN in text else text
