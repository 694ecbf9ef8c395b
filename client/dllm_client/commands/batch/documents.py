"""Reads a JSON array an item at a time, where `json.load` would hold them all."""

import json
import re
from collections.abc import Iterator
from typing import IO

from dllm_client.commands.batch.source import PIECE, from_start

SPACE = re.compile(r"[ \t\n]*")
LONGEST_WORD = 16  # a literal, an escape or a number's end that a piece may have cut


def document_items(text: IO[str]) -> Iterator[object]:
    """Of a text that is an array, or one object that is spread over lines. Raises ValueError."""
    reader = _Reader(from_start(text))
    if not reader.take("["):
        item, written = reader.value()
        if "\n" not in written:
            raise ValueError("it is a line of JSON Lines")
        yield item
    elif not reader.take("]"):
        yield reader.value()[0]
        while reader.take(","):
            yield reader.value()[0]
        if not reader.take("]"):
            raise reader.error("Expecting ',' delimiter")
    if reader.peek():
        raise reader.error("Extra data")


class _Reader:
    def __init__(self, text: IO[str]) -> None:
        self._text, self._decoder = text, json.JSONDecoder()
        self._held, self._at = "", 0
        self._line, self._column = 1, 1  # of what is held

    def peek(self) -> str:
        """The next character that is no space, or "" at the end."""
        while True:
            self._at += len(SPACE.match(self._held, self._at)[0])  # type: ignore[index]
            if self._at < len(self._held) or not self._read_on():
                return self._held[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self._at += is_next
        return is_next

    def value(self) -> tuple[object, str]:
        """With its text."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except RecursionError:
                raise self.error("Nested too deeply") from None
            except json.JSONDecodeError as fault:
                may_be_cut = fault.msg.startswith("Unterminated") or self._is_near_end(fault.pos)
                if not (may_be_cut and self._read_on()):
                    self._at = fault.pos
                    raise self.error(fault.msg) from None
            else:
                if not (self._is_near_end(end) and self._read_on()):
                    start, self._at = self._at, end
                    return value, self._held[start:end]

    def error(self, reason: str) -> ValueError:
        return ValueError("{}: line {} column {}".format(reason, *self._place()))

    def _is_near_end(self, index: int) -> bool:
        return index + LONGEST_WORD > len(self._held)

    def _read_on(self) -> bool:
        """At least doubles what is unread, so that a long value is not parsed too often."""
        if more := self._text.read(max(PIECE, len(self._held) - self._at)):
            self._line, self._column = self._place()
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)

    def _place(self) -> tuple[int, int]:
        if breaks := self._held.count("\n", 0, self._at):
            return self._line + breaks, self._at - self._held.rindex("\n", 0, self._at)
        return self._line, self._column + self._at
