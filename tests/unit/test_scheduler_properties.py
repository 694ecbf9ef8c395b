"""Random arrivals, aborts, deadlines and failures, in every mode and layout."""

import logging
import time
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from dllm_backend import DllmScheduler, IncomingMessage, Settings
from dllm_backend.batch import Capacity
from dllm_backend.layout import Layout
from dllm_backend.request import Generation, Request, Sample
from dllm_backend.scheduler.policies import POLICIES
from support.fake_worker import CURSED, MASK, FakeRule, FakeWorker, reference

LAYOUTS = [
    Layout("grid"),
    Layout("grid", shift=True),
    Layout("grid", grid_ends_with_prompt=True),
    Layout("causal", two_way_canvas=True),
    Layout("causal", two_way_canvas=True, shift=True),
    Layout("full"),
]
IDS = st.sampled_from("abcdefgh")
SEEN = Counter()


class Driver:
    """Turns the scheduler's loop by hand."""

    def __init__(self, overlap=False, pages=12, rows=48, **options):
        self.worker = FakeWorker(Capacity(pages, 4, pages * 4, rows, 8, overlap, MASK))
        self.scheduler = DllmScheduler(
            self.worker,
            request_builder=lambda data: data(),
            result_adapter=lambda output: output,
            settings=Settings(**options),
        )
        in_flight = self.scheduler._in_flight
        self.worker.follows_a_failure = lambda future: (
            in_flight[0][1] is not future and in_flight[0][1].exception()
        )

    def send(self, request_id, build):
        self.scheduler.inbox.put(IncomingMessage(request_id, "new_request", build))

    def turn(self):
        self.scheduler._receive(wait=False)
        self.scheduler._next_deadline_check = 0
        self.scheduler._turn()
        outbox = self.scheduler.outbox
        return [outbox.get() for _ in range(outbox.qsize())]


class Machine(RuleBasedStateMachine):
    @initialize(
        layout=st.sampled_from(LAYOUTS),
        overlap=st.booleans(),
        batching=st.sampled_from(["fdfo", "sync"]),
        policy=st.sampled_from(sorted(POLICIES)),
        prefix_cache=st.sampled_from([True, True, False]),
        rows=st.sampled_from([10, 64]),
    )
    def start(self, layout, overlap, batching, policy, prefix_cache, rows):
        self.layout = layout
        self.driver = Driver(
            overlap,
            rows=64 if layout.context == "full" else rows,
            batching=batching,
            schedule_policy=policy,
            prefix_cache=prefix_cache,
            max_running_requests=4,
            max_waiting_requests=2,
        )
        self.sent = self.ended = 0
        self.open = {}  # id -> (request, tokens so far by sample, error codes that it may get)
        self.admission = self.driver.scheduler._admission

    @rule(
        request_id=IDS,
        shared=st.integers(0, 14),
        own=st.lists(st.sampled_from([2, 3, MASK]), min_size=1, max_size=4),
        width=st.integers(1, 4),
        max_tokens=st.sampled_from([1, 6, 20, 26]),
        n=st.integers(1, 3),
        priority=st.integers(0, 2),
        kind=st.sampled_from(["plain"] * 6 + ["host", "embed", "cursed", "late", "unbuildable"]),
    )
    def arrive(self, request_id, shared, own, width, max_tokens, n, priority, kind):
        prompt = [CURSED] * 4 * (kind == "cursed") + [4] * shared + own
        max_tokens = 0 if kind == "embed" else min(max_tokens, 44 - len(prompt))
        sample = Sample(prompt, self.layout.frame(width, len(prompt), max_tokens))
        generation = Generation(FakeRule(kind == "host"), max_tokens) if max_tokens else None
        request = Request(
            [sample] * n, generation, bool(generation), priority, 1e-9 if kind == "late" else None
        )
        self.driver.send(
            request_id, (lambda: 1 / 0) if kind == "unbuildable" else (lambda: request)
        )
        self.sent += 1
        refused = request_id in self.open or len(self.open) == 6 or kind == "unbuildable"
        self.driver.scheduler._receive(wait=False)
        if refused:
            message = self.driver.scheduler.outbox.get_nowait()
            assert (message.request_id, message.type) == (request_id, "error")
            self.ended += 1
        else:
            may_fail = {"cursed": {"INTERNAL"}, "late": {"UNAVAILABLE"}}.get(kind, set())
            self.open[request_id] = (request, [[] for _ in range(n)], may_fail)
        self.turn()

    @rule(request_id=IDS)
    def abort(self, request_id):
        self.driver.scheduler.abort(request_id)
        if request_id in self.open:
            self.open[request_id][2].add("CANCELLED")
        self.turn()
        assert request_id not in self.open

    @rule(passes=st.integers(1, 12))
    def run(self, passes):
        for _ in range(passes):
            self.turn()
            if self.driver.worker.queue:
                self.driver.worker.run_next()
            self.turn()
            self.pages_are_conserved()

    def turn(self):
        for message in self.driver.turn():
            request, tokens, may_fail = self.open[message.request_id]
            if message.type == "error":
                assert message.data.code in may_fail
            else:
                for own, sample in zip(tokens, message.data.samples, strict=True):
                    own += sample.token_ids
            if message.type == "result":
                self.check_answer(request, tokens, message.data)
            if message.type != "stream":
                del self.open[message.request_id]
                self.ended += 1

    def check_answer(self, request, tokens, output):
        prompt, frame = request.samples[0].prompt, request.samples[0].frame
        if request.generation:
            assert tokens == [reference(prompt, frame, request.generation.max_tokens)] * len(tokens)
        else:
            expected = np.array([sum(prompt), len(prompt)])
            for sample in output.samples:
                assert sample.embedding == pytest.approx(expected / np.linalg.norm(expected))

    @invariant()
    def pages_are_conserved(self):
        admission, pool = self.admission, self.admission.pool
        leases = [*admission.running.values(), *admission._draining]
        nodes = list(pool.cache._roots.values())
        for node in nodes:
            nodes += node.children.values()
        private = [page for lease in leases for page in lease.pages[len(lease.path) :]]
        assert sorted(pool._free + private + [n.page for n in nodes]) == list(range(pool.num_pages))
        locks = Counter(node for lease in leases for node in lease.path)
        assert all(node.locks == locks[node] for node in nodes)
        assert set(pool.cache._idle) == {node for node in nodes if not node.locks}
        assert self.driver.worker.pages_being_written() <= set(private)
        assert admission.held_rows == sum(sequence.held_rows for sequence in admission.running)

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        for _ in range(2000):
            if self.open or self.driver.worker.queue:
                self.run(1)
        self.turn()
        assert not self.open, "a request starved"
        assert self.ended == self.sent
        stats = self.driver.scheduler.stats
        assert stats.kv_tokens_in_use == stats.requests_running == stats.requests_waiting == 0
        SEEN.update(stats.outcomes)
        SEEN.update(preempted=stats.preemptions_total, cached=stats.cached_prompt_tokens_total)


def test_pages_are_conserved_and_every_request_ends_once(caplog):
    caplog.set_level(logging.CRITICAL)
    options = settings(
        max_examples=400,
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking these long runs takes many minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Machine, settings=options)
    events = (
        "ok",
        "invalid",
        "cancelled",
        "deadline",
        "queue_full",
        "error",
        "preempted",
        "cached",
    )
    assert all(SEEN[event] for event in events), SEEN


@pytest.mark.parametrize("policy", POLICIES)
def test_ageing_lets_any_request_through_an_endless_flood(policy, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    driver = Driver(schedule_policy=policy, max_running_requests=1)

    def send(request_id, prompt, max_tokens, priority):
        sample = Sample(prompt, Layout("grid").frame(4, len(prompt), max_tokens))
        request = Request(
            [sample], Generation(FakeRule(), max_tokens), False, priority, None, clock[0]
        )
        driver.send(request_id, lambda: request)

    send("humble", [3], 1, priority=1000)
    for index in range(3):
        send(f"first{index}", [4] * 8, 4, priority=0)
    ended = []
    while "humble" not in ended:
        clock[0] += 0.1
        assert clock[0] < 60
        for message in driver.turn():
            assert message.type == "result"
            ended.append(message.request_id)
            send(f"flood{len(ended)}", [4] * 8, 4, priority=0)
        if driver.worker.queue:
            driver.worker.run_next()
    assert len(ended) > 20  # priority did count for a while
