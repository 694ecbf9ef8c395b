"""A request, its sequences and their answers, as the scheduler tracks them."""

import itertools
from array import array
from collections import abc
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from dllm_backend.batch import CanvasOutcome, CanvasSpan, Capacity, Segment
from dllm_backend.request import (
    Generation,
    Output,
    Request,
    SampleOutput,
    SequenceSpec,
    SlotLogprob,
    Snapshot,
)
from dllm_backend.scheduler.canvases import CanvasOpener
from dllm_backend.scheduler.kv_cache import BlockTable, Node
from dllm_client.protocol.results import FinishReason, Stats

_ids = itertools.count()  # a worker may serve one scheduler after another


@dataclass(eq=False, slots=True)
class RequestState:
    """A request that has been accepted and has not ended."""

    request_id: str
    request: Request
    deadline: float
    building: Future[Any] | None = None  # the request itself, or then its images
    sequences: list["Sequence"] = field(default_factory=list)
    prompt_keys: list[bytes] | None = None  # the cache keys that its samples share
    pass_share: int = 0  # how many of its canvases may share a pass with others
    streams: bool = False
    num_input_tokens: int = 0
    passes: int = 0
    cached_tokens: int = 0
    drafts_tried: int = 0
    drafts_accepted: int = 0
    admitted_at: float | None = None
    has_output: bool = False
    is_scoring: bool = False  # its one sequence scores the prompt, and its samples come after
    scored_prompt: SampleOutput | None = None  # until it is sent
    given: list[SampleOutput] | None = None  # an answer that needs no pass

    def take_output(self, stats: Stats | None, snapshot: Snapshot | None) -> Output:
        """What is new since its last message."""
        samples = self.given or [sequence.answer.take_unsent() for sequence in self.sequences]
        scored, self.scored_prompt = self.scored_prompt, None
        return Output(samples, self.num_input_tokens, stats, snapshot, scored)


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
    extra_canvases: int = 0  # that its next pass may run beside its own
    last_batch: int = 0  # the number of the latest that it was in
    hidden_sum: NDArray[np.float32] | float = 0.0  # for an embedding


class BranchedTokens(abc.Sequence[int]):
    """The tokens of one of several samples, without a copy of their common prompt."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt, self._answer = prompt, list[int]()

    def __len__(self) -> int:
        return len(self._prompt) + len(self._answer)

    def extend(self, tokens: abc.Iterable[int]) -> None:
        self._answer += tokens

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        places, shared = range(len(self))[index], len(self._prompt)
        if isinstance(places, int):
            return self._prompt[places] if places < shared else self._answer[places - shared]
        if places.step != 1:
            return [self[place] for place in places]
        start, stop = places.start, places.stop
        own = self._answer[max(0, start - shared) : max(0, stop - shared)]
        return self._prompt[start:stop] + own


class Sequence:
    """One sample: its known tokens, and the canvas that follows them."""

    def __init__(
        self,
        owner: RequestState,
        sample: SequenceSpec,
        generation: Generation | None,
        capacity: Capacity,
        shares_prompt: bool = False,
    ) -> None:
        request, pattern = owner.request, sample.attention
        self.id = next(_ids)
        self.owner = owner
        self.sample = sample
        self.generation = generation
        self.priority = request.priority
        self.urgency = request.priority  # with the credit that it had earned when it was admitted
        self.queued_at = self.waiting_since = request.arrival  # the first is its place in line
        self.tokens: list[int] | BranchedTokens = (
            BranchedTokens(sample.prompt) if shares_prompt else list(sample.prompt)
        )
        self.answer = Answer(sample, generation)
        self.run: Run | None = None
        self.match: list[Node] = []  # the cached prefix when last looked up; not locked
        self._page_size = capacity.page_size
        self._page_keys: list[bytes] = []

        self.canvas: CanvasSpan | None = None
        self.next_canvas: CanvasSpan | None = None
        self.finished: CanvasOutcome | None = None  # the canvas, until it joins the answer
        self.logprobs: dict[int, SlotLogprob] = {}  # by slot of the canvas
        # Its last pass, or each pass over its canvas, has the rows from `first_row` to `end_row`.
        self.end_row = len(self.tokens)
        self.first_row = self.context_end = pattern.floor(self.end_row)
        self.needs_host = self.reports = self._opens_ahead = False
        self.has_processors = bool(generation and generation.processors)
        if generation:
            # In these layouts a canvas's first pass differs from the rest, in the host's plan.
            first_differs = pattern.layout.speculates or pattern.layout.approximate_cache != "none"
            has_grammar = sample.grammar is not None
            self.needs_host = generation.algorithm.needs_host or has_grammar or first_differs
            self.reports = sample.is_watched or generation.logprobs is not None
            self._opens_ahead = capacity.overlap and not self.needs_host
            self._opener = CanvasOpener(sample, generation, capacity)
            self._move_to(self._opener.open(self.tokens, []))
        # What every pass guarantees it: enough rows for a canvas, for a block of context, or
        # for an image that can't be split.
        whole = [own.end - own.start + pattern.block - 1 for own in sample.images if own.two_way]
        self.canvas_rows = max(self.end_row - self.first_row, pattern.block_rows)
        self.reserved_rows = self._usual_rows = max([self.canvas_rows, *whole])

    def expect_cached(self, rows: int) -> None:
        """Before it is admitted. What the cache lacks of a sealed block needs a single pass."""
        self.reserved_rows = max(self._usual_rows, self.sample.attention.sealed - rows)

    def advance(self) -> int:
        """Moves the finished canvas into the answer, and opens the next. Returns the tokens."""
        canvas, outcome, answer = self.canvas, self.finished, self.answer
        assert canvas and outcome
        first_slot = len(self.tokens) - canvas.start
        tokens = answer.extend(outcome.tokens[first_slot : outcome.final])
        self.tokens.extend(tokens)
        if answer.finish_reason and self.generation and self.generation.emits_full_blocks:
            tokens = tokens + answer.run_on(
                outcome.tokens[first_slot + len(tokens) : outcome.final]
            )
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

        With the keys before it, a key holds the attention rule, and the tokens and images to the
        end of the page's last block. The first holds the salt, which parts the whole path.
        """
        size, pattern, keys = self._page_size, self.sample.attention, self._page_keys
        if not self.generation:
            return keys  # pooling needs every row's hidden state, which the cache does not keep
        if not keys and self.owner.prompt_keys:
            keys += self.owner.prompt_keys
        while (start := len(keys) * size) + size <= self.first_row:
            end = pattern.ceil(start + size)
            seen = self.tokens[pattern.ceil(start) if start else 0 : end]
            key = array("i", [pattern.block, pattern.offset, *seen]).tobytes()
            for span in self.sample.images:
                if span.start < end and start < span.end:
                    key += span.image.key
            keys.append(key if keys else key + self.sample.cache_salt)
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


class Answer:
    def __init__(self, sample: SequenceSpec, generation: Generation | None) -> None:
        self.length = self._blocks = 0
        self.tokens_left = generation.max_tokens if generation else 0
        self.finish_reason: FinishReason | None = None
        self._sample, self._generation = sample, generation
        self._unsent = SampleOutput()

    def would_end(self, tokens: list[int]) -> bool:
        assert self._generation
        stops = self._generation.stop_token_ids
        return len(tokens) >= self.tokens_left or not stops.isdisjoint(tokens)

    def extend(self, tokens: list[int]) -> list[int]:
        """Returns those of the tokens that belong to the answer."""
        assert self._generation
        generation, reader = self._generation, self._sample.reader
        tokens = tokens[: self.tokens_left]
        stops = generation.stop_token_ids
        stop = None if stops.isdisjoint(tokens) else min(map(tokens.index, stops & {*tokens}))
        written = tokens if stop is None else tokens[: stop + generation.writes_stop_token]
        taken = reader.feed(written) if reader else None
        if taken is not None or stop is not None:
            self.finish_reason = "stop"
            tokens = tokens[: taken if taken is not None else (stop or 0) + 1]
        elif len(tokens) == self.tokens_left:
            is_whole = self.length + len(tokens) == len(generation.seed_canvas)
            self.finish_reason = "stop" if generation.ends_with_seed and is_whole else "length"
        elif self._sample.grammar:
            self._sample.grammar.advance(tokens)
        if self._sample.grammar:
            self._sample.grammar.check()
        self.length += len(tokens)
        self.tokens_left -= len(tokens)
        self._unsent.token_ids += tokens
        return tokens

    def run_on(self, tokens: list[int]) -> list[int]:
        """Tokens that follow the answer's end, and are no part of its text."""
        self._unsent.token_ids += tokens
        return tokens

    def add_logprobs(self, entries: list[SlotLogprob]) -> None:
        """Those of one canvas."""
        self._unsent.logprobs += entries
        self._unsent.blocks += [self._blocks] * len(entries)
        self._blocks += 1
        if self._sample.reader:
            self._unsent.text_offsets += self._sample.reader.take_offsets(len(entries))
        self._unsent.cumulative_logprob += sum(entry.logprob for entry in entries)

    def end_with_embedding(self, pooled: NDArray[np.float32]) -> None:
        self._unsent.embedding = (pooled / max(float(np.linalg.norm(pooled)), 1e-12)).tolist()
        self.finish_reason = "stop"

    def take_unsent(self) -> SampleOutput:
        output = self._unsent
        self._unsent = SampleOutput(cumulative_logprob=output.cumulative_logprob)
        output.finish_reason = self.finish_reason
        if self._sample.reader:
            self._sample.reader.take_into(output)
        return output
