"""A request and its sequences, as the scheduler tracks them."""

import itertools
from array import array
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dllm_backend.batch import CanvasOutcome, CanvasSpan, Capacity, History, Segment
from dllm_backend.request import Generation, Request, SampleOutput, SequenceSpec, SlotLogprob
from dllm_backend.scheduler.answer import Answer
from dllm_backend.scheduler.canvases import CanvasOpener
from dllm_backend.scheduler.history import TokenCounter
from dllm_backend.scheduler.kv_cache import BlockTable
from dllm_backend.scheduler.prefix_cache import Node
from dllm_backend.scheduler.tokens import BranchedTokens

_ids = itertools.count()  # a worker may serve one scheduler after another


@dataclass(eq=False, slots=True)
class RequestState:
    """A request that has been accepted and has not ended."""

    request_id: str
    request: Request  # without samples until it has been built
    deadline: float
    building: Future[Any] | None = None  # the request itself, or then its images
    sequences: list["Sequence"] = field(default_factory=list)
    prompt_keys: list[bytes] | None = None  # the cache keys that its samples share
    pass_share: int = 0  # how many of its sequences and drafts may share a pass with others
    passes: int = 0
    cached_tokens: int = 0
    drafts_tried: int = 0
    drafts_accepted: int = 0
    admitted_at: float | None = None
    has_output: bool = False
    is_scoring: bool = False  # its one sequence scores the prompt, and its samples come after
    scored_prompt: SampleOutput | None = None  # until it is sent

    @property
    def num_input_tokens(self) -> int:
        samples = self.request.samples
        if self.request.generation:
            return len(samples[0].prompt)
        return sum(len(sample.prompt) for sample in samples)


@dataclass(eq=False, slots=True)
class Run:
    """A sequence's progress on the worker, from its admission to its end or its preemption.

    rows in the prefix cache <= confirmed <= computed
    """

    block_table: BlockTable
    computed: int  # rows whose keys and values will be exact once the passes in flight end
    confirmed: int  # rows for which they are exact now
    prefill_end: int  # rows before this count against the budget for prompts
    in_flight: list[Segment] = field(default_factory=list)  # oldest first
    steps_launched: int = 0  # passes over the current canvas
    steps_read: int = 0
    guesses: int = 0  # the drafts that its latest pass made
    last_batch: int = 0  # the number of the latest that it was in
    hidden_sum: NDArray[np.float32] | float = 0.0  # for an embedding


class Sequence:
    """One sample: its known tokens, and the canvas that follows them."""

    def __init__(
        self,
        owner: RequestState,
        sample: SequenceSpec,
        generation: Generation | None,
        capacity: Capacity,
    ) -> None:
        request, pattern = owner.request, sample.attention
        self.id = next(_ids)
        self.owner = owner
        self.sample = sample
        self.generation = generation
        self.priority = request.priority
        self.urgency = request.priority  # with the credit that it had earned when it was admitted
        self.queued_at = self.waiting_since = request.arrival  # the first is its place in line
        self.is_watched = request.watched and sample is request.samples[0]
        self.tokens: list[int] | BranchedTokens = (
            BranchedTokens(sample.prompt) if len(request.samples) > 1 else list(sample.prompt)
        )
        self.answer = Answer(sample, generation)
        self.run: Run | None = None
        self.match: list[Node] = []  # the cached prefix when last looked up; not locked
        self._page_size, self._page_keys = capacity.page_size, list[bytes]()

        self.canvas: CanvasSpan | None = None
        self.next_canvas: CanvasSpan | None = None
        self.finished: CanvasOutcome | None = None  # the canvas, until it joins the answer
        self.logprobs: dict[int, SlotLogprob] = {}  # by slot of the canvas
        # Its last pass, or each pass over its canvas, has the rows from `first_row` to `end_row`.
        self.end_row = len(self.tokens)
        self.first_row = self.context_end = pattern.floor(self.end_row)
        self.needs_host = self.reports = self._opens_ahead = False
        self.wants_drafts = bool(generation and generation.draft_states)
        self.history: History | None = None
        self._counter: TokenCounter | None = None
        if generation and generation.penalties:
            self._counter = TokenCounter(sample.prompt, generation.penalties)
            self.history = self._counter.add([])
        if generation:
            # In these layouts a canvas's first pass differs from the rest, in the host's plan.
            first_differs = pattern.layout.speculates or pattern.layout.approximate_cache != "none"
            self.needs_host = bool(
                generation.algorithm.needs_host or sample.grammar or first_differs
            )
            self.reports = self.is_watched or generation.logprobs is not None
            self._opens_ahead = capacity.overlap and not self.needs_host
            self._opener = CanvasOpener(sample, generation, capacity)
            self._move_to(self._opener.open(self.tokens, []))
        # What every pass guarantees it: enough rows for a canvas, for a block of context, or
        # for an image that can't be split.
        whole = [
            span.end - span.start + pattern.block - 1 for span in sample.images if span.two_way
        ]
        self.canvas_rows = max(self.end_row - self.first_row, pattern.block_rows)
        self.reserved_rows = max([self.canvas_rows, *whole])

    def advance(self) -> int:
        """Moves the finished canvas into the answer, and opens the next. Returns the tokens."""
        canvas, outcome, answer = self.canvas, self.finished, self.answer
        assert canvas and outcome
        first_slot = len(self.tokens) - canvas.start
        tokens = answer.extend(outcome.tokens[first_slot : outcome.final])
        self.tokens.extend(tokens)
        if self._counter:
            self.history = self._counter.add(tokens)
        if self.logprobs:
            answer.add_logprobs([self.logprobs[first_slot + i] for i in range(len(tokens))])
            self.logprobs = {}
        self.finished = None
        if answer.finish_reason is None:
            # The device follows the same rule: it moves on only from a canvas that is kept whole.
            prepared = self.next_canvas if len(self.tokens) == canvas.end else None
            leftover = outcome.tokens[outcome.final :]
            self._move_to(prepared or self._opener.open(self.tokens, leftover))
        return len(tokens)

    def page_keys(self) -> list[bytes]:
        """Cache keys for the pages before `first_row`, which no pass will write again.

        A key holds the attention rule, and the tokens and images to the end of the page's
        last block. The first holds the salt, and so parts the whole path from other salts'.
        """
        size, pattern, keys = self._page_size, self.sample.attention, self._page_keys
        if not self.generation:
            return keys  # pooling needs every row's hidden state, which the cache does not keep
        if not keys and self.owner.prompt_keys:
            keys += self.owner.prompt_keys
        while (start := len(keys) * size) + size <= self.first_row:
            seen = self.tokens[start : (end := pattern.ceil(start + size))]
            key = array("i", [pattern.block, pattern.offset, *seen]).tobytes()
            for span in self.sample.images:
                if span.start < end and start < span.end:
                    key += span.image.key
            keys.append(key if keys else key + self.owner.request.cache_salt)
        if self.owner.prompt_keys is None:  # no sample is admitted, or writes, before this call
            self.owner.prompt_keys = keys.copy()
        return keys

    def _move_to(self, canvas: CanvasSpan) -> None:
        self.canvas, self.end_row = canvas, canvas.end_row
        self.first_row, self.context_end = canvas.first_row, canvas.context_end
        if self._opens_ahead:
            self.next_canvas = self._opener.open_ahead(canvas, self.tokens)
        if run := self.run:
            run.steps_launched = run.steps_read = 0
            if run.in_flight and run.in_flight[0].next_canvas is canvas:
                run.steps_launched, run.computed = 1, max(run.computed, canvas.context_end)
