"""Grammars, compiled and matched by llguidance."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from dllm_backend.errors import InvalidRequest
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.validation import brief
from dllm_client.protocol.limits import OPTIONAL_PROPERTIES

if TYPE_CHECKING:  # imported on first use: `make gpu-check` runs without it
    from llguidance import LLMatcher, LLTokenizer

ITEMS_IN_A_ROW = 5 * OPTIONAL_PROPERTIES  # the parser holds 4 per property that may come next


class Matcher:
    """One sample's place in its grammar. The scheduler advances it between passes.

    A failure is kept for `check`, because raising within a pass would fail the others in it.
    """

    def __init__(self, matcher: LLMatcher, stops: Collection[int], field: str) -> None:
        self._matcher, self._stops, self._field = matcher, stops, field
        self._failure: str | None = None

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))
        self._note_failure()

    def allowed_after(self, tokens: Sequence[int]) -> bytes:
        self.advance(tokens)
        allowed = self._matcher.compute_bitmask()
        self._rewind(len(tokens))
        if self._failure:  # a stop token, so that the answer ends and is checked
            return (1 << min(self._stops)).to_bytes(len(allowed), "little")
        return allowed

    def accepts(self, tokens: Sequence[int]) -> int:
        if self._failure:
            return 0
        stop = next((i for i, token in enumerate(tokens) if token in self._stops), len(tokens))
        count = self._matcher.try_consume_tokens(list(tokens[:stop]))
        ends_here = count == stop < len(tokens) and self._matcher.is_accepting()
        self._rewind(count)
        return count + ends_here

    def check(self) -> None:
        if self._failure:
            raise InvalidRequest(f"{self._field} can't be used: {self._failure}")

    def _rewind(self, count: int) -> None:
        self._note_failure()
        self._matcher.rollback(count)

    def _note_failure(self) -> None:
        if self._matcher.is_error() and not self._failure:
            self._failure = _reason(self._matcher)


class GrammarCompiler:
    def __init__(
        self, tokenizer_json: Callable[[], str], vocab_size: int, stops: Collection[int]
    ) -> None:
        self._tokenizer_json, self._vocab_size, self._stops = tokenizer_json, vocab_size, stops
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Loads the vocabulary at start-up, since a large one holds the GIL for a second."""
        with contextlib.suppress(ValueError):  # a request with a grammar will be told why
            if self._stops:
                self._load_vocabulary("a grammar")

    def compile(self, source: str, field: str, samples: int) -> list[Matcher]:
        """A matcher for each sample. It can take a while, but releases the GIL."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, max_items_in_row=ITEMS_IN_A_ROW)
        if not self._stops:
            raise InvalidRequest(f"{field} needs a stop token to end on, and this model has none")
        vocabulary = self._load_vocabulary(field)
        matcher = LLMatcher(vocabulary, source, log_level=0, limits=limits)
        stop_if_cancelled()
        first = Matcher(matcher, self._stops, field)
        first.allowed_after([])  # the first mask is the slow one
        first.check()
        return [Matcher(matcher.deep_copy(), self._stops, field) for _ in range(samples)]

    def _load_vocabulary(self, field: str) -> LLTokenizer:
        from llguidance import LLTokenizer

        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = LLTokenizer(
                        self._tokenizer_json(), self._vocab_size, sorted(self._stops)
                    )
                except ValueError as error:
                    reason = brief(str(error))
                    raise InvalidRequest(
                        f"{field} does not work with this tokenizer: {reason}"
                    ) from None
            return self._vocabulary


def _reason(matcher: LLMatcher) -> str:
    return ascii(" ".join(matcher.get_error().split())[:300])
