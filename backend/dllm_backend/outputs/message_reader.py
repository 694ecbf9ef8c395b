"""Splits a growing answer into its reasoning, its text and its tool calls, and validates it."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar.schemas import Prepared
from dllm_backend.outputs.text_reader import Reader, StopFinder, TextRules, partial_match_length
from dllm_backend.request import SampleOutput, ToolCall
from dllm_backend.tokenizer.dialect import Dialect
from dllm_backend.tools.choice import ToolUse
from dllm_backend.tools.markers import Place, any_of
from dllm_backend.tools.syntaxes.base import as_arguments
from dllm_client.protocol.results import FinishReason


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
        """With no `place`, thoughts are not looked for. Unless `separates`, they stay as text."""
        self.parts = Parts()
        self.has_called = self.is_over = False
        self._syntax, self._markers = dialect.syntax, dialect.markers
        self._use, self._skipped, self._separates = use, skipped, separates
        self._rest = ""  # fed, and not yet parsed
        self._is_final = self._is_cut = self._has_text = False
        self.may_end_early = use is not None
        self._gap = ""  # goes between the texts before and after a call
        self._strips = separates and place == "inside"  # drop `_rest`'s leading whitespace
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
            self._in_thought = [self._thought_closing, *self._in_answer]
            self._state = {"before": self._start, "inside": self._thought}.get(place, self._answer)
            self._is_skipped = dialect.markers.ids.get(thought.opening) in skipped
            if self._is_skipped:
                # A model never quotes a special token, so it opens a thought wherever it stands.
                self._in_answer[self._thought_opening] = self._open_thought

    def feed(self, text: str, finish_reason: FinishReason | None = None) -> None:
        self._rest += text
        self._is_final, self._is_cut = finish_reason is not None, finish_reason == "length"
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
        text, space, marker = self._read_until(self._in_thought)
        if marker == self._thought_closing:
            self._think(text, space + marker)
            self._state, self._strips = self._answer, self._separates
            return True
        self._think(text)
        if marker:
            self._rest, self._searched = space + marker + self._rest, 0
            self._state = self._call_in_thought
        return bool(marker)

    def _call_in_thought(self) -> bool:
        """It is only thought about, unless the model ends its turn with the thought still open."""
        closing = self._thought_closing
        is_closed = self._rest.find(closing, self._searched) >= 0
        self._searched = max(0, len(self._rest) - len(closing))
        if not is_closed and not self._is_final:
            return False
        if not is_closed and not self._is_cut and self._holds_call():
            self._state = self._answer
        else:
            self._state, self._in_thought = self._thought, [closing]
        return True

    def _holds_call(self) -> bool:
        opening, closing = map(self._markers.signed, (self._syntax.opening, self._syntax.closing))
        bodies = (part.rpartition(closing)[0] for part in self._rest.split(opening)[1:])
        return any(map(self._read_call, bodies))

    def _think(self, text: str, ending: str = "") -> None:
        if self._separates:
            self.parts.reasoning += text
        else:
            self._write(text + ending)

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
        self.has_called = True
        self.is_over = not self._use.is_parallel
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
            tool, arguments = self._use.callable[name], as_arguments(arguments)
        except (ValueError, KeyError):
            return None
        if self._use.is_guaranteed(tool) and tool.schema_of_arguments.fault_in(arguments):
            return None
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _read_until(self, markers: list[str]) -> tuple[str, str, str]:
        """(text that is safe to send, whitespace, marker). The last two are empty if none came."""
        rest = self._rest.lstrip() if self._strips else self._rest
        found: re.Match[str] | None = any_of(markers).search(rest)
        if found:
            text, self._rest = rest[: found.start()].rstrip(), rest[found.end() :]
            space, marker = rest[len(text) : found.start()], found[0]
        else:
            held = max([0, *(partial_match_length(rest, len(rest), own) for own in markers)])
            text = rest if self._is_final or not markers else rest[: len(rest) - held].rstrip()
            self._rest, space, marker = rest[len(text) :], "", ""
        self._strips = self._strips and not text
        return self._markers.restore(text, self._skipped), space, marker


class MessageReader:
    """Reads an answer that has reasoning or tool calls, or that must be validated.

    Stop strings count only in the text, and not in a thought or a call.
    """

    def __init__(
        self,
        reader: Reader,
        signed: Mapping[int, str],
        parser: MessageParser,
        rules: TextRules,
        schema: Prepared | None,
    ) -> None:
        """`reader` has no stop strings, and skips the markers in `signed`."""
        self._reader, self._signed, self._parser, self._rules = reader, signed, parser, rules
        self._stops = StopFinder(rules.stops) if rules.stops else None
        self._count = 0
        self._has_ended = False
        self._schema = schema
        self._sent: list[str] = []

    def feed(self, tokens: Sequence[int]) -> int | None:
        may_end = self._stops or self._parser.may_end_early
        if not may_end and self._signed.keys().isdisjoint(tokens):
            self._reader.feed(tokens)
            self._parser.feed(self._reader.take(final=False))
            return None
        for taken, token in enumerate(tokens, start=1):
            self._count += 1
            self._reader.feed([token])
            text = self._reader.take(final=token in self._signed) + self._signed.get(token, "")
            self._parse(text, token if token in self._rules.skipped else None)
            if self._has_ended:
                return taken
        return None

    def take_into(self, output: SampleOutput) -> None:
        parts = self._parser.parts
        is_final = output.finish_reason is not None
        if is_final and not self._has_ended:
            self._parse(self._reader.take(final=True), None, output.finish_reason)
        end = len(parts.text)
        if self._stops and not is_final:
            end = self._stops.safe_end(parts.text, end)
            self._stops.drop(end)
        output.text, parts.text = parts.text[:end], parts.text[end:]
        output.reasoning, parts.reasoning = parts.reasoning, ""
        output.tool_calls, parts.calls = parts.calls, []
        if self._stops and self._stops.ended_by:
            output.finish_reason, output.stop_string = "stop", self._stops.ended_by
        if output.finish_reason == "stop" and self._parser.has_called:
            output.finish_reason = "tool_calls"
        if self._schema:
            self._sent.append(output.text)
            if output.finish_reason == "stop":
                self._validate(self._schema)

    def take_offsets(self, count: int) -> list[int]:
        return self._reader.take_offsets(count)

    def _parse(self, text: str, skipped: int | None, reason: FinishReason | None = None) -> None:
        parts = self._parser.parts
        unchanged = len(parts.text)
        self._parser.feed(text, reason)
        self._has_ended = bool(reason) or self._parser.is_over
        if self._stops:
            found = self._stops.find(parts.text, unchanged, skipped)
            if found and self._count > self._rules.min_tokens:
                start, self._stops.ended_by = found
                parts.text, self._has_ended = (
                    parts.text[:start] + self._rules.ending(found[1]),
                    True,
                )

    def _validate(self, schema: Prepared) -> None:
        self._schema = None
        if fault := schema.fault_in("".join(self._sent)):
            raise InvalidRequest(
                f"json_schema has a rule that no grammar ensures, and the answer broke it: {fault}"
            )
