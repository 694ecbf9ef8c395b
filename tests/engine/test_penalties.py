"""`logit_bias` and the penalties, against transformers and against the plain decoder."""

import contextlib
from collections import Counter

import pytest
import torch

from dllm_backend import RequestError
from dllm_backend.logits_processors import penalties
from load.standin import cuda_path
from support import families
from support.engine import Engine, ask
from support.oracle import check_all, decode, decode_causal, random_prompt

FEW = {str(token): 9.0 for token in range(10, 16)}  # so that tokens repeat, and penalties matter
CASES = [
    {"logit_bias": FEW},
    {"logit_bias": FEW, "frequency_penalty": 1.5},
    {"logit_bias": FEW, "presence_penalty": 2, "frequency_penalty": -0.1},
    {"logit_bias": FEW, "repetition_penalty": 1.7},
    {"repetition_penalty": 0.3, "presence_penalty": 1},
]


def steering(prompt, logit_bias=(), repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    def steer(logits, written):
        for token in logit_bias:
            logits[int(token)] += logit_bias[token]
        for token in {*prompt, *written}:
            logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
        for token, count in Counter(written).items():
            logits[token] -= frequency_penalty * count + presence_penalty

    return steer


@pytest.mark.parametrize("on_cuda", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_slot_counts_what_is_written_to_its_left(sdar, overlap, on_cuda):
    cases = [([10, 11, *random_prompt(n, n)], case) for n in (1, 6) for case in CASES]
    small = {"max_batch_tokens": 128, "max_running_requests": 8, "max_total_tokens": 160}
    with (
        cuda_path() if on_cuda else contextlib.nullcontext(),
        Engine(sdar.folder, overlap=overlap, **small) as engine,
    ):
        outputs = engine.tokens([ask(p, max_tokens=26, threshold=0.6, **case) for p, case in cases])
    answers = [decode(sdar.model, p, 26, threshold=0.6, steer=steering(p, **c)) for p, c in cases]
    check_all(answers, outputs)
    assert all(
        outputs[index] != outputs[0] or outputs[5 + index] != outputs[5] for index in (1, 2, 3, 4)
    )


def test_jacobi_equals_transformers_and_reports_the_models_own_logprobs(llama):
    prompt, bias = [10, 0, *random_prompt(7, 0)], [[[int(t)], amount] for t, amount in FEW.items()]
    expected = decode_causal(llama.model, prompt, 30, repetition_penalty=1.4, sequence_bias=bias)
    with Engine(llama.folder) as engine:
        options = {"repetition_penalty": 1.4, "logit_bias": FEW, "logprobs": 1, "max_tokens": 30}
        (sample,) = engine.one(prompt, **options).samples
    assert (
        sample.token_ids == expected.tokens
        and expected.tokens != decode_causal(llama.model, prompt, 30, sequence_bias=bias).tokens
    )
    for entry, row in zip(sample.logprobs, expected.logprobs, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-4)
        assert entry.alternatives[0][0] == int(row.argmax())


@pytest.mark.parametrize("make", [families.diffusion_gemma, families.dream, families.nemotron])
def test_other_layouts_are_steered_too(tmp_path, make):
    options = {
        "logit_bias": {"20": 100, "21": 60},
        "max_tokens": 24,
        "seed": 0,
        "diffusion_canvas_length": 3,
    }
    with Engine(make(tmp_path).folder, overlap=True) as engine:
        biased, penalized = engine.tokens(
            [ask([5], **options), ask([5], repetition_penalty=3, **options)]
        )
    assert set(biased) == {20} and 21 in penalized


def test_a_request_without_them_has_no_columns_for_them():
    with Engine() as fresh:  # a shared one keeps the tables of other tests
        fresh.one("x", max_tokens=1, presence_penalty=0, repetition_penalty=1, logit_bias={})
    columns = [table.record_sizes for table in fresh.worker.tables.shared.values()]
    assert {own.processors for own in columns} == {0}


@pytest.mark.parametrize(
    "bad",
    [
        {"logit_bias": {"999": 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"5": 101}},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
    ],
)
def test_bad_values_are_named(bundled, bad):
    with pytest.raises(RequestError, match=next(iter(bad))):
        bundled.one("x", **bad)


def test_a_step_uploads_only_what_is_new_of_a_history(sdar, monkeypatch):
    def noting(array, device):
        uploaded.append(array.shape[1])
        return torch.from_numpy(array)

    uploaded, prompt = [], list(range(5, 305))
    monkeypatch.setattr(penalties, "to_device", noting)
    with cuda_path(), Engine(sdar.folder, max_batch_tokens=512, max_running_requests=2) as engine:
        # The second takes the table slot of the first, whose history is longer.
        for own in (prompt, prompt[:250] + prompt[:50]):
            uploaded.clear()
            tokens = engine.one(own, max_tokens=16, repetition_penalty=1.7).samples[0].token_ids
            decode(sdar.model, own, 16, steer=steering(own, repetition_penalty=1.7)).check(tokens)
            assert uploaded[0] >= 50 and len(uploaded) > 2 and max(uploaded[1:]) <= 4
        assert max(table.records.shape[1] for table in engine.worker.tables.shared.values()) < 64
