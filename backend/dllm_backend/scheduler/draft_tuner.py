"""Chooses the number of drafts for `auto`, by timing the choices against each other.

What a draft's rows cost depends on the model, the device and the batch, and what they gain depends
on the text. So neither is assumed.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from dllm_backend.request import MAX_AUTO_DRAFTS

CHOICES = (3, 1, MAX_AUTO_DRAFTS, 0)  # in the order of their trials
MEMORY = 0.97  # a pass's weight falls by this at each later pass of its kind
MIN_GAIN, MIN_STEPS = 0.05, 8  # over no drafts, and behind that figure; less could be noise
# Trials of a worse choice may lose this share of the time. One starts once that comes to a few
# passes' worth, and ends when that is spent.
TRIAL_SHARE, SAVED_PASSES, MAX_TRIAL_PASSES = 0.015, 3, 32
# In a batch, drafts cost more than their passes show. They put the canvases out of step, and those
# whose guesses fail pay for the others' rows. So there they must gain more, and are tried less.
BATCH_CAUTION = 4


@dataclass(slots=True)
class Pace:
    """Sums over recent passes, the latest counting most."""

    steps: float = 0.0
    seconds: float = 0.0

    @property
    def steps_per_s(self) -> float:
        return self.steps / self.seconds if self.seconds else 0.0


class DraftTuner:
    def __init__(self) -> None:
        self._paces: dict[tuple[int, int], Pace] = defaultdict(Pace)  # by batch size and drafts
        self._turns = itertools.cycle(CHOICES)
        self._saved_s = 0.0
        self._trial, self._trial_passes = 0, 0  # the choice on trial, and its passes to come

    def choose(self, batch_size: int, room: int) -> int:
        """`room` is the most drafts a canvas that the pass could hold."""
        if room < 1:
            return 0
        best, plain = self._best(batch_size, room), self._paces[batch_size, 0].steps_per_s
        if not self._trial_passes and self._saved_s * plain >= SAVED_PASSES:
            self._trial = next(c for c in self._turns if c <= room and c != best)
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
