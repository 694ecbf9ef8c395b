"""What the scheduler and a worker say to each other. Plain Python values, no tensors."""

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dllm_backend.request import Generation, SequenceSpec, SlotLogprob

Ints: TypeAlias = "array[int]"  # of type "q", so that a worker can join them as bytes
MAX_DRAFTS_PER_PASS = 128


@dataclass(frozen=True, slots=True, eq=False)
class Opening:
    """A canvas before its first pass. A sequence's canvases share one where they can."""

    tokens: list[int]
    open: list[bool]  # by position, because a prompt may contain the mask id
    pinned: list[bool]  # slots that are fed their opening token at every pass
    max_steps: int


@dataclass(slots=True, eq=False)
class CanvasSpan:
    """A canvas's place in its sequence. Its contents are on the device. Never changed once made.

    first_row <= context_end <= start < end
    """

    opening: Opening
    start: int
    end: int
    first_row: int  # every pass over it computes the rows from here
    end_row: int  # to here
    context_end: int  # any such pass makes the rows before this exact
    suffix: list[int]  # under full attention, the tokens of the rows after it
    is_last: bool  # `max_tokens` ends within it
    # With an approximate cache, passes after its first compute only these rows.
    later_rows: tuple[int, int] | None = None

    @property
    def repeated_rows(self) -> tuple[int, int]:
        """The rows of a pass over it that is not its first, and so of a draft."""
        return self.later_rows or (self.first_row, self.end_row)


@dataclass(frozen=True, slots=True)
class Drafts:
    """A canvas's guesses at its own next states. They stay on the device."""

    count: int  # how many this pass makes for the next
    pages: list[Ints]  # for each one that this pass tries, which is all or none: borrowed pages


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a pass: a prefill chunk, a commit, a canvas, or several of those."""

    sequence_id: int
    sample: SequenceSpec
    generation: Generation | None  # None asks for pooled hidden states
    start: int
    end: int
    tokens: Ints  # one per row. The device writes over those of the canvases.
    pages: Ints
    canvas: CanvasSpan | None = None
    opens_canvas: bool = False  # this is the canvas's first pass
    # If the pass in flight finishes `canvas`, this pass commits it and denoises this one instead.
    next_canvas: CanvasSpan | None = None
    reports: bool = False  # it wants an outcome even if its canvas has not finished
    # For logits processors: the sequence's tokens. They grow, so only this many may be read.
    known: Sequence[int] = ()
    num_known: int = 0
    drafts: Drafts | None = None
    # As many as `pages`, if sliding layers have a pool of their own. Only those that its rows
    # write or can see mean anything.
    window_pages: "Ints | None" = None

    @property
    def num_canvases(self) -> int:
        return 1 + (len(self.drafts.pages) if self.drafts else 0)


@dataclass(frozen=True, slots=True)
class CanvasLogprobs:
    """Both are by the slots as they stood before the pass."""

    written: dict[int, SlotLogprob]
    moved_to: list[int]

    def added_to(self, earlier: dict[int, SlotLogprob]) -> dict[int, SlotLogprob]:
        """By the slots after the pass: an entry goes where its token goes."""
        entries = (earlier | self.written).items()
        return {self.moved_to[slot]: entry for slot, entry in entries if slot < len(self.moved_to)}


@dataclass(slots=True)
class CanvasOutcome:
    """A canvas after a pass."""

    tokens: list[int]
    open: list[int]
    step: int  # its steps so far
    final: int  # leading slots that are finished; 0 until the canvas is
    unchanged: int  # of those, how many went into this pass as they came out
    logprobs: CanvasLogprobs | None = None


@dataclass(slots=True)
class PassResults:
    """What a pass gave, by the index of the segment.

    A canvas is here only if it has finished, holds a stop token, or `reports`.
    """

    canvases: dict[int, CanvasOutcome]
    pooled: dict[int, NDArray[np.float32]]  # [2, hidden]: the rows' sum, and the last row
    not_finite: list[int]
    # Each accepted draft is a further step. `earlier` has the outcomes before the last.
    accepted: dict[int, int] = field(default_factory=dict)
    earlier: dict[int, list[CanvasOutcome]] = field(default_factory=dict)
    is_timed: bool = True  # False if its time holds other work, such as capturing a graph


@dataclass(frozen=True, slots=True)
class Capacity:
    """A worker's limits, with every automatic setting resolved. No batch may exceed them."""

    num_pages: int
    page_size: int
    max_model_len: int
    max_batch_tokens: int
    chunked_prefill_size: int
    max_running_requests: int
    overlap: bool
    mask_token_id: int | None
    has_one_width: bool = False
    embeds: bool = True
    takes_drafts: bool = True
    max_adapters: int = 0  # different ones, in a pass
    # If some layers see only this far back, and have a smaller pool of their own:
    window: int = 0
    num_window_pages: int = 0

    @property
    def total_tokens(self) -> int:
        return self.num_pages * self.page_size

    @property
    def max_canvas_rows(self) -> int:
        """Canvases leave the rest of a pass to prefill chunks and commits."""
        return max(self.max_batch_tokens - self.chunked_prefill_size, self.max_batch_tokens // 2)

    def slots_of(self, window: int) -> int:
        """The size of the pool of a layer with this window, or with none."""
        return (
            self.num_window_pages if window and self.window else self.num_pages
        ) * self.page_size

    def window_pages_for(self, tokens: int) -> int:
        """A run of this many tokens may start and end anywhere within a page."""
        return -(-tokens // self.page_size) + 2

    def within(self, tokens: int) -> "Capacity":
        pages = min(self.num_pages, tokens // self.page_size)
        longest = min(self.max_model_len, pages * self.page_size)
        return replace(self, num_pages=pages, max_model_len=longest)


class Worker(Protocol):
    capacity: Capacity
    death: Future[str]  # gets the cause if the worker fails for good; its passes may then never end

    @property
    def kernel_fallbacks(self) -> int:
        """How many fast paths failed their checks at start-up."""

    def submit(self, batch: list[Segment], *, follows: bool) -> Future[PassResults]:
        """Starts one pass. Passes run in the order of submission, and two at most are unread.

        A pass that fails changes no canvas. One that `follows` an unread pass fails if that did.
        """

    def release(self, sequence_id: int) -> None:
        """Forgets a sequence's canvas, after the passes that have been submitted."""
