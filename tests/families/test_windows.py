"""DiffusionGemma's sliding layers keep only their windows, and its answers stay the same."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from dllm_backend import Settings
from dllm_backend.batch import Capacity
from dllm_backend.workers.memory import MemoryPlan, SlidingLayers
from load.standin import cuda_path
from support import families
from support.engine import Engine, ask
from support.oracle import random_prompt

# The real model's bytes of keys and values for a token, in bfloat16.
SLIDING, GLOBAL = 25 * 2 * 8 * 256 * 2, 5 * 2 * 2 * 512 * 2
OPTIONS = {"steps": 2, "seed": 1, "ignore_eos": True}


def keeping_everything():
    return mock.patch.object(MemoryPlan, "_window_tokens", lambda self, tokens, limits: tokens)


def poison(engine):
    with torch.inference_mode():
        for layer in engine.worker.runner.pool:
            layer.fill_(torch.nan)


def test_a_long_context_takes_a_fifth_of_the_memory_and_stays_cached(tmp_path):
    """With the real window, canvas and a GPU's limits, on layers that are narrow."""
    families.diffusion_gemma(
        tmp_path, sliding_window=1024, max_position_embeddings=32768, global_head_dim=8
    )
    limits = {"max_batch_tokens": 4096, "max_total_tokens": 32768, "block_size": 256}
    prompt, peak = random_prompt(32000 - 512, 0), []
    requests = [ask(own, max_tokens=512, **OPTIONS) for own in (prompt, [*prompt[:-5], 7, 8])]

    def watch(engine):
        def submit(batch, follows, submit=engine.worker.submit):
            admission = engine.scheduler.admission
            windows, kv_cache = admission.windows, admission.kv_cache
            in_window = engine.worker.capacity.num_window_pages - windows.available_pages
            in_full = kv_cache.num_pages - kv_cache.available_pages
            peak.append(kv_cache.page_size * (in_window * SLIDING + in_full * GLOBAL))
            return submit(batch, follows=follows)

        engine.worker.submit = submit

    with Engine(tmp_path, prepare=watch, overlap=True, **limits) as engine:
        outputs = [engine.run([request])[0] for request in requests]
        slots = [len(layer) for layer in engine.worker.runner.pool]
    assert 32000 * GLOBAL < max(peak) <= 32000 * (SLIDING + GLOBAL) / 5
    assert slots[0] == slots[1] < slots[2]
    with keeping_everything(), Engine(tmp_path, **limits) as engine:
        for request, output in zip(requests, outputs, strict=True):
            (expected,) = engine.run([request])
            assert output.samples[0].token_ids == expected.samples[0].token_ids
            assert output.stats.cached_tokens == expected.stats.cached_tokens
    assert outputs[1].stats.cached_tokens > 31400


@pytest.mark.parametrize("on_cuda", [False, True])
@pytest.mark.parametrize("kernels", ["untuned", "plain"])
def test_shared_prefixes_and_preemption_change_no_token(tmp_path, on_cuda, kernels):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    families.diffusion_gemma(tmp_path, sliding_window=40, num_hidden_layers=6, layer_types=kinds)
    shared = random_prompt(150, 0)
    requests = [
        ask(shared + random_prompt(9 * n, n), max_tokens=200, **OPTIONS) for n in range(1, 4)
    ]
    with keeping_everything(), Engine(tmp_path, prefix_cache=False) as engine:
        expected = engine.tokens(requests)
    limits = {"max_batch_tokens": 48, "max_running_requests": 3, "max_total_tokens": 600}
    with (
        cuda_path() if on_cuda else nullcontext(),
        Engine(tmp_path, prepare=poison, overlap=True, kernels=kernels, **limits) as engine,
    ):
        assert engine.worker.capacity.window == 40
        assert engine.tokens(requests) == expected
    stats = engine.stats
    assert stats.preemptions_total
    assert stats.cached_prompt_tokens_total >= 2 * 144


def test_a_long_prompt_does_not_push_out_other_conversations_windows(tmp_path):
    families.diffusion_gemma(tmp_path, sliding_window=40)
    chat = random_prompt(200, 0)
    with Engine(
        tmp_path, max_batch_tokens=48, max_running_requests=3, max_total_tokens=1600
    ) as engine:
        assert engine.worker.capacity.slots_of(40) < 1000
        for prompt in (chat, random_prompt(1200, 1)):
            engine.one(prompt, max_tokens=100, **OPTIONS)
        assert engine.one(chat + [5] * 9, max_tokens=1, **OPTIONS).stats.cached_tokens == 192


def test_the_memory_that_held_90_000_tokens_holds_the_longest_context():
    limits = Capacity(128 * 16384, 16, 262144, 4096, 2048, 128, True, None)
    free = int(90_000 * (SLIDING + GLOBAL) / 0.9)
    sliding = SlidingLayers(window=1024, per_token=SLIDING, canvas_width=256)
    plan = MemoryPlan(torch.device("cuda"), free, 0, SLIDING + GLOBAL, sliding)
    fitted = plan.fit_pool(limits, Settings())
    assert fitted.max_model_len == 262144
    assert (
        0.89 * free < fitted.total_tokens * GLOBAL + fitted.slots_of(1024) * SLIDING < 0.91 * free
    )


def test_routers_see_a_full_pool_when_requests_wait_for_the_sliding_one(tmp_path):
    families.diffusion_gemma(tmp_path, sliding_window=40)
    requests = [ask(random_prompt(90, n), max_tokens=40, **OPTIONS) for n in range(40)]
    seen = []

    def watch(engine):
        def submit(batch, follows, submit=engine.worker.submit):
            stats = engine.scheduler.stats
            seen.append(
                (stats.kv_cache_usage_ratio, stats.kv_tokens_in_use / stats.kv_tokens_total)
            )
            return submit(batch, follows=follows)

        engine.worker.submit = submit

    small_pool = mock.patch.object(MemoryPlan, "_window_tokens", return_value=1024)
    limits = {"max_batch_tokens": 128, "max_total_tokens": 8192}
    with small_pool, Engine(tmp_path, prepare=watch, **limits) as engine:
        engine.run(requests)
    usage, of_global_layers = map(max, zip(*seen, strict=True))
    assert of_global_layers < 0.3 and 0.8 < usage <= 1
