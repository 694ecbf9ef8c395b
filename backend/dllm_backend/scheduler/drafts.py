"""Spends a pass's spare rows on drafts: guesses at the next states of its canvases."""

import itertools
from collections import defaultdict

from dllm_backend.batch import MAX_DRAFTS_PER_PASS, Drafts, PassResults, Segment
from dllm_backend.request import MAX_AUTO_DRAFTS
from dllm_backend.scheduler.batch_builder import Step
from dllm_backend.scheduler.kv_cache import KVCacheManager
from dllm_backend.scheduler.stats import Pace, SchedulerStats

# Past about this many rows even the largest GPUs are bound by arithmetic, so none is spare.
MAX_AUTO_ROWS = 256
CHOICES = (3, 1, MAX_AUTO_DRAFTS, 0)  # in the order of their trials
MEMORY = 0.97  # a pass's weight falls by this at each later pass of its kind
MIN_GAIN, MIN_STEPS = 0.05, 8  # over no drafts, and behind that figure; less could be noise
# Trials of a worse choice may lose this share of the time. One starts once that comes to a few
# passes' worth, and ends when that is spent.
TRIAL_SHARE, SAVED_PASSES, MAX_TRIAL_PASSES = 0.015, 3, 32
# In a batch, drafts cost more than their passes show. They put the canvases out of step, and those
# whose guesses fail pay for the others' rows. So there they must gain more, and are tried less.
BATCH_CAUTION = 4


class Drafter:
    """Drafts take only what is left once a pass is built, so they keep no request waiting."""

    def __init__(self, kv_cache: KVCacheManager, stats: SchedulerStats) -> None:
        self._kv_cache, self._stats = kv_cache, stats
        self._tuner = DraftTuner()
        self._has_drafted = False

    def add_drafts(self, step: Step, max_rows: int) -> None:
        if not (drafting := _drafting(step)):
            return
        self._has_drafted = True
        segments = [step.batch[index] for index in drafting]
        widths = list(map(_draft_rows, segments))
        pages = list(map(self._kv_cache.pages_for, widths))
        rows = step.rows
        fitting = min(
            (max_rows - rows) // sum(widths),
            self._kv_cache.available_pages // sum(pages),
            MAX_DRAFTS_PER_PASS // len(segments),
        )
        auto = 0
        if any(map(_is_auto, segments)):
            room = min(fitting, (MAX_AUTO_ROWS - rows) // sum(widths))
            auto = self._tuner.choose(len(step.batch), room)

        if not auto and all(map(_is_auto, segments)):  # the usual case in a large batch
            for index in drafting:
                step.runs[index].extra_canvases = 0
            return
        tried = []
        for index, segment in zip(drafting, segments, strict=True):
            assert segment.generation
            run = step.runs[index]
            count = (
                auto if _is_auto(segment) else max(0, min(fitting, segment.generation.max_drafts))
            )
            has_guesses = not segment.opens_canvas and run.extra_canvases >= count
            run.extra_canvases = count
            segment.drafts = Drafts(count, []) if count else None
            tried.append(count * has_guesses)

        borrowed = self._kv_cache.borrow(sum(map(int.__mul__, tried, pages)))
        at = 0
        for segment, count, width, size in zip(segments, tried, widths, pages, strict=True):
            if segment.drafts:
                segment.drafts.pages.extend(borrowed[at : (at := at + size)] for _ in range(count))
                step.extra_rows += count * width

    def note(self, step: Step, results: PassResults, seconds: float) -> None:
        """Counts what a pass's drafts gained, and tells the tuner what that cost."""
        steps, auto = len(step.batch), None
        for index in _drafting(step) if self._has_drafted else ():
            segment, owner = step.batch[index], step.sequences[index].owner
            drafts, accepted = segment.drafts, results.accepted.get(index, 0)
            if drafts and drafts.pages:
                owner.drafts_tried += len(drafts.pages)
                owner.drafts_accepted += accepted
                self._stats.drafts_tried_total += len(drafts.pages)
                self._stats.drafts_accepted_total += accepted
                steps += accepted
            if _is_auto(segment):
                auto = drafts.count if drafts else 0
        if auto is not None and results.is_timed and not any(map(_has_prompt_rows, step.batch)):
            self._tuner.note(len(step.batch), auto, steps / len(step.batch), seconds)


def _drafting(step: Step) -> list[int]:
    """The segments whose requests want drafts."""
    pairs = enumerate(step.batch)
    return [i for i, own in pairs if own.canvas and own.generation and own.generation.draft_states]


def _draft_rows(segment: Segment) -> int:
    assert segment.canvas
    start, end = segment.canvas.repeated_rows
    return end - start


def _is_auto(segment: Segment) -> bool:
    return segment.generation is not None and segment.generation.draft_states == "auto"


def _has_prompt_rows(segment: Segment) -> bool:
    """More than a commit's, so the pass's time says nothing about drafts."""
    canvas = segment.canvas
    return not canvas or canvas.first_row - segment.start > canvas.end - canvas.start


class DraftTuner:
    """Chooses the number of drafts for `auto`, by timing the choices against each other.

    What a draft's rows cost depends on the model, the device and the batch, and what they gain
    depends on the text. So neither is assumed.
    """

    def __init__(self) -> None:
        self._paces: dict[tuple[int, int], Pace] = defaultdict(Pace)  # by batch size and drafts
        self._next_choices = itertools.cycle(CHOICES)
        self._saved_s = 0.0
        self._trial, self._trial_passes = 0, 0  # the choice on trial, and its passes to come

    def choose(self, batch_size: int, room: int) -> int:
        """`room` is the most drafts per canvas that the pass could hold."""
        if room < 1:
            return 0
        best, plain = self._best(batch_size, room), self._paces[batch_size, 0].steps_per_s
        if not self._trial_passes and self._saved_s * plain >= SAVED_PASSES:
            self._trial = next(c for c in self._next_choices if c <= room and c != best)
            self._trial_passes = MAX_TRIAL_PASSES
            self._paces.pop((batch_size, self._trial), None)  # its old figures are out of date
        return self._trial if self._trial_passes and self._trial <= room and plain else best

    def note(self, batch_size: int, drafts: int, steps: float, seconds: float) -> None:
        """A pass took each canvas this many steps, on average."""
        pace = self._paces[batch_size, drafts]
        pace.steps, pace.seconds = MEMORY * pace.steps + steps, MEMORY * pace.seconds + seconds
        if not self._trial_passes:
            share = TRIAL_SHARE / _caution(batch_size)
            self._saved_s = min(self._saved_s + share * seconds, 2 * SAVED_PASSES * seconds)
            return
        best = self._paces[batch_size, self._best(batch_size, MAX_AUTO_DRAFTS)].steps_per_s
        self._saved_s -= seconds - (steps / best if best else 0)
        self._trial_passes -= 1
        if self._saved_s < 0 or not self._trial_passes:
            self._trial_passes, self._saved_s = 0, min(0.0, self._saved_s)

    def _best(self, batch_size: int, room: int) -> int:
        def worth(drafts: int) -> float:
            pace = self._paces[batch_size, drafts]
            if not drafts:
                return pace.steps_per_s * (1 + MIN_GAIN * _caution(batch_size))
            return pace.steps_per_s if pace.steps >= MIN_STEPS else -1.0

        return max((choice for choice in CHOICES if choice <= room), key=worth)


def _caution(batch_size: int) -> int:
    return 1 if batch_size == 1 else BATCH_CAUTION
