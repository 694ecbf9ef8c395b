"""Random arrivals, aborts, deadlines and failures, in every mode and layout."""

import itertools
import logging
import operator
import time
import zlib
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dllm_backend import IncomingMessage, Settings
from dllm_backend.batch import Capacity
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.layout import Layout
from dllm_backend.models.family import Family
from dllm_backend.request import (
    EmbeddingRequest,
    Generation,
    GenerationRequest,
    Image,
    ImageSpan,
    PendingRequest,
    ProcessorUse,
    Scoring,
    SequenceSpec,
)
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.policies import POLICIES
from support.fake_worker import CURSED, MASK, STOP, FakeAlgorithm, FakeWorker, reference

DECLARED = {
    layout for f in PluginCatalog([]).find(Family).values() for layout in f.layouts.values()
}
# Plugins may declare these too.
OTHERS = {Layout("grid", shift=True), Layout("causal", two_way_canvas=True, shift=True)}
LAYOUTS = sorted(DECLARED | OTHERS, key=repr)
IDS = st.sampled_from("abcdefgh")
SEEN = Counter()
FEATURES = [
    "sealed",
    "drafts",
    "image",
    "other image",
    "scoring",
    "processors",
    "pending",
    "adapter",
    "other adapter",
]


class Driver:
    """Turns the scheduler's loop by hand."""

    def __init__(
        self, overlap=False, pages=12, rows=48, memory_rows=None, tick_s=0, window=0, **options
    ):
        settings = Settings(**options)
        capacity = Capacity(
            pages, 4, min(48, pages * 4), rows, 8, settings.max_running_requests, overlap, MASK
        )
        capacity = replace(capacity, max_adapters=1)
        if window:  # with the smallest pool that the memory plan would give it
            window_pages = capacity.window_pages_for(window + 2 * rows)
            capacity = replace(capacity, window=window, num_window_pages=window_pages)
        self.worker = FakeWorker(capacity, memory_rows)
        clock = partial(next, itertools.count(0, tick_s))
        self.loop = DllmScheduler(
            self.worker, request_builder=operator.call, settings=settings, clock=clock
        )

    def send(self, request_id, build):
        self.loop.inbox.put(IncomingMessage(request_id, "new_request", build))

    def turn(self):
        self.loop.receive(wait=False)
        self.loop._next_deadline_check = 0
        self.loop.turn()
        outbox = self.loop.outbox
        return [outbox.get() for _ in range(outbox.qsize())]


def generation_of(max_tokens, stops=False, **rule):
    rule, stop_ids = FakeAlgorithm(**rule), frozenset([STOP] * stops)
    return Generation(rule, max_tokens, stop_token_ids=stop_ids, opens_ahead=not rule.keeps_part)


def slow_job(work, result):
    work.append((Future(), result))
    return work[-1][0]


class Machine(RuleBasedStateMachine):
    def __init__(self, layout, overlap, window=0):
        super().__init__()
        self.layout, self.overlap, self.window = layout, overlap, window

    @initialize(
        batching=st.sampled_from(["fdfo", "fdfo", "sync"]),
        policy=st.sampled_from(sorted(POLICIES)),
        prefix_cache=st.sampled_from([True, True, False]),
        rows=st.sampled_from([10, 64]),
        is_memory_short=st.sampled_from([False, False, True]),
        max_running=st.sampled_from([4, 9]),
        tick_s=st.sampled_from([0, 0.1]),
    )
    def start(self, batching, policy, prefix_cache, rows, is_memory_short, max_running, tick_s):
        layout, overlap = self.layout, self.overlap
        self.memory_rows = (30 if layout.context == "full" else 9) if is_memory_short else 64
        self.driver = Driver(
            overlap,
            rows=64 if layout.context == "full" else rows,
            memory_rows=self.memory_rows,
            batching=batching,
            schedule_policy=policy,
            prefix_cache=prefix_cache,
            max_running_requests=max_running,
            max_waiting_requests=2,
            pages=12 if max_running == 4 else 40,
            tick_s=tick_s,
            window=self.window,
        )
        self.max_open = max_running + 2
        self.sent = self.ended = 0
        self.scored = {}  # it keeps them, so that no id comes again
        self.open = {}  # id -> (request, tokens so far by sample, error codes that it may get)
        self.admission = self.driver.loop.admission
        self.slow_work = {}  # id -> [(a future that it waits for, what gives its result)]

    @rule(
        request_id=IDS,
        shared=st.integers(0, 14),
        own=st.lists(st.sampled_from([2, 3, MASK]), min_size=1, max_size=4),
        width=st.integers(1, 4),
        max_tokens=st.sampled_from([1, 6, 20, 26]),
        n=st.sampled_from([1, 2, 3, 7]),
        priority=st.integers(0, 2),
        stops=st.booleans(),
        speed=st.sampled_from([1, 2, 5]),
        kind=st.sampled_from(["plain"] * 6 + ["host", "embed", "cursed", "late", "unbuildable"]),
        features=st.sets(st.sampled_from(FEATURES)),
    )
    def arrive(
        self,
        request_id,
        shared,
        own,
        width,
        max_tokens,
        n,
        priority,
        stops,
        speed,
        kind,
        features=(),
    ):
        prompt = [CURSED] * 4 * (kind == "cursed") + [4] * shared + own
        max_tokens = 0 if kind == "embed" else min(max_tokens, 44 - len(prompt))
        sample = SequenceSpec(prompt, self.layout.pattern(width, len(prompt), max_tokens))
        checks_guesses = self.layout.context == "causal" and not self.layout.two_way_canvas
        rule = {"needs_host": kind == "host", "keeps_part": kind == "host" and checks_guesses}
        generation = generation_of(max_tokens, stops, speed=speed, **rule) if max_tokens else None
        urgency = {"priority": priority, "timeout_s": 1e-9 if kind == "late" else None}
        request, work = EmbeddingRequest([sample] * n, **urgency), []
        if generation:
            request = GenerationRequest([sample] * n, generation, stream=True, **urgency)
            request = self.with_features(request, features, work)
        sent = request
        if "pending" in features:
            sent = PendingRequest(partial(slow_job, work, lambda: request), **urgency)
        self.driver.send(request_id, (lambda: 1 / 0) if kind == "unbuildable" else (lambda: sent))
        self.sent += 1
        refused = (
            request_id in self.open or len(self.open) == self.max_open or kind == "unbuildable"
        )
        self.driver.loop.receive(wait=False)
        if refused:
            message = self.driver.loop.outbox.get_nowait()
            assert (message.request_id, message.type) == (request_id, "error")
            self.ended += 1
        else:
            may_fail = {"cursed": {"INTERNAL"}, "late": {"UNAVAILABLE"}}.get(kind, set())
            if self.layout.context == "full" and len(prompt) + max_tokens > self.memory_rows:
                may_fail.add("INTERNAL")
            self.open[request_id] = (request, [[] for _ in range(n)], may_fail)
            self.slow_work[request_id] = work
        self.turn()

    def with_features(self, request, features, work):
        sample, generation, extras = request.samples[0], request.generation, {}
        prompt, pattern = sample.prompt, sample.attention
        if (
            "drafts" in features
            and not generation.algorithm.needs_host
            and not (self.layout.speculates or self.window)
        ):
            generation = replace(generation, draft_states=2)
        if name := min({"adapter", "other adapter"} & set(features), default=None):
            sample = replace(sample, adapter=name, cache_salt=name.encode())
        if "sealed" in features and self.layout.context == "full":
            sizes = pattern.width, len(prompt), generation.max_tokens
            sealed = min(len(prompt), 1 + prompt.count(4))  # which ends just past the shared part
            sample = replace(sample, attention=self.layout.pattern(*sizes, sealed))
            SEEN["sealed"] += 1
        if "processors" in features:
            generation = replace(generation, processors=(ProcessorUse(object, None, ()),))
        if {"image", "other image"} & set(features) and len(prompt) > 5:
            image = Image(b"a" if "image" in features else b"b", b"", 3)
            span = ImageSpan(2, 5, image, 0, two_way=self.layout.context == "causal")
            sample = replace(sample, images=(span,))
            extras["encode_images"] = partial(slow_job, work, partial(setattr, image, "rows", ()))
        elif "scoring" in features and len(prompt) > 1:
            first = SequenceSpec(prompt[:1], self.layout.pattern(pattern.width, 1, len(prompt) - 1))
            extras["scoring"] = Scoring(first, generation_of(len(prompt) - 1))
        samples = [sample] * len(request.samples)
        return replace(request, samples=samples, generation=generation, **extras)

    @rule()
    def slow_work_ends(self, among=None):
        for request_id in [own for own in self.open if among is None or own in among]:
            while work := self.slow_work[request_id]:
                future, result = work.pop()
                future.set_result(result())
                SEEN["slow_work"] += 1
        self.turn()

    @rule(mode=st.sampled_from(["abort", "wait", "keep"]), has_late_comer=st.booleans())
    def new_weights(self, mode, has_late_comer):
        pauser, paused = self.driver.loop.pauser, set(self.open)
        done = pauser.pause(mode)
        for request_id in paused if mode == "abort" else ():
            self.open[request_id][2].add("UNAVAILABLE")
        self.turn()
        if has_late_comer and "late" not in self.open:
            self.arrive("late", 8, [2], 2, 6, 1, 0, False, 1, "plain")
            paused.discard("late")
        for _ in range(2000):
            if not done.done():
                self.slow_work_ends(paused)
                self.run(1)
        assert done.result(0) == len(paused & self.open.keys()) and not self.driver.worker.queue
        assert mode == "keep" or not done.result()
        SEEN["kept"] += done.result()
        pauser.clear_cache()
        self.turn()
        self.driver.worker.forget_keys_and_values()
        pauser.resume()
        self.turn()

    @rule(width=st.integers(1, 2))
    def a_wide_request_joins_a_small_one(self, width):
        for request_id, n in (("small", 1), ("wide", 7)):
            if request_id not in self.open:
                self.arrive(request_id, 0, [2], width, 6, n, 0, False, 1, "plain")
        self.run(3)

    @precondition(lambda self: len(self.open) >= 3)
    @rule()
    def the_queue_overflows(self):
        for _ in range(self.max_open + 1 - len(self.open)):
            self.arrive(f"more{self.sent}", 0, [3], 4, 1, 1, 2, False, 5, "plain")

    @rule()
    def a_prompt_comes_twice(self):
        for _ in range(2):
            self.arrive(f"again{self.sent}", 12, [2], 2, 1, 1, 0, False, 5, "plain")
            self.run(4)

    @rule(index=st.integers(0, 4))
    def abort(self, index):
        choices = [*self.open, "unknown"]
        request_id = choices[index % len(choices)]
        self.driver.loop.requests.abort(request_id)
        if request_id in self.open:
            self.open[request_id][2].add("CANCELLED")
        self.turn()
        assert request_id not in self.open

    @rule(passes=st.integers(1, 12))
    def run(self, passes):
        for _ in range(passes):
            self.turn()
            SEEN["shared"] += any(step.wide for step, _ in self.driver.loop.pipeline.in_flight)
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
                if scored := message.data.scored_prompt:
                    assert scored.token_ids == reference(
                        request.scoring.sample, request.scoring.generation
                    )
                    self.scored[id(request)] = request
            if message.type == "result":
                self.check_answer(request, tokens, message.data)
            if message.type != "stream":
                del self.open[message.request_id]
                assert all(future.cancelled() for future, _ in self.slow_work[message.request_id])
                self.ended += 1

    def check_answer(self, request, tokens, output):
        prompt = request.samples[0].prompt
        if isinstance(request, GenerationRequest):
            assert (id(request) in self.scored) == bool(request.scoring)
            SEEN.update(scored=bool(request.scoring), images=len(request.samples[0].images))
            assert tokens == [reference(request.samples[0], request.generation)] * len(tokens)
            SEEN[output.samples[0].finish_reason] += 1
            SEEN[self.layout, self.overlap] += 1
        else:
            expected = np.array([sum(prompt), len(prompt)])
            for sample in output.samples:
                assert sample.embedding == pytest.approx(expected / np.linalg.norm(expected))

    @invariant()
    def pages_are_conserved(self):
        admission, kv_cache = self.admission, self.admission.kv_cache
        tables = [run.block_table for run in (*admission.running.values(), *admission.draining)]
        kv_cache.check_invariants(tables)
        if admission.windows:
            admission.windows.check_invariants()
        private = [page for table in tables for page in table.pages[len(table.cached) :]]
        assert self.driver.worker.pages_being_written() <= set(private)
        assert admission.reserved_rows == sum(s.reserved_rows for s in admission.running)

    def teardown(self):
        if not hasattr(self, "driver"):
            return
        for _ in range(2000):
            if self.open or self.driver.worker.queue:
                self.slow_work_ends()
                self.run(1)
        self.turn()
        assert not self.open, "a request starved"
        assert self.ended == self.sent
        stats = self.driver.loop.stats
        assert stats.kv_tokens_in_use == stats.requests_running == stats.requests_waiting == 0
        worker = self.driver.worker
        assert set(worker.canvases) <= set(worker.released)
        SEEN.update(stats.outcomes)
        SEEN.update(worker.seen, drafts_accepted=stats.drafts_accepted_total)
        SEEN.update(preempted=stats.preemptions_total, cached=stats.cached_prompt_tokens_total)


def run_machine(*arguments, examples=30):
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking these long runs takes many minutes
        suppress_health_check=list(HealthCheck),
    )
    # A seed of its own, or every layout would meet the same few runs.
    machine = seed(zlib.crc32(repr(arguments).encode()))(partial(Machine, *arguments))
    run_state_machine_as_test(machine, settings=options)


def test_pages_are_conserved_and_every_request_ends_once(caplog):
    caplog.set_level(logging.CRITICAL)
    SEEN.clear()
    for layout, overlap in itertools.product(LAYOUTS, [False, True]):
        run_machine(layout, overlap)
    events = "ok invalid cancelled deadline queue_full error preempted cached stop length"
    events += " moved_on out_of_memory shared drafts_accepted images scored processors slow_work"
    events += " paused kept adapters sealed"
    assert [event for event in events.split() if not SEEN[event]] == []
    assert all(SEEN[layout, overlap] for layout in LAYOUTS for overlap in (False, True)), SEEN


def test_so_it_is_with_a_sliding_window_and_no_row_sees_a_page_that_is_gone(caplog):
    """The narrower window is shorter than an image."""
    caplog.set_level(logging.CRITICAL)
    SEEN.clear()
    for window, overlap in itertools.product([2, 7], [False, True]):
        run_machine(Layout("causal", two_way_canvas=True), overlap, window, examples=50)
    events = "preempted cached moved_on out_of_memory images"
    assert [event for event in events.split() if not SEEN[event]] == []


def passes_of(requests, overlap):
    """Each request's passes, and how many were launched before the one before them was read."""
    driver, passes = Driver(overlap, pages=99, rows=400), {}
    for index, request in enumerate(requests):
        driver.send(index, lambda request=request: request)
    while len(passes) < len(requests):
        for message in driver.turn() + driver.turn():
            assert message.data.samples[0].token_ids == reference(
                requests[message.request_id].samples[0], requests[message.request_id].generation
            )
            passes[message.request_id] = message.data.stats.passes
        if driver.worker.queue:
            driver.worker.run_next()
    return [passes[index] for index in range(len(requests))], driver.worker.overlapped


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_overlap_costs_a_request_one_pass_at_most_however_fast_its_blocks_settle(layout):
    for speed, stops, max_tokens in itertools.product([1, 2, 3, 5], [False, True], [1, 24, 31]):
        generation = generation_of(max_tokens, stops, speed=speed)
        prompts = [[2] * length for length in (1, 2, 4)]
        requests = [
            GenerationRequest([SequenceSpec(p, layout.pattern(4, len(p), max_tokens))], generation)
            for p in prompts
        ]
        (plain, _), (passes, overlapped) = (passes_of(requests, on) for on in (False, True))
        assert all(0 <= more - less <= 1 for less, more in zip(plain, passes, strict=True))
        # Drafts need the host at each pass. So does the canvas before a narrower last one.
        in_turn = 1 + 4 * (layout.context == "full" and max_tokens % 4 > 0)
        assert layout.speculates or overlapped >= max(passes) - in_turn


@pytest.mark.parametrize("policy", POLICIES)
def test_ageing_lets_any_request_through_an_endless_flood(policy, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    driver = Driver(schedule_policy=policy, max_running_requests=1)

    def send(request_id, prompt, max_tokens, priority):
        sample = SequenceSpec(prompt, Layout("grid").pattern(4, len(prompt), max_tokens))
        request = GenerationRequest(
            [sample], Generation(FakeAlgorithm(), max_tokens), priority=priority, arrival=clock[0]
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


@pytest.mark.parametrize("is_timed", [True, False])
def test_a_pass_that_held_a_capture_does_not_count_as_slow(is_timed):
    driver = Driver(pages=99, rows=400, tick_s=10)
    sample = SequenceSpec([2] * 8, Layout("grid").pattern(4, 8, 4))
    driver.send("a", lambda: GenerationRequest([sample], generation_of(4)))
    driver.turn()
    fairness, future = driver.loop.admission.fairness, driver.worker.queue[0][-1]
    driver.worker.run_next()
    future.result().is_timed = is_timed
    with mock.patch.object(fairness, "adapt_prompt_budget") as adapt:
        driver.turn()
    assert adapt.called == is_timed


def test_none_is_preempted_for_a_window_that_would_still_not_fit():
    driver = Driver(pages=99, rows=32, window=7)

    def send(request_id, width, priority):
        sample = SequenceSpec([2], Layout("causal", two_way_canvas=True).pattern(width, 1, 40))
        request = GenerationRequest([sample], generation_of(40), priority=priority)
        driver.send(request_id, lambda: request)
        driver.turn()
        driver.worker.run_next()
        driver.turn()

    for request_id, width, priority in (("a", 1, 0), ("b", 1, 0), ("humble", 1, 5), ("wide", 8, 0)):
        send(request_id, width, priority)
    stats = driver.loop.stats
    assert (stats.requests_running, stats.preemptions_total) == (3, 0)
