"""An answer's text as it grows: never half a character, and never part of a stop string.

A stop string may name a special token, even though the text leaves that token out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dllm_backend.outputs.detokenizer import Detokenizer
from dllm_backend.request import SampleOutput
from dllm_backend.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class StopStrings:
    every: Sequence[str]
    with_markers: Sequence[str]  # those that spell a special token
    markers: Mapping[int, str]  # the tokens that they spell

    @classmethod
    def of(cls, stops: Sequence[str], tokenizer: Tokenizer) -> "StopStrings":
        named = {stop: found for stop in stops if (found := list(tokenizer.markers_in(stop)))}
        markers = {token: name for found in named.values() for name, token in found}
        return cls(stops, list(named), markers)


class StopFinder:
    """For one sample. Positions count in the text that has not been sent."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self._reach = max(map(len, stops.with_markers), default=0)
        self._marks: list[tuple[int, str]] = []  # the latest skipped markers, and where they stood
        self.ended_by: str | None = None  # for its reader to set

    def find(self, text: str, unchanged: int, skipped: int | None) -> tuple[int, str] | None:
        """(start, stop string) for the earliest one that the last token has completed.

        That token wrote `text[unchanged:]`, or is `skipped`.
        """
        found = [
            (text.find(stop, max(0, unchanged - len(stop) + 1)), stop) for stop in self._stops.every
        ]
        if self._marks or skipped in self._stops.markers:
            before, _ = self._with_markers(text, unchanged, unchanged)
            if skipped is not None and skipped in self._stops.markers:
                mark = unchanged, self._stops.markers[skipped]
                self._marks = [*self._marks[-self._reach :], mark]
            tail, places = self._with_markers(text, unchanged, len(text))
            for stop in self._stops.with_markers:
                if (index := tail.find(stop, max(0, len(before) - len(stop) + 1))) >= 0:
                    found.append((places[index], stop))
        return min((pair for pair in found if pair[0] >= 0), default=None)

    def safe_end(self, text: str, end: int) -> int:
        """How much of `text[:end]` can't be the start of a stop string."""
        ends = [end - partial_match_length(text, end, stop) for stop in self._stops.every]
        if self._marks:
            tail, places = self._with_markers(text, end, end)
            for stop in self._stops.with_markers:
                if count := partial_match_length(tail, len(tail), stop):
                    ends.append(places[-count])
        return min(ends)

    def drop(self, count: int) -> None:
        """The text's first `count` characters have been sent."""
        self._marks = [(place - count, name) for place, name in self._marks if place >= count]

    def _with_markers(self, text: str, near: int, end: int) -> tuple[str, list[int]]:
        """The text from a little before `near`, markers put back, and each character's position."""
        start = max(0, near - self._reach)
        parts = [(place, False, name) for place, name in self._marks if start <= place <= end]
        parts += [(place, True, text[place]) for place in range(start, end)]
        parts.sort(key=lambda part: part[:2])
        return "".join(own for *_, own in parts), [part[0] for part in parts for _ in part[2]]


def partial_match_length(text: str, end: int, stop: str) -> int:
    """How many characters before `end` could be the start of `stop`."""
    start = text.find(stop[0], max(0, end - len(stop) + 1), end)
    while start >= 0 and not stop.startswith(text[start:end]):
        start = text.find(stop[0], start + 1, end)
    return end - start if start >= 0 else 0


@dataclass(frozen=True, slots=True)
class TextRules:
    """What the samples of a request share."""

    stops: StopStrings | None
    min_tokens: int
    skipped: frozenset[int]
    headers: Mapping[int, str]  # text that belongs to a skipped token, if it comes right after it
    keeps_stop: bool = False

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        *,
        min_tokens: int = 0,
        skip_special_tokens: bool = True,
        keeps_stop: bool = False,
    ) -> "TextRules":
        strings = StopStrings.of(stops, tokenizer) if stops else None
        if not skip_special_tokens:
            return cls(strings, min_tokens, frozenset(), {}, keeps_stop)
        return cls(strings, min_tokens, tokenizer.special_ids, tokenizer.headers, keeps_stop)

    def ending(self, stop_string: str) -> str:
        return stop_string if self.keeps_stop else ""


class Reader:
    """The text does not depend on where blocks or messages end.

    With an `offset`, which is the length of the prompt's text, it notes where each token starts.
    """

    def __init__(
        self, rules: TextRules, detokenizer: Detokenizer, offset: int | None = None
    ) -> None:
        self._rules, self._detokenizer = rules, detokenizer
        self._stops = StopFinder(rules.stops) if rules.stops else None
        self._reads_blocks = not rules.stops and not rules.headers and offset is None
        self._count = 0
        self._text = ""  # read, and not yet taken
        self._length = offset or 0  # of all the text so far
        self._offsets: list[int] = []
        self._notes_offsets = offset is not None
        self._header, self._header_at = "", 0  # one that may be under way, and where in `_text`
        self._has_stopped = False

    def feed(self, tokens: Sequence[int]) -> int | None:
        rules = self._rules
        if self._reads_blocks:
            if not rules.skipped.isdisjoint(tokens):
                tokens = [token for token in tokens if token not in rules.skipped]
            self._change(*self._detokenizer.push(tokens))
            return None
        for taken, token in enumerate(tokens, start=1):
            self._count += 1
            is_skipped = token in rules.skipped
            if self._notes_offsets:
                self._offsets.append(self._start_of(None if is_skipped else token))
            unchanged = self._skip(token) if is_skipped else self._read(token)
            if self._stops:
                found = self._stops.find(self._text, unchanged, token if is_skipped else None)
                if found and self._count > rules.min_tokens:
                    start, self._stops.ended_by = found
                    self._text, self._has_stopped = (
                        self._text[:start] + rules.ending(found[1]),
                        True,
                    )
                    return taken
        return None

    def take_into(self, output: SampleOutput) -> None:
        output.text = self.take(final=output.finish_reason is not None)
        if self._stops:
            output.stop_string = self._stops.ended_by

    def take(self, *, final: bool) -> str:
        if final and not self._has_stopped:
            self._change(*self._detokenizer.finish())
        text = self._text
        if not final:
            end = len(text) - self._detokenizer.doubtful
            end = min(end, self._header_at) if self._header else end
            if self._stops:
                end = self._stops.safe_end(text, end)
                self._stops.drop(end)
            text = text[:end]
        self._text, self._header_at = self._text[len(text) :], self._header_at - len(text)
        return text

    def take_offsets(self, count: int) -> list[int]:
        offsets, self._offsets = self._offsets, []
        return offsets + [self._start_of(None)] * (count - len(offsets))  # a stop token's

    def _start_of(self, token: int | None) -> int:
        in_header = len(self._text) - self._header_at if self._header else 0
        return self._length - in_header + self._detokenizer.start_of(token)

    def _skip(self, token: int) -> int:
        """Returns how much of the text is as it was, as does `_read`."""
        self._header, self._header_at = self._rules.headers.get(token, ""), len(self._text)
        return len(self._text)

    def _read(self, token: int) -> int:
        taken_back, new = self._detokenizer.push([token])
        unchanged = len(self._text) - taken_back
        self._change(taken_back, new)
        if not (header := self._header):
            return unchanged
        before, written = self._text[: self._header_at], self._text[self._header_at :]
        if written.startswith(header):
            self._text, self._length = before + written[len(header) :], self._length - len(header)
            self._detokenizer.doubtful = min(self._detokenizer.doubtful, len(written) - len(header))
        elif header.startswith(written):
            return len(self._text)
        self._header = ""
        return len(before)

    def _change(self, taken_back: int, new: str) -> None:
        if taken_back:
            self._length -= taken_back
            self._text = self._text[:-taken_back]
        # Through a local, because CPython then appends in place and the cost stays linear.
        text, self._text = self._text, ""
        text += new
        self._text, self._length = text, self._length + len(new)
