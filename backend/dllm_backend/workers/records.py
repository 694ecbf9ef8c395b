"""The columns of the arrays that the host and the device exchange about canvases.

Everything is int64, so that a step needs one transfer each way. Floats go as the bits of a float64.
"""

from dataclasses import fields
from typing import Generic, NamedTuple, TypeVar

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.traits import traits_of
from dllm_backend.batch import Segment
from dllm_backend.layout import Layout
from dllm_backend.request import Generation, Sampling, SequenceSpec
from dllm_backend.workers.penalties import HISTORY_FIELDS

T = TypeVar("T")  # a count of columns, or a view of those columns
SAMPLING_FIELDS = len(fields(Sampling))
MIN_HISTORY = 256


class StoredCanvas(NamedTuple, Generic[T]):
    """A canvas as its table holds it."""

    final: T
    step: T
    tokens: T
    open: T
    max_steps: T
    pinned: T
    seed: T  # the opening's tokens, which pinned slots are fed


class Record(NamedTuple, Generic[T]):
    """What the host says of one canvas at each step."""

    opens_at: T  # the opening replaces the stored canvas if that has this many final slots
    start: T  # the position of the segment's canvas
    first_row: T  # the segment's, in the pass
    row_offset: T  # a position plus this is its row in the pass
    read: T  # the table's row that holds the canvas
    write: T  # and the one that will hold it after this step
    sample_key: T
    first_stop: T  # the first position that may hold a stop token
    floats: T  # the sampling parameters, then the algorithm's
    opening: T  # a StoredCanvas
    allowed: T  # lists of token ids, each padded with its own first
    barred: T
    listed: T
    bias: T  # these two are laid out in penalties.py
    history: T


class Report(NamedTuple, Generic[T]):
    """What the device says of one canvas at each step."""

    canvas: T  # a StoredCanvas
    fed: T  # the tokens that the model saw
    is_finite: T
    logprobs: T


class TableKey(NamedTuple):
    """All that shapes a canvas's step. Canvases that agree in it are stepped as one tensor."""

    algorithm: type[Algorithm]
    texts: tuple[str, ...]  # the algorithm's parameters that are not numbers
    layout: Layout
    width: int
    fed_width: int  # the leading slots that have a row
    has_grammar: bool
    # These are rounded up to powers of two, so that more requests share a table and its graphs.
    allowed: int
    barred: int
    listed: int
    biased: int
    history: int  # the most distinct tokens that penalties may have to count
    drafts: int  # the most guesses that a canvas may have
    alternatives: int | None  # None for no log-probabilities

    @classmethod
    def of(cls, segment: Segment, vocab_size: int) -> "TableKey":
        canvas, generation, pattern = segment.canvas, segment.generation, segment.sample.attention
        assert canvas and generation and isinstance(generation.algorithm, Algorithm)
        algorithm, width, alternatives = (
            generation.algorithm,
            canvas.end - canvas.start,
            generation.logprobs,
        )
        needs_stops = generation.min_tokens or generation.penalties
        return cls(
            type(algorithm),
            tuple(repr(getattr(algorithm, name)) for name in traits_of(type(algorithm)).texts),
            pattern.layout,
            width,
            width - pattern.unseen_slots,
            segment.sample.grammar is not None,
            _round_up(len(generation.allowed_token_ids)),
            _round_up(len(generation.stop_token_ids)) if needs_stops else 0,
            _round_up(len(generation.logprob_token_ids)),
            _round_up(len(generation.logit_bias)),
            min(_round_up(_longest_history(segment.sample, generation)), vocab_size),
            _round_up(generation.max_drafts),
            None if alternatives is None else min(_round_up(alternatives), vocab_size),
        )

    def canvas_columns(self) -> StoredCanvas[int]:
        width = self.width
        return StoredCanvas(1, 1, width, width, 1, width, width)

    def record_columns(self) -> Record[int]:
        floats = SAMPLING_FIELDS + len(traits_of(self.algorithm).numbers)
        opening = sum(self.canvas_columns())
        lists = self.allowed, self.barred, self.listed
        history = self.history and HISTORY_FIELDS
        return Record(1, 1, 1, 1, 1, 1, 1, 1, floats, opening, *lists, 2 * self.biased, history)

    def report_columns(self) -> Report[int]:
        # A slot has a flag for "just written", the slot that it moves to, ids, then as many values.
        by_slot = 0 if self.alternatives is None else 2 + 2 * (1 + self.alternatives + self.listed)
        return Report(sum(self.canvas_columns()), self.width, 1, self.width * by_slot)


def _longest_history(sample: SequenceSpec, generation: Generation) -> int:
    if not generation.penalties:
        return 0
    from_prompt = len(set(sample.prompt)) if generation.penalties.counts_prompt else 0
    return max(MIN_HISTORY, from_prompt + generation.max_tokens)


def _round_up(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
