"""The device's step gives the first release's answers: as it comes, and replayed as on a GPU."""

import pytest
import torch

from dllm_backend import Settings, load
from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.low_confidence import LowConfidence
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.engine.loading import answer
from dllm_backend.workers import graphs, tables
from load.bench import step
from load.standin import cuda_path
from load.standin.replay import ReplayRecorder
from support.cases import FAMILIES, released_cases
from support.engine import Engine, ask
from support.oracle import check_all, decode, random_prompt

SMALL = {"max_batch_tokens": 96, "max_running_requests": 3}


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setattr(graphs, "STEPS_BEFORE_CAPTURE", 1)
    with cuda_path() as recorder:
        yield recorder


def poison(engine):
    with torch.inference_mode():
        for layer in engine.worker.runner.pool:
            layer.fill_(torch.nan)


def test_the_stored_answers_cover_every_algorithm():
    named = {
        request["sampling_parameters"].get("algorithm")
        for family in FAMILIES
        for request in released_cases(family)[0]
    }
    assert named | {"renoise"} == {None, *PluginCatalog([]).find(Algorithm)}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_and_seeded_answers_are_as_released(tmp_path, family):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    for overlap in (False, True):
        with Engine(tmp_path, overlap=overlap) as engine:
            assert engine.tokens(requests) == expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_and_so_they_are_when_replayed(tmp_path, recorder, caplog, family, overlap):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    with Engine(tmp_path, prepare=poison, overlap=overlap, **SMALL) as engine:
        replays = recorder.replays
        assert engine.tokens(requests) == expected
    assert recorder.replays - replays == engine.stats.forward_passes_total
    assert "dllm::sample" in [kernel.name for kernel in recorder.last_replayed]
    assert "could not capture" not in caplog.text


@pytest.mark.parametrize("overlap", [False, True])
def test_replays_follow_the_plain_decoder_beside_plugins_grammars_and_embeddings(sdar, overlap):
    prompts = [random_prompt(length, length) for length in (1, 4, 19, 70, 600)]
    plain = [ask(prompt, max_tokens=40, threshold=0.3) for prompt in prompts]
    others = [
        ask(prompts[2], max_tokens=20, algorithm="counting", start=3),
        ask(prompts[1], max_tokens=20, regex="(one|two| )+"),
        {"embedding_request": {"input": [prompts[3]]}},
    ]
    settings = {"overlap": overlap, "plugins": "support.counting", "max_batch_tokens": 128}
    with Engine(sdar.folder, **settings) as engine:
        expected = [output.samples[0] for output in engine.run(others)]
    with cuda_path(), Engine(sdar.folder, prepare=poison, **settings) as engine:
        samples = [output.samples[0] for output in engine.run(others + plain)]
    answers = [decode(sdar.model, prompt, 40, threshold=0.3) for prompt in prompts]
    check_all(answers, [sample.token_ids for sample in samples[3:]])
    assert samples[:2] == expected[:2]
    assert samples[0].token_ids[:9] == [13, 13, 14, 15, 16, 13, 14, 15, 16]
    assert samples[2].embedding == pytest.approx(expected[2].embedding, abs=1e-5)


@pytest.mark.parametrize("family", ["sdar", "fast_dllm", "nemotron", "diffusion_gemma", "llada"])
def test_overlap_costs_a_request_one_pass_at_most(tmp_path, family):
    FAMILIES[family](tmp_path)
    speeds = (
        [{"steps": 1}, {"steps": 3}]
        if "gemma" in family
        else [{"algorithm": "low_confidence", "threshold": t} for t in (0, 1)]
    )
    requests = [ask([5] * 9, max_tokens=64, ignore_eos=True, seed=0, **own) for own in speeds]
    passes = []
    for overlap in (False, True):
        with Engine(tmp_path, overlap=overlap) as engine:
            passes.append([output.stats.passes for output in engine.run(requests)])
    assert all(0 <= more - less <= 1 for less, more in zip(*passes, strict=True))


@pytest.mark.parametrize("requests", [1, 16, 128])
@pytest.mark.parametrize("sampling", step.SAMPLING)
def test_a_steady_step_is_one_upload_one_graph_and_one_readback(sampling, requests):
    counts = step.count_operations(requests, sampling)
    assert counts["operations"] <= 12
    assert counts["uploads"] == counts["readbacks"] == counts["replays"] == 1
    assert 0 < counts["kernels_on_all_logits"] <= 2  # the head and the sampler


@pytest.mark.parametrize(("requests", "max_kernels"), [(1, 6), (16, 9)])
def test_a_layer_has_no_more_kernels_than_the_docs_say(requests, max_kernels):
    assert 0 < step.kernels_a_layer(requests) <= max_kernels


def test_padding_and_captures_write_no_page_but_their_own(sdar, recorder):
    with Engine(sdar.folder, prepare=poison, **SMALL) as engine:
        engine.one([5] * 16, max_tokens=3, algorithm="factor")
    written = engine.worker.runner.pool[0].isfinite().any(2).any(1).nonzero()[:, 0].tolist()
    assert written == [*range(20), 4096]


def test_a_scheduler_without_the_settings_keeps_to_the_workers_limits(sdar, recorder):
    worker, build = load(Settings(model=str(sdar.folder), max_total_tokens=4096, **SMALL))
    prompts = [random_prompt(5, seed) for seed in range(12)]
    outputs = answer(worker, build, [ask(prompt, max_tokens=4) for prompt in prompts])
    check_all(
        [decode(sdar.model, p, 4) for p in prompts], [o.samples[0].token_ids for o in outputs]
    )


def test_a_capture_that_fails_falls_back_with_a_warning(sdar, recorder, monkeypatch, caplog):
    def reads_the_device(self, canvases, noise_keys, vocabulary):
        assert canvases.tokens.min().item() >= 0
        return canvases.tokens

    monkeypatch.setattr(LowConfidence, "feed", reads_the_device)
    with Engine(sdar.folder, **SMALL) as engine:
        decode(sdar.model, [5, 6], 12).check(engine.one([5, 6], max_tokens=12).samples[0].token_ids)
    warnings = [r.message for r in caplog.records if r.name == graphs.__name__]
    assert len(warnings) == graphs.MAX_FAILURES
    assert "can't hold item" in warnings[0] and "no more will be tried" in warnings[-1]


def test_idle_tables_and_their_graphs_are_dropped(sdar, recorder):
    with Engine(sdar.folder, block_size=32, **SMALL) as engine:
        for width in [*range(1, 20), 1]:
            output = engine.one([5], max_tokens=2, diffusion_canvas_length=width)
            decode(sdar.model, [5], 2, block=width).check(output.samples[0].token_ids)
    held = set(engine.worker.tables.shared.values())
    assert len(held) <= tables.MAX_IDLE_TABLES + 2
    assert {t for shape in engine.worker.executor.graphs.replays for t, *_ in shape.groups} == held


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1.0]),
        lambda x: x * len(x.tolist()),
    ],
)
def test_the_stand_in_refuses_what_a_graph_would(work):
    with pytest.raises(RuntimeError, match="can't hold"):
        ReplayRecorder().record(lambda: [work(torch.ones(2))])


def test_the_stand_in_bakes_in_values_and_addresses():
    inputs = {"x": (first := torch.ones(1)), "scale": 2}
    replay = ReplayRecorder().record(lambda: [inputs["x"] * inputs["scale"]])
    inputs.update(x=torch.zeros(1), scale=5)
    first.fill_(3)
    assert replay()[0].item() == 6
