"""Overlap follows the times of the passes, on a simulated device and clock."""

import operator
from concurrent.futures import Future

import pytest

from dllm_backend import IncomingMessage, Settings
from dllm_backend.batch import Capacity, PassResults
from dllm_backend.layout import Layout
from dllm_backend.request import Generation, GenerationRequest, SequenceSpec
from dllm_backend.scheduler.loop import DllmScheduler
from support.fake_worker import MASK, FakeAlgorithm

PASS_MS, HOST_MS = 2.0, 2.0


@pytest.fixture
def wide_batches_overlap_too():
    """Here they start as they do in a server."""


class Simulation:
    """Its canvases never finish, so every row of lookahead is wasted."""

    kernel_fallbacks = 0

    def __init__(self, requests, width, row_ms):
        self.capacity = Capacity(4096, 16, 4096, 4096, 2048, 128, True, MASK)
        self.death, self.row_ms, self._needed = Future(), row_ms, requests * width
        self._now, self._running = 0.0, []  # (when it ends, its future)
        settings = Settings(stall_timeout=1e6)
        self._loop = DllmScheduler(
            self, request_builder=operator.call, settings=settings, clock=lambda: self._now / 1000
        )
        generation = Generation(Endless(), 4 * width, opens_ahead=True)
        sample = SequenceSpec([2] * width, Layout("grid").pattern(width, width, 4 * width))
        request = GenerationRequest([sample] * requests, generation)
        self._loop.inbox.put(IncomingMessage("a", "new_request", lambda: request))

    def submit(self, batch, *, follows):
        self._now += HOST_MS
        self._rows.append(sum(segment.end - segment.start for segment in batch))
        starts = max([self._now, *(end for end, _ in self._running)])
        self._running.append((starts + PASS_MS + self.row_ms * self._rows[-1], Future()))
        return self._running[-1][1]

    def release(self, sequence_id):
        raise AssertionError("no sequence ends")

    def share_with_added_rows(self, passes):
        self._rows = []
        while len(self._rows) < passes:
            self._loop.receive(wait=False)
            if not self._loop.turn():
                end, future = self._running.pop(0)
                self._now = max(self._now, end)
                future.set_result(PassResults({}, {}, []))
        return sum(rows > self._needed for rows in self._rows) / passes


class Endless(FakeAlgorithm):
    def max_steps(self, open_slots):
        return 1 << 30


@pytest.mark.parametrize(("requests", "width"), [(1, 4), (1, 256), (128, 4)])
@pytest.mark.parametrize(("added_ms", "expected"), [(1, 1), (3, 0), (20, 0)])
def test_rows_are_added_only_where_they_cost_less_than_the_host(
    requests, width, added_ms, expected
):
    simulation = Simulation(requests, width, added_ms / (requests * width))
    simulation.share_with_added_rows(110)  # which time both ways
    assert simulation.share_with_added_rows(350) == expected


def test_it_follows_a_change_and_its_trials_grow_rare():
    simulation = Simulation(1, 4, row_ms=0)
    assert simulation.share_with_added_rows(400) > 0.9
    simulation.row_ms = 5
    simulation.share_with_added_rows(200)
    assert simulation.share_with_added_rows(4000) < 0.01
