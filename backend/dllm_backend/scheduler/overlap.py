"""Decides whether a pass is launched before the one in flight is read.

That hides the host's time. But it gives each canvas a second block of rows, which a GPU computes
whether or not they are used. Which costs more depends on the model, the device and the batch, so
the two ways are timed against each other, for each size of batch.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from dllm_backend.scheduler.stats import Pace

SPARE_ROWS = 128  # until they are timed, this many more rows are taken to cost nothing
TIMED_PASSES = 16  # of each way
SETTLING_PASSES = 18  # that the first trial does not time: its shapes have no graphs yet
# The passes before a comparison. They grow while its verdict stands, so trials cost ever less.
FIRST_WAIT, WAIT_GROWTH, MAX_WAIT = 48, 8, 1 << 15
MIN_GAIN = 1.03  # less could be noise


class Way(NamedTuple):
    size: int  # batches within a factor of two are alike
    overlaps: bool


@dataclass(slots=True)
class Comparison:
    """It waits, times the usual way, and then times the other."""

    usually_overlaps: bool
    wait: int = FIRST_WAIT
    settling: int = SETTLING_PASSES
    passes: int = 0
    usual: Pace = field(default_factory=Pace)
    other: Pace = field(default_factory=Pace)

    @property
    def is_on_trial(self) -> bool:
        return self.passes >= self.wait + TIMED_PASSES

    def following(self) -> "Comparison":
        if self.other.steps_per_s > MIN_GAIN * self.usual.steps_per_s:
            return Comparison(not self.usually_overlaps, FIRST_WAIT * WAIT_GROWTH, settling=0)
        return Comparison(self.usually_overlaps, min(MAX_WAIT, self.wait * WAIT_GROWTH), settling=0)


class OverlapTuner:
    def __init__(self) -> None:
        self._comparisons: dict[int, Comparison] = {}
        self._last: tuple[Way | None, float] = None, 0.0  # the pass before, and when it was read

    def choose(self, extra_rows: int) -> Way:
        """For a batch to which looking ahead would add this many rows."""
        if not (size := extra_rows.bit_length()):
            return Way(size, overlaps=True)
        if (own := self._comparisons.get(size)) is None:
            own = self._comparisons[size] = Comparison(extra_rows <= SPARE_ROWS)
        return Way(size, own.usually_overlaps != own.is_on_trial)

    def note(self, way: Way | None, canvases: int, now: float) -> None:
        """A pass has been read. `way` is None if its time says nothing about the next."""
        (last_way, last_read), self._last = self._last, (way, now)
        if way is None or way != last_way or not (own := self._comparisons.get(way.size)):
            return
        if way.overlaps == (own.usually_overlaps == own.is_on_trial):
            return  # it was launched before the way changed
        if own.is_on_trial and own.settling:
            own.settling -= 1
            return
        if own.passes >= own.wait:
            pace = own.other if own.is_on_trial else own.usual
            pace.steps, pace.seconds = pace.steps + canvases, pace.seconds + now - last_read
        own.passes += 1
        if own.passes == own.wait + 2 * TIMED_PASSES:
            self._comparisons[way.size] = own.following()

    def note_idle(self) -> None:
        self._last = None, 0.0
