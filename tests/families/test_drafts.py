"""Drafts change how many passes an answer takes, and nothing else."""

import random
from dataclasses import astuple

import pytest

from dllm_backend import StartupError
from dllm_backend.errors import InvalidRequest
from dllm_backend.scheduler.drafts import DraftTuner
from dllm_backend.workers import graphs
from load.standin import cuda_path
from support.cases import FAMILIES, released_cases
from support.engine import Engine, ask, user
from support.oracle import check_all, decode, random_prompt
from training.tasks import unseen_examples

MASKED = [family for family in FAMILIES if family not in ("llama", "diffusion_gemma")]
ONE_A_STEP = {"algorithm": "fixed_steps", "steps": 8}


def foreseeable(drafts):
    """Random weights are hard to guess. With this bias the slots settle from left to right, while
    the log-probabilities are still the network's own.
    """
    options = {"logit_bias": {"9": 100}, "logprobs": 0, "max_tokens": 19, "draft_states": drafts}
    rules = [{"algorithm": name, "threshold": 1} for name in ("low_confidence", "joint_threshold")]
    return [ask(random_prompt(11, 0), **options, **rule) for rule in rules]


def check_family(engine, family, drafts, part=slice(None)):
    requests, expected = released_cases(family)
    assert engine.tokens(requests[part]) == expected[part]
    assert engine.stats.drafts_tried_total
    for plain, drafted in zip(*(engine.run(foreseeable(n)) for n in (0, drafts)), strict=True):
        assert drafted.stats.passes < plain.stats.passes
        own, others = (o.samples[0].logprobs for o in (drafted, plain))
        assert [e.logprob for e in own] == pytest.approx([e.logprob for e in others], abs=1e-4)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", MASKED)
def test_greedy_and_seeded_answers_are_as_released(tmp_path, family, overlap):
    FAMILIES[family](tmp_path)
    with Engine(tmp_path, draft_states=7, overlap=overlap, max_running_requests=3) as engine:
        check_family(engine, family, 7)


@pytest.mark.parametrize("family", ["sdar", "llada22", "fast_dllm", "nemotron", "dream"])
def test_and_so_they_are_when_replayed(tmp_path, monkeypatch, caplog, family):
    FAMILIES[family](tmp_path)
    monkeypatch.setattr(graphs, "STEPS_BEFORE_CAPTURE", 1)
    small = {"max_batch_tokens": 192, "max_running_requests": 2}
    with cuda_path() as recorder, Engine(tmp_path, draft_states=2, overlap=True, **small) as engine:
        replays = recorder.replays
        check_family(engine, family, 2, slice(None, None, 3))
    assert recorder.replays - replays == engine.stats.forward_passes_total
    assert "could not capture" not in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        ONE_A_STEP,
        ONE_A_STEP | {"temperature": 1.5, "seed": 3, "top_k": 20},
        ONE_A_STEP | {"frequency_penalty": 1.5, "logit_bias": {"9": 4}, "min_tokens": 12},
        ONE_A_STEP | {"diffusion_max_steps": 5},
        {"algorithm": "joint_threshold", "threshold": 0.9999},
    ],
)
def test_log_probabilities_and_the_order_of_settling_are_the_same(bundled, options):
    def run(drafts):
        request = ask(user("spell 987654321"), True, logprobs=3, draft_states=drafts, **options)
        (name,) = bundled.submit([request | {"return_canvas": True}])
        (last,) = bundled.wait([name])
        outputs = [message.data for message in bundled.log if message.request_id == name]
        entries = [e for output in outputs for s in output.samples for e in s.logprobs or ()]
        return last.stats, entries, [astuple(o.canvas) for o in outputs if o.canvas]

    (plain, entries, pictures), (drafted, own_entries, own_pictures) = run(0), run(7)
    assert pictures and own_pictures == pictures
    assert [(e.token_id, e.step) for e in own_entries] == [(e.token_id, e.step) for e in entries]
    assert [e.logprob for e in own_entries] == pytest.approx([e.logprob for e in entries], abs=1e-4)
    assert plain.drafts_tried == 0 < drafted.drafts_accepted
    assert drafted.passes + drafted.drafts_accepted == plain.passes


def test_seven_drafts_save_nearly_half_the_passes_on_trained_weights(bundled):
    def run(drafts):
        options = ONE_A_STEP | {"draft_states": drafts}
        outputs = [bundled.one(user(prompt), **options) for prompt in unseen_examples(20)]
        return [o.samples for o in outputs], sum(o.stats.passes for o in outputs)

    (expected, plain), (samples, drafted) = run(0), run(7)
    assert samples == expected and plain >= 1.8 * drafted


@pytest.mark.parametrize("overlap", [False, True])
def test_drafts_leave_nothing_in_a_cache_that_is_too_small(sdar, overlap):
    """Each answer is then a prompt, so what the drafted passes cached is read again."""
    prompts = [random_prompt(5 + 3 * seed, seed) for seed in range(8)]
    settings = {"max_total_tokens": 192, "max_model_len": 128}
    with Engine(sdar.folder, draft_states=3, overlap=overlap, **settings) as engine:
        doomed = engine.submit([ask(prompts[0], max_tokens=90, ignore_eos=True)])
        engine.scheduler.abort(doomed[0])
        answers = engine.tokens([ask(p, max_tokens=72, ignore_eos=True) for p in prompts])
        check_all([decode(sdar.model, p, 72, stops=()) for p in prompts], answers)
        longer, cached = prompts[-1] + answers[-1], engine.stats.cached_prompt_tokens_total
        decode(sdar.model, longer, 8).check(engine.one(longer, max_tokens=8).samples[0].token_ids)
    assert engine.stats.cached_prompt_tokens_total - cached > 72
    assert engine.stats.preemptions_total and engine.stats.drafts_accepted_total


@pytest.mark.parametrize(
    ("family", "options", "obstacle"),
    [
        ("sdar", {"algorithm": "counting"}, "counting, which is a plugin"),
        ("sdar", {"regex": "one"}, "the grammar of regex"),
        ("diffusion_gemma", {"steps": 1}, "renoise, whose canvas starts from noise"),
        ("llama", {}, "jacobi, whose canvas"),
    ],
)
def test_where_drafts_cannot_apply_a_number_is_refused(tmp_path, family, options, obstacle):
    FAMILIES[family](tmp_path)
    with Engine(tmp_path, plugins="support.counting") as engine:
        with pytest.raises(InvalidRequest, match=f"draft_states is 2: .*{obstacle}"):
            engine.one([5], draft_states=2, max_tokens=4, **options)
        assert not engine.one([5], draft_states="auto", max_tokens=4, **options).stats.drafts_tried


def test_a_default_that_no_request_could_use_stops_the_start(llama):
    with pytest.raises(StartupError, match="draft_states is 3: drafts don't work with jacobi"):
        Engine(llama.folder, draft_states=3)


@pytest.mark.parametrize("value", [-1, 17, 1.5, True, "many"])
def test_a_bad_number_is_named(bundled, value):
    with pytest.raises(InvalidRequest, match=r"draft_states.*auto, or a whole number from 0 to 16"):
        bundled.one("a", draft_states=value)


def tuned(tuner, seconds, steps, passes=4000, batch_size=1):
    """Steps a second, on a made-up device whose clock is a tenth out either way."""
    rng, total_steps, total_seconds = random.Random(0), 0, 0
    for _ in range(passes):
        drafts = tuner.choose(batch_size, 16)
        tuner.note(batch_size, drafts, steps(drafts), seconds(drafts) * rng.uniform(0.9, 1.1))
        total_steps, total_seconds = total_steps + steps(drafts), total_seconds + seconds(drafts)
    return total_steps / total_seconds


def test_auto_finds_the_best_number_and_follows_a_change():
    tuner, gains = DraftTuner(), {0: 1, 1: 1.5, 3: 2, 7: 2.3}
    assert tuned(tuner, lambda drafts: 1 + drafts / 100, gains.get) > 0.9 * 2.3 / 1.07
    assert tuned(tuner, lambda drafts: 1 + drafts / 10, lambda drafts: 1) > 0.97
    assert tuned(tuner, lambda drafts: 1 + drafts**2 / 40, gains.get) > 0.9 * 2 / 1.225


def test_auto_costs_little_where_rows_are_dear():
    assert tuned(DraftTuner(), lambda drafts: 1 + drafts, lambda drafts: 1 + drafts / 5) > 0.97


def test_auto_in_a_batch_loses_less_to_trials_and_still_finds_a_clear_gain():
    dear = tuned(DraftTuner(), lambda drafts: 1 + drafts / 3, lambda drafts: 1, batch_size=8)
    assert dear > 0.99
    tuner, gains = DraftTuner(), {0: 1, 1: 1.5, 3: 2, 7: 2.3}
    rates = [tuned(tuner, lambda drafts: 1 + drafts / 100, gains.get, batch_size=8) for _ in "12"]
    assert rates[1] > 0.9 * 2.3 / 1.07


def test_auto_tries_no_drafts_in_a_crowded_pass():
    options = ONE_A_STEP | {"draft_states": "auto", "ignore_eos": True, "max_tokens": 400}
    with Engine(max_total_tokens=16384) as engine:  # with fewer, the crowd would thin out
        crowd = engine.run([ask("a", **options)] * 32)
        assert not any(output.stats.drafts_tried for output in crowd)
        assert any(engine.one("a", **options).stats.drafts_tried for _ in range(3))
