"""Markers that set tool calls and reasoning apart in an answer, such as <tool_call> or <think>.

A vocabulary may have each as one token, or spell it as plain text.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# A marker that came as its own token has this in place of its "<". No tokenizer can decode to a
# lone surrogate, so text that merely spells the marker is never taken for it.
TOKEN_SIGN = "\ud800"

# Where an answer starts: before a thought that the model may write, inside one, or after one.
Place = Literal["before", "inside", "after"]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` has those that are tokens. The others are plain text."""
        self.ids = ids
        self._signed = any_of(map(self.signed, ids))

    def signed(self, marker: str) -> str:
        """The marker as the parsers see it: with TOKEN_SIGN, if it is a token."""
        return TOKEN_SIGN + marker[1:] if marker in self.ids else marker

    def sign_all(self, text: str) -> str:
        return any_of(self.ids).sub(lambda marker: self.signed(marker[0]), text)

    def restore(self, text: str, skipped: Collection[int] = ()) -> str:
        def spell(signed: re.Match[str]) -> str:
            marker = "<" + signed[0][1:]
            return "" if self.ids[marker] in skipped else marker

        return self._signed.sub(spell, text) if TOKEN_SIGN in text else text


@dataclass(frozen=True, slots=True)
class Thought:
    opening: str
    closing: str
    header: str = ""  # plain text that follows the opening

    def place_after(
        self, prompt: Sequence[int], tail: str, markers: Markers, stops: Collection[int]
    ) -> Place:
        """`tail` is the text of the prompt's last few tokens."""
        if tail.rstrip().endswith(self.closing):
            return "after"
        if self.opening not in markers.ids:
            return "inside" if tail.rstrip().endswith(self.opening) else "before"
        opening = markers.ids[self.opening]
        bounds = {opening, markers.ids.get(self.closing), *stops}
        last = next((token for token in reversed(prompt) if token in bounds), None)
        return "inside" if last == opening else "before"


THOUGHTS = Thought("<|channel>", "<channel|>", "thought\n"), Thought("<think>", "</think>")
