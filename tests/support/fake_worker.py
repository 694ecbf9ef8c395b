"""A worker with no tensors, whose passes run when the test says so.

Each KV slot records its token and a digest of all that it attended to. Every pass checks the
slots that it reads, so a page that is stale, shared wrongly or freed too soon is caught.
"""

from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from dllm_backend.batch import CanvasOutcome, PassResults
from dllm_backend.errors import OutOfMemory

MASK, STOP, CURSED = 1, 5, 99


@dataclass(frozen=True)
class FakeAlgorithm:
    needs_host: bool = False
    speed: int = 2  # the most slots that a pass settles
    keeps_part: bool = False  # as `jacobi` does: it fills all slots, and keeps some
    edits: bool = False

    def max_steps(self, open_slots):
        return open_slots + 1

    def guess(self, tokens, leftover, count):
        return None


def denoise(algorithm, layout, context, canvas):
    """Settles a few slots, to tokens that depend on everything in view."""
    tokens, is_open, step = list(canvas.tokens), list(canvas.open), canvas.step + 1
    if layout.speculates and step == 1:
        return CanvasOutcome(tokens, is_open, step, 0, 0)
    digest, width = hash((*context, *tokens)), len(tokens)
    count = width if algorithm.keeps_part else max(1, algorithm.speed - digest % 2)
    # Not from the left, or no slot would settle while one before it is open.
    order = sorted(range(width), key=lambda slot: hash((digest, slot)))
    for slot in [slot for slot in order if is_open[slot]][:count]:
        draw = hash((slot, digest))
        tokens[slot], is_open[slot] = STOP if draw % 13 == 0 else 2 + draw % 3, False
    final = 1 + digest % width if algorithm.keeps_part else 0 if any(is_open) else width
    unchanged = next((i for i in range(final) if tokens[i] != canvas.tokens[i]), final)
    return CanvasOutcome(tokens, is_open, step, final, unchanged)


def reference(sample, generation):
    """The answer, with no scheduler."""
    prompt, pattern = sample.prompt, sample.attention
    tokens, answer_end = list(prompt), len(prompt) + generation.max_tokens
    while len(tokens) < answer_end:
        start = pattern.last_boundary(len(tokens))
        end = start + pattern.width
        end = min(end, answer_end) if pattern.layout.context == "full" else end
        known, count = tokens[start:], end - len(tokens)
        is_open = [False] * len(known) + [True] * count
        canvas = CanvasOutcome(known + [MASK] * count, is_open, 0, 0, 0)
        while not canvas.final:
            canvas = denoise(generation.algorithm, pattern.layout, tokens[:start], canvas)
        tokens[start:] = canvas.tokens[: canvas.final]
    answer = tokens[len(prompt) : answer_end]
    stops = [i for i, token in enumerate(answer) if token in generation.stop_token_ids]
    return answer[: stops[0] + 1] if stops else answer


def rows_of(segment):
    start, end = segment.canvas.repeated_rows if segment.canvas else (0, 0)
    return segment.end - segment.start + (segment.num_canvases - 1) * (end - start)


class FakeWorker:
    kernel_fallbacks = 0

    def __init__(self, capacity, memory_rows=None):
        self.capacity = capacity
        self.death = Future()
        self.queue = deque()
        self.canvases = {}  # by sequence id
        self.released = []
        self.overlapped = 0
        self.seen = Counter()
        self._memory_rows = memory_rows or capacity.max_batch_tokens
        self._slots, self._window_slots = {}, {}
        self._has_failed = False

    def submit(self, batch, *, follows):
        assert len(self.queue) <= min(follows, self.capacity.overlap)
        assert sum(map(rows_of, batch)) <= self.capacity.max_batch_tokens
        assert len({s.sequence_id for s in batch}) == len(batch)
        assert len(batch) <= self.capacity.max_running_requests
        adapters = {s.sample.adapter for s in batch} - {None}
        assert len(adapters) <= self.capacity.max_adapters
        self.seen["adapters"] += len(adapters)
        self.overlapped += follows
        self.queue.append((batch, self.released, follows, future := Future()))
        self.released = []
        return future

    def release(self, sequence_id):
        self.released.append(sequence_id)

    def forget_keys_and_values(self):
        self._slots, self._window_slots = {}, {}

    def pages_being_written(self):
        size = self.capacity.page_size
        segments = [segment for batch, *_ in self.queue for segment in batch]
        return {s.pages[position // size] for s in segments for position in range(s.start, s.end)}

    def run_next(self):
        batch, released, follows, future = self.queue.popleft()
        for sequence_id in released:
            self.canvases.pop(sequence_id, None)
        error = None
        if (follows and self._has_failed) or any(CURSED in s.tokens for s in batch):
            error = RuntimeError("a cursed token, or no result to rest on")
        elif sum(map(rows_of, batch)) > self._memory_rows:
            error = OutOfMemory()
            self.seen["out_of_memory"] += 1
        self._has_failed = error is not None
        if error:
            future.set_exception(error)
            return
        results = PassResults({}, {}, [])
        borrowed = [page for s in batch if s.drafts for own in s.drafts.pages for page in own]
        assert len(set(borrowed) - {page for s in batch for page in s.pages}) == len(borrowed)
        for page in borrowed:  # drafts leave rubbish
            self._slots |= {(page, i): (MASK, None) for i in range(self.capacity.page_size)}
        for index, segment in enumerate(batch):
            self._run(segment, index, results)
        assert len(self.canvases) <= self.capacity.max_running_requests
        future.set_result(results)

    def _run(self, segment, index, results):
        size, pattern = self.capacity.page_size, segment.sample.attention
        slots = [(segment.pages[p // size], p % size) for p in range(segment.end)]
        assert len(segment.tokens) == segment.end - segment.start
        tokens = [self._slots[slot][0] for slot in slots[: segment.start]] + list(segment.tokens)
        place, two_way_from, end = segment.canvas, segment.end, segment.end
        if place:
            canvas = None if segment.opens_canvas else self.canvases[segment.sequence_id]
            if segment.next_canvas and canvas.final == len(canvas.tokens):
                tokens[place.start : place.end] = canvas.tokens
                place, canvas = segment.next_canvas, None
                self.seen["moved_on"] += 1
            canvas = canvas or CanvasOutcome(place.opening.tokens, place.opening.open, 0, 0, 0)
            tokens[place.start : place.end], end = canvas.tokens, place.end_row
            if pattern.layout.two_way_canvas:
                two_way_from = place.start
            elif pattern.layout.speculates and segment.opens_canvas:
                two_way_from = place.start - 1
            assert segment.start <= max(0, place.start - pattern.layout.lookback)
            if segment.generation.processors:
                known = segment.known[: segment.num_known]
                assert known == tokens[: len(known)] and len(known) >= segment.canvas.start
                self.seen["processors"] += 1
        for span in segment.sample.images:
            assert span.image.rows is not None
            assert not (span.two_way and span.start < segment.end < span.end)

        def digest(position):
            seen = end if position >= two_way_from else min(end, pattern.ceil(position + 1))
            images = [span.image.key for span in segment.sample.images if span.start < seen]
            return hash((pattern.block, pattern.offset, *images, *tokens[:seen]))

        for position, slot in enumerate(slots):
            if position < segment.start:
                assert self._slots[slot][1] == digest(position), f"row {position} is stale"
            else:  # lookahead that goes unused leaves rubbish
                self._slots[slot] = tokens[position], digest(position) if position < end else None
        if self.capacity.window:
            self._slide(segment, slots)
        if not segment.generation:
            total = [sum(segment.tokens), len(segment.tokens)]
            results.pooled[index] = np.array([total, [0, 0]], np.float32)
        elif place:
            self._step(segment, index, place, canvas, tokens[: place.start], results)

    def _slide(self, segment, slots):
        """A sliding layer's pool must hold the same as the other, wherever a row can see."""
        size, start = self.capacity.page_size, segment.start
        assert len(segment.window_pages) == len(segment.pages)
        images = [s.start for s in segment.sample.images if s.two_way and s.start <= start < s.end]
        for position in range(max(0, min([start + 1 - self.capacity.window, *images])), len(slots)):
            slot = segment.window_pages[position // size], position % size
            if position < start:
                assert self._window_slots[slot] == self._slots[slots[position]], position
            self._window_slots[slot] = self._slots[slots[position]]

    def _step(self, segment, index, place, canvas, context, results):
        """Some of its drafts turn out right, and each of those is a further step."""
        algorithm, layout = segment.generation.algorithm, segment.sample.attention.layout
        tried = segment.num_canvases - 1 if place is segment.canvas else 0
        fed, outcomes = canvas.tokens, []
        for _ in range(1 + hash((*context, *fed)) % (1 + tried)):
            if not canvas.final:
                canvas = denoise(algorithm, layout, context, canvas)
                same = [a == b for a, b in zip(fed, canvas.tokens, strict=True)][: canvas.final]
                outcomes.append(replace(canvas, unchanged=[*same, False].index(False)))
        self.canvases[segment.sequence_id] = canvas
        if tried:
            results.accepted[index] = max(0, len(outcomes) - 1)
        told = [
            o
            for o in outcomes or [replace(canvas)]
            if o.final or segment.reports or STOP in o.tokens
        ]
        if told:
            *results.earlier[index], results.canvases[index] = told
