"""One sample's progress: its tokens, its canvas, and the output that it has yet to send."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dllm_backend.batch import Canvas, CanvasSpec, Capacity
from dllm_backend.request import FinishReason, Request, Sample, SampleOutput, TokenLogprob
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

    @property
    def num_input_tokens(self) -> int:
        samples = self.request.samples
        return sum(len(s.prompt) for s in (samples[:1] if self.request.generation else samples))


class Sequence:
    """A pass over it has the rows up to `end`, from `first_row` or from the last exact row."""

    def __init__(self, job: Job, sample: Sample, capacity: Capacity) -> None:
        self.job = job
        self.sample = sample
        self.frame = sample.frame
        self.generation = job.request.generation
        self.capacity = capacity
        self.tokens = list(sample.prompt)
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
        self.first_row = self.frame.floor(self.end)
        if self.generation:
            self._open_canvas(leftover=[])
        # The rows that each pass keeps for it, enough for a canvas or for a block of context.
        self.held_rows = max(self.end - self.first_row, self.frame.width + self.frame.shift)

    @property
    def tokens_left(self) -> int:
        if not self.generation:
            return 0
        return self.generation.max_tokens - (len(self.tokens) - len(self.sample.prompt))

    def page_keys(self) -> list[bytes]:
        """Cache keys for the pages before `first_row`, which no pass will write again.

        A key holds the attention rule, and the page's tokens to the end of its last block.
        """
        size, frame = self.capacity.page_size, self.frame
        if not self.generation:
            return []  # pooling needs every row's hidden state, which the cache does not keep
        for start in range(len(self._page_keys) * size, self.first_row - size + 1, size):
            seen = self.tokens[start : frame.ceil(start + size)]
            self._page_keys.append(array("i", [frame.block, frame.offset, *seen]).tobytes())
        return self._page_keys

    def advance(self) -> int:
        """Moves a finished canvas to the output and opens the next. Returns the tokens emitted."""
        assert self.canvas and self.generation
        canvas, generation = self.canvas, self.generation
        first_slot = len(self.tokens) - canvas.start
        tokens = canvas.tokens[first_slot : canvas.final][: self.tokens_left]
        stop = next((i for i, t in enumerate(tokens) if t in generation.stop_token_ids), None)
        # A stop token is counted, but is no part of the text.
        taken = self.sample.reader.feed(tokens[:stop]) if self.sample.reader else None
        if taken is not None or stop is not None:
            self.finish_reason = "stop"
            tokens = tokens[: taken if taken is not None else (stop or 0) + 1]
        elif len(tokens) == self.tokens_left:
            self.finish_reason = "length"

        self.tokens += tokens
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
        start = frame.canvas_start(length)
        end = start + frame.width
        if generation.read_only:
            end = max(end, frame.ceil(length + len(generation.seed_canvas)))
        end = min(end, frame.horizon or self.capacity.max_model_len)
        known, count = self.tokens[start:], end - length

        fresh = generation.rule.guess(self.tokens, leftover, count)
        if fresh is None:
            assert self.capacity.mask_token_id is not None
            fresh = [self.capacity.mask_token_id] * count
        is_open, pinned = [True] * count, [False] * count
        emitted = length - len(self.sample.prompt)
        for slot, given in enumerate(generation.seed_canvas[emitted : emitted + count]):
            pinned[slot] = emitted + slot in generation.pinned
            if given is not None:
                fresh[slot], is_open[slot] = given, False

        max_steps = max(1, generation.rule.max_steps(sum(is_open)))
        self.spec = CanvasSpec(
            self.sample,
            generation,
            seed=known + fresh,
            pinned=[True] * len(known) + pinned,
            max_steps=min(max_steps, generation.max_steps or max_steps),
        )
        self.canvas = Canvas(start, self.spec.seed, open=[False] * len(known) + is_open)
        self.first_row, self.end = frame.first_row(start), frame.last_row(end)
        self.logprobs = {}
