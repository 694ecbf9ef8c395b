"""Splits a growing answer into its reasoning, its text and its tool calls."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from dllm_backend.outputs.stops import started
from dllm_backend.request import ToolCall
from dllm_backend.tokenizer.dialect import Dialect
from dllm_backend.tools.choice import ToolUse
from dllm_backend.tools.markers import any_of
from dllm_backend.tools.syntaxes.base import read_json
from dllm_backend.tools.thoughts import Place


@dataclass(slots=True)
class Parts:
    """What has been parsed, and not yet taken."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class MessageParser:
    """The result does not depend on how the text is cut up. Whitespace next to a thought or a call
    is dropped, so any at the end of the text is held until more follows.

    Each state reads what it can of `_rest`, and returns whether the next one should go on.
    """

    def __init__(
        self,
        dialect: Dialect,
        use: ToolUse | None,
        place: Place | None,
        skipped: frozenset[int],
        separates: bool,
    ) -> None:
        """`place` is None if no thought is looked for. Unless it `separates`, one stays text."""
        self.parts = Parts()
        self.has_called = self.is_over = False
        self._syntax, self._use, self._markers = dialect.syntax, use, dialect.markers
        self._skipped, self._rest, self._is_final = skipped, "", False
        self._separates = separates
        self._has_text, self._gap = False, ""  # the gap is for text on both sides of calls
        self._strips = separates and place == "inside"  # whitespace at the start of `_rest`
        self._before_call, self._searched = "", 0
        self._state: Callable[[], bool] = self._answer

        signed, syntax = dialect.markers.signed, dialect.syntax
        self._in_answer: dict[str, Callable[[str], None]] = {}
        if use:
            self._in_answer[signed(syntax.opening)] = self._open_call
            self._in_answer |= dict.fromkeys(map(signed, syntax.section), self._pass_over)
        if place and (thought := dialect.thought):
            self._thought_opening = signed(thought.opening) + thought.header
            self._thought_closing = signed(thought.closing)
            self._state = {"before": self._start, "inside": self._thought}.get(place, self._answer)
            self._is_skipped = dialect.markers.ids.get(thought.opening) in skipped
            if self._is_skipped:
                # A special token is never talked about, so it opens a thought wherever it stands.
                self._in_answer[self._thought_opening] = self._open_thought

    def feed(self, text: str, *, final: bool = False) -> None:
        self._rest, self._is_final = self._rest + text, final
        while not self.is_over and self._state():
            pass

    def _start(self) -> bool:
        text = self._rest.lstrip()
        if text.startswith(self._thought_opening):
            read, opening, self._rest = self._rest.partition(self._thought_opening)
            self._open_thought(read + opening)
        elif self._thought_opening.startswith(text) and not self._is_final:
            return False
        else:
            self._state = self._answer
        return True

    def _thought(self) -> bool:
        text, space, marker = self._read_until([self._thought_closing])
        if self._separates:
            self.parts.reasoning += text
        else:
            self._write(text + space + marker)
        if marker:
            self._state, self._strips = self._answer, self._separates
        return bool(marker)

    def _answer(self) -> bool:
        text, space, marker = self._read_until(list(self._in_answer))
        self._write(text)
        if marker:
            self._in_answer[marker](space + marker)
        return bool(marker)

    def _call(self) -> bool:
        closing = self._markers.signed(self._syntax.closing)
        while (end := self._rest.find(closing, self._searched)) >= 0:
            body, self._searched = self._rest[:end], end + len(closing)
            if call := self._read_call(body):
                self._close_call(call, self._searched)
                return True
            if not self._syntax.ends_in_string(body):
                self._close_call(None, self._searched)
                return True
        self._searched = max(self._searched, len(self._rest) - len(closing))
        if self._is_final:
            self._close_call(None, len(self._rest))
        return False

    def _open_thought(self, read: str) -> None:
        self._state, self._strips = self._thought, self._separates
        if not self._separates:
            self._write(read.removesuffix(self._thought_opening) if self._is_skipped else read)

    def _open_call(self, read: str) -> None:
        self._state, self._before_call, self._searched = self._call, read, 0

    def _pass_over(self, read: str) -> None:
        self._strips = True

    def _end(self, read: str) -> None:
        self.is_over = True

    def _close_call(self, call: ToolCall | None, length: int) -> None:
        assert self._use
        written, self._rest = self._before_call + self._rest[:length], self._rest[length:]
        self._state, self._strips = self._answer, call is not None
        if call is None:
            self._write(written)
            return
        self.parts.calls.append(call)
        self._gap = "\n" * self._has_text
        self.has_called, self.is_over = True, not self._use.is_parallel
        for marker in self._syntax.result[:1]:  # the model would make up the result
            self._in_answer[self._markers.signed(marker)] = self._end

    def _write(self, text: str) -> None:
        if text := self._markers.restore(text, self._skipped):
            self.parts.text += self._gap + text
            self._has_text, self._gap = True, ""

    def _read_call(self, body: str) -> ToolCall | None:
        assert self._use
        try:
            name, arguments = self._syntax.parse(body, self._use.callable)
            tool = self._use.callable.get(name)
            if tool is None or not isinstance(read_json(arguments), dict):
                return None
        except ValueError:
            return None
        if self._use.is_guaranteed(tool) and tool.schema_of_arguments.fault_in(arguments):
            return None
        return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)

    def _read_until(self, markers: list[str]) -> tuple[str, str, str]:
        """Text that is safe to send. If a marker ends it, the whitespace before that, and it."""
        rest = self._rest.lstrip() if self._strips else self._rest
        found: re.Match[str] | None = any_of(markers).search(rest)
        if found:
            text, self._rest = rest[: found.start()].rstrip(), rest[found.end() :]
            space, marker = rest[len(text) : found.start()], found[0]
        else:
            held = max((started(rest, len(rest), marker) for marker in markers), default=0)
            text = rest if self._is_final or not markers else rest[: len(rest) - held].rstrip()
            self._rest, space, marker = rest[len(text) :], "", ""
        self._strips = self._strips and not text
        return self._markers.restore(text, self._skipped), space, marker
