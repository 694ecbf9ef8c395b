"""The steps that have CUDA graphs, and which shapes are worth one."""

import logging
from collections import Counter
from typing import NamedTuple

from dllm_backend.kernels.recorder import Recorder, Work
from dllm_backend.workers.memory import is_out_of_memory
from dllm_backend.workers.tables import CanvasTable

logger = logging.getLogger(__name__)

# A capture holds up every request for as long as a few eager steps, so a shape must recur first.
STEPS_BEFORE_CAPTURE, STEPS_BEFORE_RETRY = 16, 1024
MAX_GRAPHS, MAX_FAILURES, MAX_COUNTED_SHAPES = 512, 4, 4096


class GroupShape(NamedTuple):
    table: CanvasTable
    records: int  # with padding
    variant: tuple[int, ...] = ()


class Shape(NamedTuple):
    """All that two steps must share for one graph to serve both."""

    rows: int
    groups: tuple[GroupShape, ...] = ()  # those in the graph


class Graphs:
    def __init__(self, recorder: Recorder | None) -> None:
        self.replays: dict[Shape, Work] = {}
        self.captures = 0  # tried so far
        self._recorder = recorder
        self._sightings: Counter[Shape] = Counter()
        self._failures = 0

    @property
    def can_capture(self) -> bool:
        return self._recorder is not None and self._failures < MAX_FAILURES

    def is_due(self, shape: Shape) -> bool:
        """Counts a step that had no graph. True once, when its shape has earned one."""
        if len(self._sightings) >= MAX_COUNTED_SHAPES:
            self._sightings.clear()
        self._sightings[shape] += 1
        return self._sightings[shape] == STEPS_BEFORE_CAPTURE and self.can_capture

    def capture(self, shape: Shape, work: Work) -> None:
        assert self._recorder
        self.captures += 1
        if self._recorder.num_graphs >= MAX_GRAPHS:
            # None can be destroyed alone. The shapes that are still in use will earn theirs again.
            logger.info("%d CUDA graphs have been captured, so they are dropped", MAX_GRAPHS)
            self.clear()
        try:
            self.replays[shape] = self._recorder.record(work)
        except Exception as error:
            # Memory may be free another time. Any other cause would only come again.
            is_lasting = not is_out_of_memory(error)
            self._failures += is_lasting
            self._sightings[shape] = STEPS_BEFORE_CAPTURE if is_lasting else -STEPS_BEFORE_RETRY
            logger.warning(
                "could not capture a CUDA graph of %d rows, so such steps run without one%s: %s",
                shape.rows,
                "" if self.can_capture else ", and no more will be tried",
                error,
            )

    def forget(self, table: CanvasTable) -> None:
        """The recorder keeps the table's graphs, but they are never replayed."""
        for held in (self.replays, self._sightings):
            for shape in [shape for shape in held if any(g.table is table for g in shape.groups)]:
                del held[shape]

    def clear(self) -> None:
        self.replays.clear()
        self._sightings.clear()
        if self._recorder:
            self._recorder.close()

    def close(self) -> None:
        """Later steps run without graphs."""
        self.clear()
        self._recorder = None
