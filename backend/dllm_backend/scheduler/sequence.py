"""One sample's progress: its tokens, its canvas, and the output that it has yet to send."""

from array import array
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from dllm_backend.batch import Canvas, CanvasSpec, Capacity
from dllm_backend.request import (
    FinishReason,
    Generation,
    Picture,
    Request,
    Sample,
    SampleOutput,
    TokenLogprob,
)
from dllm_backend.scheduler.pages import Lease
from dllm_backend.scheduler.prefix_cache import Node


@dataclass(eq=False, slots=True)
class Job:
    """An open request."""

    request_id: str
    request: Request
    deadline: float
    sequences: list["Sequence"] = field(default_factory=list)
    passes: int = 0
    cached_tokens: int = 0
    admitted_at: float | None = None
    has_output: bool = False
    num_input_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        samples = self.request.samples[:1] if self.request.generation else self.request.samples
        self.num_input_tokens = sum(len(sample.prompt) for sample in samples)


class Sequence:
    """A pass over it has the rows up to `end`, from `first_row` or from the last exact row.

    Any pass makes its rows before `context_end` exact.
    """

    def __init__(self, job: Job, sample: Sample, capacity: Capacity) -> None:
        self.job = job
        self.sample = sample
        self.frame = sample.frame
        self.generation = job.request.generation
        self.capacity = capacity
        self.is_watched = job.request.watched and sample is job.request.samples[0]
        self.tokens = list(sample.prompt)
        self.emitted = 0
        self.tokens_left = self.generation.max_tokens if self.generation else 0
        self.priority, self.arrival = job.request.priority, job.request.arrival
        self.finish_reason: FinishReason | None = None
        self.lease: Lease | None = None
        self.match: list[Node] = []  # the cached prefix when last looked up; not locked
        self.placeholder: int | None = None  # where the canvas is in the batch in flight
        self.spec: CanvasSpec | None = None
        self.canvas: Canvas | None = None
        self.logprobs: dict[int, TokenLogprob] = {}  # by slot of the canvas
        self.hidden_sum: NDArray[np.float32] | float = 0.0
        self.output = SampleOutput()
        self._page_keys: list[bytes] = []

        self.end = len(self.tokens)
        self.first_row = self.context_end = self.frame.floor(self.end)
        if self.generation:
            self._open_canvas(leftover=[])
        # The rows that each pass keeps for it, enough for a canvas or for a block of context.
        block_rows = 0 if self.frame.horizon else self.frame.width + self.frame.layout.lookback
        self.held_rows = max(self.end - self.first_row, block_rows)

    def picture(self) -> Picture:
        canvas = self.canvas
        assert canvas
        first = len(self.tokens) - canvas.start
        slots = range(first, min(len(canvas.tokens), first + self.tokens_left))
        tokens = [canvas.tokens[slot] for slot in slots]
        return Picture(
            self.emitted,
            canvas.step,
            canvas.final > 0,
            [None if token == self.capacity.mask_token_id else token for token in tokens],
            [canvas.open[slot] or 0 < canvas.final <= slot for slot in slots],
        )

    def page_keys(self) -> list[bytes]:
        """Cache keys for the pages before `first_row`, which no pass will write again.

        A key holds the attention rule, and the page's tokens to the end of its last block.
        """
        size, frame, keys = self.capacity.page_size, self.frame, self._page_keys
        # Pooling needs every row's hidden state, which the cache does not keep.
        while (start := len(keys) * size) + size <= self.first_row and self.generation:
            seen = self.tokens[start : frame.ceil(start + size)]
            keys.append(array("i", [frame.block, frame.offset, *seen]).tobytes())
        return keys

    def take_canvas(self, canvas: Canvas) -> None:
        """Finishes it early if the answer ends within its settled slots: the rest can't matter."""
        assert self.generation
        self.canvas, stops = canvas, self.generation.stop_token_ids
        may_end = len(canvas.tokens) >= self.tokens_left or not stops.isdisjoint(canvas.tokens)
        if not may_end or canvas.final or self.generation.rule.edits:
            return
        settled = canvas.open.index(True) if True in canvas.open else 0
        run = canvas.tokens[len(self.tokens) - canvas.start : settled]
        if len(run) >= self.tokens_left or not stops.isdisjoint(run):
            self.canvas = replace(canvas, final=settled)

    def advance(self) -> int:
        """Moves a finished canvas to the output and opens the next. Returns the tokens emitted."""
        assert self.canvas and self.generation
        canvas, generation = self.canvas, self.generation
        first_slot = len(self.tokens) - canvas.start
        tokens = canvas.tokens[first_slot : canvas.final][: self.tokens_left]
        stops = generation.stop_token_ids
        stop = None if stops.isdisjoint(tokens) else min(map(tokens.index, stops & {*tokens}))
        # A stop token is counted, but is no part of the text.
        taken = self.sample.reader.feed(tokens[:stop]) if self.sample.reader else None
        if taken is not None or stop is not None:
            self.finish_reason = "stop"
            tokens = tokens[: taken if taken is not None else (stop or 0) + 1]
        elif len(tokens) == self.tokens_left:
            is_whole = self.emitted + len(tokens) == len(generation.seed_canvas)
            self.finish_reason = "stop" if generation.ends_with_seed and is_whole else "length"
        elif self.sample.grammar:
            self.sample.grammar.advance(tokens)

        self.tokens += tokens
        self.emitted += len(tokens)
        self.tokens_left -= len(tokens)
        self.output.token_ids += tokens
        if generation.logprobs is not None:
            entries = [self.logprobs[first_slot + i] for i in range(len(tokens))]
            self.output.logprobs += entries
            self.output.cumulative_logprob += sum(entry.logprob for entry in entries)
        if not self.finish_reason:
            self._open_canvas(leftover=canvas.tokens[canvas.final :])
        return len(tokens)

    def take_output(self) -> SampleOutput:
        output = self.output
        self.output = SampleOutput(cumulative_logprob=output.cumulative_logprob)
        output.finish_reason = self.finish_reason
        if self.sample.reader:
            output.text = self.sample.reader.take(final=self.finish_reason is not None)
        return output

    def _open_canvas(self, leftover: list[int]) -> None:
        assert self.generation
        generation, frame, length = self.generation, self.frame, len(self.tokens)
        start = frame.last_boundary(length)
        end = frame.canvas_end(length, len(generation.seed_canvas) if generation.read_only else 0)
        end = min(end, self.capacity.max_model_len)
        known, in_view = length - start, max(end, frame.horizon) - length
        fresh = generation.rule.guess(self.tokens, leftover, in_view)
        if fresh is None:
            assert self.capacity.mask_token_id is not None
            fresh = [self.capacity.mask_token_id] * in_view
        tokens = self.tokens[start:] + fresh
        is_open, pinned = [False] * known + [True] * in_view, [True] * known + [False] * in_view
        if seed := generation.seed_canvas[self.emitted : self.emitted + in_view]:
            for slot, given in enumerate(seed, known):
                pinned[slot] = self.emitted + slot - known in generation.pinned
                if given is not None:
                    tokens[slot], is_open[slot] = given, generation.seed_is_noise
        suffix = [*self.sample.closing]
        if end < frame.horizon:  # the rest of the answer is in view, but is no part of the canvas
            suffix[:0] = tokens[(width := end - start) :]
            del tokens[width:], is_open[width:], pinned[width:]

        max_steps = self._max_steps(generation, is_open)
        self.spec = CanvasSpec(self.sample, generation, tokens, pinned, max_steps, suffix)
        self.canvas = Canvas(start, tokens, is_open)
        self.first_row, self.context_end = frame.first_row(start), frame.floor(start)
        self.end = frame.last_row(end) + len(self.sample.closing)
        self.logprobs = {}

    def _max_steps(self, generation: Generation, is_open: list[bool]) -> int:
        seeding = self.frame.layout.seeds_first_slot and is_open[0]  # not a denoising pass
        slots = sum(is_open) - seeding
        # A grammar may let only one slot settle a pass.
        steps = max(1, generation.rule.max_steps(slots), slots if self.sample.grammar else 0)
        return seeding + min(steps, generation.max_steps or steps)
