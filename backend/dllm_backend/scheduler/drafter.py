"""Spends a pass's spare rows on drafts: guesses at the next states of its canvases."""

from dllm_backend.batch import MAX_DRAFTS_PER_PASS, Drafts, PassResults, Segment
from dllm_backend.scheduler.batch_builder import Step
from dllm_backend.scheduler.draft_tuner import DraftTuner
from dllm_backend.scheduler.kv_cache import KVCacheManager
from dllm_backend.scheduler.stats import SchedulerStats

# Past about this many rows even the largest GPUs are bound by arithmetic, so none is spare.
MAX_AUTO_ROWS = 256


class Drafter:
    """Drafts take only what is left once a pass is built, so they keep no request waiting."""

    def __init__(self, kv_cache: KVCacheManager, stats: SchedulerStats) -> None:
        self._kv_cache, self._stats = kv_cache, stats
        self._tuner = DraftTuner()

    def add_drafts(self, step: Step, max_rows: int) -> None:
        if not step.drafting:
            return
        segments = [step.batch[index] for index in step.drafting]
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

        tried = []
        for index, segment in zip(step.drafting, segments, strict=True):
            assert segment.generation
            run = step.runs[index]
            count = (
                auto if _is_auto(segment) else max(0, min(fitting, segment.generation.max_drafts))
            )
            has_guesses, run.guesses = not segment.opens_canvas and run.guesses >= count, count
            segment.drafts = Drafts(count, []) if count else None
            tried.append(count * has_guesses)

        borrowed, at = self._kv_cache.borrow(sum(map(int.__mul__, tried, pages))), 0
        for segment, count, width, size in zip(segments, tried, widths, pages, strict=True):
            if segment.drafts:
                segment.drafts.pages.extend(borrowed[at : (at := at + size)] for _ in range(count))
                step.draft_rows += count * width

    def note(self, step: Step, results: PassResults, seconds: float) -> None:
        """Counts what a pass's drafts gained, and tells the tuner what that cost."""
        steps, auto = len(step.batch), None
        for index in step.drafting:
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
        if auto is not None and not any(map(_has_prompt_rows, step.batch)):
            self._tuner.note(len(step.batch), auto, steps / len(step.batch), seconds)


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
