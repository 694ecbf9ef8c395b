"""Captures steps as CUDA graphs, and decides which shapes are worth one."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dllm_backend.workers.tables import CanvasTable

logger = logging.getLogger(__name__)

# A capture holds up every request for as long as a few eager steps, so a shape must recur first.
STEPS_BEFORE_CAPTURE = 16
MOST_GRAPHS, MOST_FAILURES, MOST_COUNTED_SHAPES = 512, 4, 4096

Work = Callable[[], list[Tensor]]


class GroupShape(NamedTuple):
    table: CanvasTable
    records: int  # of its canvases and their drafts, with padding
    drafts: int = 0
    guesses: int = 0


class Shape(NamedTuple):
    """All that two steps must share for one graph to serve both."""

    rows: int
    groups: tuple[GroupShape, ...] = ()  # those in the graph


class Recorder(Protocol):
    def record(self, work: Work) -> Work:
        """Returns a call that repeats the work's kernels, on the very same memory.

        It may run the work, which is harmless: a step never reads what it has stored.
        """


class CudaRecorder:
    def __init__(self) -> None:
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(self, work: Work) -> Work:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                work()  # kernels compile here, which a capture does not allow
                with torch.cuda.graph(
                    graph, self._memory, stream, capture_error_mode="thread_local"
                ):
                    outputs = work()
        except Exception:
            self._memory = torch.cuda.graph_pool_handle()  # the old pool may end with this graph
            raise
        finally:
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None


class Graphs:
    def __init__(self, recorder: Recorder | None) -> None:
        self.replays: dict[Shape, Work] = {}
        self._recorder = recorder
        self._sightings: Counter[Shape] = Counter()
        self._failures = 0

    @property
    def can_capture(self) -> bool:
        has_room = len(self.replays) < MOST_GRAPHS and self._failures < MOST_FAILURES
        return self._recorder is not None and has_room

    def is_due(self, shape: Shape) -> bool:
        """Counts a step that had no graph. True once, when its shape has earned one."""
        if len(self._sightings) >= MOST_COUNTED_SHAPES:
            self._sightings.clear()
        self._sightings[shape] += 1
        return self._sightings[shape] == STEPS_BEFORE_CAPTURE and self.can_capture

    def capture(self, shape: Shape, work: Work) -> None:
        assert self._recorder
        try:
            self.replays[shape] = self._recorder.record(work)
        except Exception as error:
            self._failures += 1
            self._sightings[shape] = STEPS_BEFORE_CAPTURE
            logger.warning(
                "could not capture a CUDA graph of %d rows, so such steps run without one%s: %s",
                shape.rows,
                "" if self.can_capture else ", and no more will be tried",
                error,
            )

    def forget(self, table: CanvasTable) -> None:
        for held in (self.replays, self._sightings):
            for shape in [shape for shape in held if any(g.table is table for g in shape.groups)]:
                del held[shape]
