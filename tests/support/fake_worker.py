"""A worker with no tensors, whose passes run when the test says so.

Each KV slot records its token and a digest of all that it attended to. Every pass checks the
slots that it reads, so a page that is stale, shared wrongly or freed too soon is caught.
"""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from dllm_backend.batch import Canvas, Outcome

MASK, CURSED = 1, 99


@dataclass(frozen=True)
class FakeRule:
    needs_host: bool = False
    edits: bool = False

    def max_steps(self, open_slots):
        return open_slots

    def guess(self, tokens, leftover, count):
        return None


def denoise(context, canvas):
    """Settles one or two slots, to tokens that depend on everything in view."""
    tokens, is_open = list(canvas.tokens), list(canvas.open)
    digest = hash((*context, *tokens))
    for slot in [i for i in range(len(tokens)) if is_open[i]][: 1 + digest % 2]:
        tokens[slot], is_open[slot] = 2 + (digest >> slot + 1) % 3, False
    return Canvas(
        canvas.start, tokens, is_open, canvas.step + 1, 0 if any(is_open) else len(tokens)
    )


def reference(prompt, frame, max_tokens):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + max_tokens:
        start = frame.last_boundary(len(tokens))
        known = tokens[start:]
        count = min(start + frame.width, frame.horizon or 10**6) - len(tokens)
        canvas = Canvas(start, known + [MASK] * count, [False] * len(known) + [True] * count)
        while not canvas.final:
            canvas = denoise(tokens[:start], canvas)
        tokens[start:] = canvas.tokens
    return tokens[len(prompt) :][:max_tokens]


class FakeWorker:
    def __init__(self, capacity):
        self.capacity = capacity
        self.death = Future()
        self.queue = deque()
        self._slots = {}
        self._previous = None
        self.follows_a_failure = lambda future: False

    def submit(self, batch):
        assert len(self.queue) <= self.capacity.overlap
        assert sum(s.end - s.start for s in batch) <= self.capacity.max_batch_tokens
        self.queue.append((batch, Future()))
        return self.queue[-1][1]

    def pages_being_written(self):
        size = self.capacity.page_size
        segments = [segment for batch, _ in self.queue for segment in batch]
        return {s.pages[position // size] for s in segments for position in range(s.start, s.end)}

    def run_next(self):
        batch, future = self.queue.popleft()
        if self.follows_a_failure(future) or any(CURSED in segment.tokens for segment in batch):
            future.set_exception(RuntimeError("a cursed token, or no result to rest on"))
            return
        self._previous = [self._run(segment) for segment in batch]
        future.set_result(self._previous)

    def _run(self, segment):
        size, frame, canvas = self.capacity.page_size, segment.frame, segment.canvas
        if segment.placeholder is not None:
            canvas = self._previous[segment.placeholder].canvas
        slots = [(segment.pages[p // size], p % size) for p in range(segment.end)]
        tokens = [self._slots[slot][0] for slot in slots[: segment.start]] + segment.tokens
        tokens += (canvas.tokens if canvas else []) + [MASK] * frame.horizon
        tokens = tokens[: segment.end]

        def digest(position):
            two_way = canvas and frame.layout.two_way_canvas and position >= canvas.start
            return hash(
                (
                    frame.block,
                    frame.offset,
                    *tokens[: None if two_way else frame.ceil(position + 1)],
                )
            )

        for position, slot in enumerate(slots):
            if position < segment.start:
                assert self._slots[slot][1] == digest(position), f"row {position} is stale"
            else:
                self._slots[slot] = (tokens[position], digest(position))
        if not canvas:
            pooled = np.array([[sum(segment.tokens), len(segment.tokens)], [0, 0]], np.float32)
            return Outcome(pooled=pooled if segment.pooled else None)
        if canvas.final:
            return Outcome(canvas, slots_fed_final=canvas.final)
        return Outcome(denoise(tokens[: canvas.start], canvas))
