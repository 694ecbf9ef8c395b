"""Finds stop strings in a growing text. One may name a special token that the text leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
        self._stops, self._reach = stops, max(map(len, stops.with_markers), default=0)
        self._marks: list[tuple[int, str]] = []  # the latest skipped markers, and where they stood
        self.ended_by: str | None = None  # for its reader to set

    def find(self, text: str, unchanged: int, skipped: int | None) -> tuple[int, str] | None:
        """A stop string that the last token has completed, after the place where it starts.

        That token wrote `text[unchanged:]`, or is `skipped`.
        """
        found = [
            (text.find(stop, max(0, unchanged - len(stop) + 1)), stop) for stop in self._stops.every
        ]
        if self._marks or skipped in self._stops.markers:
            before, _ = self._with_markers(text, unchanged, unchanged)
            if skipped is not None and skipped in self._stops.markers:
                self._marks = [
                    *self._marks[-self._reach :],
                    (unchanged, self._stops.markers[skipped]),
                ]
            tail, places = self._with_markers(text, unchanged, len(text))
            for stop in self._stops.with_markers:
                if (index := tail.find(stop, max(0, len(before) - len(stop) + 1))) >= 0:
                    found.append((places[index], stop))
        return min((pair for pair in found if pair[0] >= 0), default=None)

    def safe_end(self, text: str, end: int) -> int:
        """How much of `text[:end]` can't be the start of a stop string."""
        ends = [end - started(text, end, stop) for stop in self._stops.every]
        if self._marks:
            tail, places = self._with_markers(text, end, end)
            for stop in self._stops.with_markers:
                if count := started(tail, len(tail), stop):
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


def started(text: str, end: int, stop: str) -> int:
    """How many characters before `end` could be the start of `stop`."""
    start = text.find(stop[0], max(0, end - len(stop) + 1), end)
    while start >= 0 and not stop.startswith(text[start:end]):
        start = text.find(stop[0], start + 1, end)
    return end - start if start >= 0 else 0
