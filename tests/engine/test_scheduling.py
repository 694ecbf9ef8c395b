"""No scheduling choice changes an answer, and each one does what it is for."""

import itertools
import threading
import time
from collections import Counter

import pytest
import torch

from dllm_backend import DllmScheduler, IncomingMessage, Settings, load
from dllm_backend.scheduler.fairness import Fairness
from support.checkpoints import MASK
from support.engine import Engine, ask, user
from support.oracle import check_all, decode, random_prompt
from support.server import eventually

SHARED = [random_prompt(40, seed) for seed in (1, 2, 3)]
WORKLOAD = [
    (SHARED[i % 3][: 12 + 7 * (i % 5)] + random_prompt(i % 6, i), (4, 4, 3, 2)[i % 4], i % 5 == 0)
    for i in range(24)
]


@pytest.fixture(scope="module")
def expected(sdar):
    return [
        decode(
            sdar.model,
            p,
            56,
            block=w,
            threshold=0.4,
            stops=(),
            edit_threshold=0.7 if edits else None,
        )
        for p, w, edits in WORKLOAD
    ]


def poison(engine):
    with torch.inference_mode():
        for layer in engine.worker.runner.pool:
            layer.fill_(torch.nan)


def spy_on(engine, see):
    submit = engine.worker.submit
    engine.worker.submit = lambda batch, **how: (see(batch), submit(batch, **how))[1]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("batching", ["fdfo", "sync"])
@pytest.mark.parametrize("policy", ["fcfs", "lpm", "dfs-weight", "lof", "random"])
def test_a_pool_of_a_tenth_of_the_demand(sdar, expected, policy, batching, overlap):
    demand = sum(len(prompt) + 56 for prompt, _, _ in WORKLOAD)
    requests = [
        ask(
            p, stream=True, max_tokens=56, ignore_eos=True, threshold=0.4, diffusion_canvas_length=w
        )
        for p, w, _ in WORKLOAD
    ]
    for request, (_, _, edits) in zip(requests, WORKLOAD, strict=True):
        if edits:
            request["sampling_parameters"] |= {
                "algorithm": "joint_threshold",
                "edit_threshold": 0.7,
            }
    settings = {"schedule_policy": policy, "batching": batching, "overlap": overlap}
    settings |= {"max_total_tokens": demand // 10, "chunked_prefill_size": 16}
    with Engine(sdar.folder, prepare=poison, **settings) as engine:

        def is_cached():
            return engine.one(random_prompt(20, 99), max_tokens=4).stats.cached_tokens > 0

        assert [is_cached(), is_cached()] == [False, True]
        batches = []
        spy_on(engine, batches.append)
        check_all(expected, engine.tokens(requests))
        eventually(lambda: engine.stats.kv_tokens_in_use == 0)
        assert engine.stats.preemptions_total > 0
        looked_ahead = any(s.next_canvas for batch in batches for s in batch)
        assert not is_cached()  # the workload has evicted it
    assert looked_ahead == (overlap and batching == "fdfo")


def test_the_prefix_cache_holds_prompts_and_committed_answers(sdar):
    prompt = random_prompt(40, 0)
    with Engine(sdar.folder) as engine:
        first = engine.one(prompt, max_tokens=40, ignore_eos=True)
        next_turn = prompt + first.samples[0].token_ids + [9, 9]
        second = engine.one(next_turn, max_tokens=8)
        narrower = engine.one(next_turn, max_tokens=8, diffusion_canvas_length=2)
    # The answer's last block, positions 76 to 80, had no commit, and so its page is not there.
    assert [o.stats.cached_tokens for o in (first, second, narrower)] == [0, 64, 0]
    decode(sdar.model, next_turn, 8).check(second.samples[0].token_ids)
    with Engine(sdar.folder, prefix_cache=False) as engine:
        assert [engine.one(prompt, max_tokens=4).stats.cached_tokens for _ in "12"] == [0, 0]


def test_a_pages_key_covers_what_its_rows_saw_beyond_it(sdar):
    # At width 3, position 15 shares a block with 16 and 17, which are on the next page.
    prompt = random_prompt(24, 0)
    differs_in_view, differs_later = ([*prompt[:n], 6, *prompt[n + 1 :]] for n in (17, 18))
    with Engine(sdar.folder) as engine:
        for tokens, cached in ((prompt, 0), (differs_in_view, 0), (differs_later, 16)):
            output = engine.one(tokens, max_tokens=9, diffusion_canvas_length=3)
            assert output.stats.cached_tokens == cached
            decode(sdar.model, tokens, 9, block=3).check(output.samples[0].token_ids)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_shared_prefix_is_computed_once(sdar, overlap):
    prefix, rows = random_prompt(320, 0), []
    with Engine(sdar.folder, chunked_prefill_size=128, overlap=overlap) as engine:
        spy_on(engine, lambda batch: rows.extend(max(0, min(s.end, 320) - s.start) for s in batch))
        engine.tokens([ask([*prefix, 5 + i], max_tokens=3, n=3, temperature=1) for i in range(4)])
    assert sum(rows) == 320


def test_a_long_prompt_goes_in_chunks_beside_a_running_canvas(sdar):
    batches, long = [], random_prompt(600, 0)
    with Engine(sdar.folder, max_batch_tokens=70, chunked_prefill_size=64) as engine:
        spy_on(engine, batches.append)
        _, tokens = engine.tokens(
            [ask([5], max_tokens=63, ignore_eos=True), ask(long, max_tokens=4)]
        )
    decode(sdar.model, long, 4).check(tokens)
    assert max(sum(s.end - s.start for s in batch) for batch in batches) <= 70
    chunked = [batch for batch in batches if any(s.canvas is None for s in batch)]
    assert len(chunked) >= 9
    assert all(batch[0].canvas for batch in chunked)


def test_slow_prompt_rows_are_rationed_only_beside_a_running_answer(sdar):
    chunks, long = [], random_prompt(700, 0)

    def slowed(batch):
        if rows := sum(s.end - s.start for s in batch if s.end - s.start > 8):
            chunks.append(rows)
            time.sleep(rows * 0.004)

    with Engine(sdar.folder, chunked_prefill_size=512, prefix_cache=False, overlap=False) as engine:
        spy_on(engine, slowed)
        engine.tokens([ask(long, max_tokens=4)])
        assert chunks[0] == 512
        chunks.clear()
        running = engine.submit([ask([5], max_tokens=400, ignore_eos=True, stream=True)])
        eventually(lambda: engine.scheduler.outbox.qsize())
        (tokens,) = engine.tokens([ask(long, max_tokens=4)])
        engine.wait(running)
    assert max(chunks) <= 64 and sum(chunks) > 600
    decode(sdar.model, long, 4).check(tokens)


def test_drafts_count_towards_a_wide_requests_share_of_a_pass(sdar):
    rows, wide = [], {"n": 32, "max_tokens": 4, "threshold": 1, "ignore_eos": True}

    def slowed(batch):
        drafts = sum(len(s.drafts.pages) for s in batch if s.drafts)
        rows.append(4 * (len(batch) + drafts))
        time.sleep(rows[-1] * 0.001)

    with Engine(sdar.folder, overlap=False) as engine:
        spy_on(engine, slowed)
        (running,) = engine.submit([ask([5], max_tokens=400, ignore_eos=True, stream=True)])
        eventually(lambda: engine.scheduler.outbox.qsize())
        engine.wait(engine.submit([ask([6] * 4, draft_states=16, **wide)]))
        engine.scheduler.abort(running)
    # A sequence has up to 68 rows. The last four go at once, since the request is no longer wide.
    assert 68 < max(rows) <= 4 + 4 * 68


def test_the_prompt_budget_follows_the_time_of_a_pass():
    fairness = Fairness({}, Counter(), 4096)
    fairness.adapt_prompt_budget(128, 0.003)
    assert fairness.prompt_rows == 4096
    fairness.adapt_prompt_budget(4096, 0.96)
    assert fairness.prompt_rows == 512
    fairness.adapt_prompt_budget(0, 0.48)  # an ordinary pass of a large model
    fairness.adapt_prompt_budget(512, 1.92)
    assert fairness.prompt_rows == 256


def test_a_narrow_canvas_is_not_padded(sdar):
    rows = []
    with Engine(sdar.folder, block_size=32) as engine:
        spy_on(engine, lambda batch: rows.append(batch[0].end - batch[0].start))
        engine.one([5, 6], max_tokens=4, diffusion_canvas_length=2, threshold=1, ignore_eos=True)
    assert rows == [4, 2, 4, 2]


@pytest.mark.parametrize(("batching", "quick_passes_before_slow"), [("fdfo", 3), ("sync", 0)])
def test_a_quick_block_waits_only_in_lockstep(sdar, batching, quick_passes_before_slow):
    requests = [
        ask([5] * 4, stream=True, max_tokens=16, ignore_eos=True, threshold=t) for t in (1, 0)
    ]
    with Engine(sdar.folder, batching=batching) as engine:
        slow, _ = ids = engine.submit(requests)
        engine.wait(ids)
    assert [m.request_id for m in engine.log].index(slow) == quick_passes_before_slow


def finishing_order(engine, requests):
    ids = engine.submit(requests)
    engine.wait(ids)
    return [ids.index(m.request_id) for m in engine.log if m.request_id in ids]


def test_priority_comes_before_the_policy(sdar):
    cases = [(4, 0), (12, 0), (8, 0), (4, -1), (16, 1)]
    requests = [ask([5], max_tokens=n, priority=p, ignore_eos=True) for n, p in cases]
    for policy, order in (("fcfs", [3, 0, 1, 2, 4]), ("lof", [3, 1, 2, 0, 4])):
        with Engine(sdar.folder, schedule_policy=policy, max_running_requests=1) as engine:
            assert finishing_order(engine, requests) == order


@pytest.mark.parametrize(("policy", "first"), [("fcfs", 0), ("lpm", 1), ("dfs-weight", 2)])
def test_cache_aware_policies(sdar, policy, first):
    cold, long, busy = random_prompt(32, 0), random_prompt(64, 1), random_prompt(16, 2)
    with Engine(sdar.folder, schedule_policy=policy, max_running_requests=1) as engine:
        engine.tokens([ask(long, max_tokens=1), ask(busy, max_tokens=1)])
        requests = [ask(p, max_tokens=1) for p in (cold, long, [*busy, 5], [*busy, 6])]
        assert finishing_order(engine, requests)[0] == first


def test_one_request_can_use_the_whole_pool_and_a_larger_one_is_refused(sdar):
    with Engine(sdar.folder, max_total_tokens=64) as engine:
        whole, default, too_long = engine.run(
            [ask([5] * 10, max_tokens=n, ignore_eos=True) for n in (54, None, 55)]
        )
    assert len(whole.samples[0].token_ids) == len(default.samples[0].token_ids) == 54
    assert too_long.code == "INVALID_ARG"
    assert "max_tokens is 55" in str(too_long)


def test_a_huge_max_tokens_does_not_idle_the_pool():
    sizes = []
    with Engine(max_total_tokens=2048) as engine:
        spy_on(engine, lambda batch: sizes.append(len(batch)))
        engine.tokens([ask(user(f"spell {i}"), max_tokens=2000) for i in range(6)])
    assert sizes[0] == 6


def test_queue_limit_deadline_and_abort(sdar):
    release = threading.Event()
    with Engine(sdar.folder, max_running_requests=1, max_waiting_requests=2) as engine:

        def held_back(*arguments, launch=engine.worker.launch):
            release.wait()
            return launch(*arguments)

        engine.worker.launch = held_back
        options = [{}, {"timeout_s": 0.2}, {}, {}]
        running, late, waiting, extra = engine.submit(
            [ask([5], max_tokens=4, **o) for o in options]
        )
        assert str(engine.wait([extra])[0]).startswith("queue_full:")
        assert str(engine.wait([late])[0]).startswith("deadline:")
        for request_id in (waiting, running, running, "unknown"):
            engine.scheduler.abort(request_id)
        assert [error.code for error in engine.wait([waiting, running])] == ["CANCELLED"] * 2
        release.set()
        engine.one([5], max_tokens=4)
    assert len(engine.log) == 5
    assert engine.scheduler.outbox.empty()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fault", ["exception", "memory", "nan"])
def test_a_fault_fails_only_its_own_request(sdar, overlap, fault):
    cursed, prompts = 399, [random_prompt(9, seed) for seed in range(6)]

    class Faulty:
        def __init__(self, model):
            self.model, self.head = model, model.head

        def __call__(self, inputs):
            hidden, hit = self.model(inputs), (inputs.tokens == cursed) & (inputs.positions == 13)
            if hit.any() and fault != "nan":
                raise {"exception": KeyError, "memory": torch.OutOfMemoryError}[fault]("secret")
            return hidden.masked_fill((hit | hit.roll(1))[:, None], torch.nan)

    def prepare(engine):
        engine.worker.runner.network = Faulty(engine.worker.runner.network)

    requests = [ask(prompt, max_tokens=16) for prompt in prompts]
    bad = ask([5] * 8, max_tokens=16, ignore_eos=True, diffusion_seed_canvas=[MASK] * 5 + [cursed])
    with Engine(sdar.folder, prepare=prepare, overlap=overlap) as engine:
        (bad_id,) = engine.submit([bad])
        check_all([decode(sdar.model, prompt, 16) for prompt in prompts], engine.tokens(requests))
        (error,) = engine.wait([bad_id])
        eventually(lambda: engine.stats.kv_tokens_in_use == 0)
    assert error.code == "INTERNAL"
    assert "secret" not in str(error)


def test_the_stage_contract(caplog):
    worker, build = load(Settings(max_total_tokens=256))

    def builder(data):
        return build(ask(user(data + ""), stream=True))

    scheduler = DllmScheduler(
        worker, request_builder=builder, result_adapter=lambda output: output.samples[0].text
    )
    for message in [
        ("a", "new_request", None),
        ("b", "ping", ""),
        ("c", "new_request", "spell 123456"),
    ]:
        scheduler.inbox.put(IncomingMessage(*message))
    thread = threading.Thread(target=scheduler.start)
    thread.start()
    messages = [scheduler.outbox.get(timeout=30)]
    while messages[-1].type != "result":
        messages.append(scheduler.outbox.get(timeout=30))
    time.sleep(0.05)
    scheduler.stop()
    thread.join()
    kinds = [key for key, _ in itertools.groupby((m.request_id, m.type) for m in messages)]
    assert kinds == [("a", "error"), ("c", "stream"), ("c", "result")]
    text = "".join(message.data for message in messages[1:])
    assert text == "one hundred twenty three thousand four hundred fifty six"
    assert "'ping'" in caplog.text
    assert scheduler.outbox.empty()


@pytest.mark.parametrize("widths", [(16, 16), (4, 28), (8, 8, 8, 8)])
def test_wide_requests_hold_each_other_to_no_share(sdar, widths):
    def passes(*widths):
        options = {"max_tokens": 12, "threshold": 1, "ignore_eos": True}
        before = engine.stats.forward_passes_total
        engine.tokens([ask([5 + index] * 4, n=n, **options) for index, n in enumerate(widths)])
        return engine.stats.forward_passes_total - before

    with Engine(sdar.folder, overlap=False) as engine:
        spy_on(engine, lambda batch: time.sleep(0.07))
        assert passes(*widths) <= 1.2 * passes(sum(widths))


def test_only_requests_with_one_salt_and_one_caller_share_pages(sdar):
    def cached(caller, salt):
        request = ask(random_prompt(40, 0), max_tokens=1, cache_salt=salt) | {"caller": caller}
        return engine.run([request])[0].stats.cached_tokens

    scopes = [(None, None), (None, "a"), (None, "b"), ("a", None), ("a", "b"), ("ab", None)]
    with Engine(sdar.folder) as engine:
        assert [cached(*scope) for scope in scopes * 2] == [0] * 6 + [32] * 6
