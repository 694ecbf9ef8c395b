"""Reads an answer that is more than text: one with reasoning or tool calls, or one to validate."""

from collections.abc import Mapping, Sequence

from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar.schemas import Prepared
from dllm_backend.outputs.message_parser import MessageParser
from dllm_backend.outputs.stops import StopFinder
from dllm_backend.outputs.text_reader import Reader, TextRules
from dllm_backend.request import SampleOutput


class MessageReader:
    """Stop strings count only in the text, and not in a thought or a call."""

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
        self._schema, self._sent = schema, list[str]()

    def feed(self, tokens: Sequence[int]) -> int | None:
        for taken, token in enumerate(tokens, start=1):
            self._count += 1
            self._reader.feed([token])
            text = self._reader.take(final=token in self._signed) + self._signed.get(token, "")
            self._parse(text, token if token in self._rules.skipped else None)
            if self._has_ended:
                return taken
        return None

    def take_into(self, output: SampleOutput) -> None:
        parts, is_final = self._parser.parts, output.finish_reason is not None
        if is_final and not self._has_ended:
            self._parse(self._reader.take(final=True), None, final=True)
        end = len(parts.text)
        if self._stops and not is_final:
            self._stops.drop(end := self._stops.safe_end(parts.text, end))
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

    def _parse(self, text: str, skipped: int | None, *, final: bool = False) -> None:
        parts = self._parser.parts
        unchanged = len(parts.text)
        self._parser.feed(text, final=final)
        self._has_ended = final or self._parser.is_over
        if self._stops:
            found = self._stops.find(parts.text, unchanged, skipped)
            if found and self._count > self._rules.min_tokens:
                start, self._stops.ended_by = found
                parts.text, self._has_ended = parts.text[:start], True

    def _validate(self, schema: Prepared) -> None:
        self._schema = None
        if fault := schema.fault_in("".join(self._sent)):
            raise InvalidRequest(
                f"json_schema has a rule that no grammar ensures, and the answer broke it: {fault}"
            )
