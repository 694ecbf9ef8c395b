"""Where each of a sample's canvases stands, and what it holds before its first pass."""

from collections.abc import Sequence

from dllm_backend.batch import CanvasSpan, Capacity, Opening
from dllm_backend.request import Generation, SequenceSpec


class CanvasOpener:
    def __init__(self, sample: SequenceSpec, generation: Generation, capacity: Capacity) -> None:
        self._sample, self._generation, self._capacity = sample, generation, capacity
        self._answer_end = len(sample.prompt) + generation.max_tokens
        self._blank: CanvasSpan | None = None  # the latest, if nothing was given for it

    def open(self, tokens: Sequence[int], leftover: list[int]) -> CanvasSpan:
        """The canvas after `tokens`. `leftover` is what the one before it did not keep."""
        return self._open(len(tokens), tokens, leftover)

    def open_ahead(self, canvas: CanvasSpan, tokens: Sequence[int]) -> CanvasSpan | None:
        """The canvas that will follow this one, if the device could start it by itself."""
        if canvas.is_last or not self._generation.opens_ahead:
            return None
        following = self._open(canvas.end, tokens, [])
        return following if following.end - following.start == canvas.end - canvas.start else None

    def _open(self, length: int, tokens: Sequence[int], leftover: list[int]) -> CanvasSpan:
        if (last := self._blank) and length == last.end:
            width = last.end - last.start
            if length + width <= self._capacity.max_model_len:
                self._blank = _moved(last, width, self._answer_end)
                return self._blank
        pattern, generation = self._sample.attention, self._generation
        start, seeded = pattern.last_boundary(length), len(generation.seed_canvas)
        end = pattern.canvas_end(length, seeded if generation.read_only else 0)
        end = min(end, self._capacity.max_model_len)
        view_end, closing = pattern.view_end(end), self._sample.closing
        is_blank = (
            generation.opens_ahead
            and pattern.keeps_context
            and length >= len(self._sample.prompt) + seeded
            and view_end - length == end - start == pattern.width
        )
        opening, suffix = self._fill(tokens, leftover, start, length, end)
        end_row = view_end - pattern.unseen_slots + len(closing)
        canvas = CanvasSpan(
            opening,
            start,
            end,
            first_row=pattern.first_row(start),
            end_row=end_row,
            context_end=pattern.floor(start),
            suffix=[*suffix, *closing],
            is_last=end >= self._answer_end,
            later_rows=pattern.later_rows(start, end, end_row),
        )
        self._blank = canvas if is_blank else None
        return canvas

    def _fill(
        self, tokens: Sequence[int], leftover: list[int], start: int, length: int, end: int
    ) -> tuple[Opening, list[int]]:
        """The opening, and the tokens of the answer that are in view after the canvas."""
        generation, emitted = self._generation, length - len(self._sample.prompt)
        known, in_view = length - start, self._sample.attention.view_end(end) - length
        fresh = generation.algorithm.guess(tokens, leftover, in_view)
        if fresh is None:
            assert self._capacity.mask_token_id is not None
            fresh = [self._capacity.mask_token_id] * in_view
        slots = [*tokens[start:length], *fresh]
        is_open, pinned = [False] * known + [True] * in_view, [True] * known + [False] * in_view
        # A seed of open slots is the algorithm's to feed, so it stays out of the rows beyond.
        seeded = end - length if generation.seed_is_noise else in_view
        for slot, given in enumerate(generation.seed_canvas[emitted : emitted + seeded], known):
            pinned[slot] = emitted + slot - known in generation.pinned
            if given is not None:
                slots[slot], is_open[slot] = given, generation.seed_is_noise
        width = end - start
        max_steps = self._max_steps(is_open[:width])
        return Opening(slots[:width], is_open[:width], pinned[:width], max_steps), slots[width:]

    def _max_steps(self, is_open: list[bool]) -> int:
        generation, sample = self._generation, self._sample
        seeding = sample.attention.layout.seeds_first_slot and is_open[0]  # not a denoising pass
        slots = sum(is_open) - seeding
        # A grammar may let only one slot settle a pass.
        steps = max(1, generation.algorithm.max_steps(slots), slots if sample.grammar else 0)
        return seeding + min(steps, generation.max_steps or steps)


def _moved(canvas: CanvasSpan, distance: int, answer_end: int) -> CanvasSpan:
    """Most canvases are the one before them, further on."""
    end = canvas.end + distance
    return CanvasSpan(
        canvas.opening,
        canvas.start + distance,
        end,
        first_row=canvas.first_row + distance,
        end_row=canvas.end_row + distance,
        context_end=canvas.context_end + distance,
        suffix=canvas.suffix,
        is_last=end >= answer_end,
    )
