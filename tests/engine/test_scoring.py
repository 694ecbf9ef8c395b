"""Prompt scoring and `suffix`, against transformers' model under each layout's mask."""

import pytest
import torch

from dllm_backend import RequestError
from load.standin import cuda_path
from support import agents, checkpoints, families
from support.cases import FAMILIES
from support.checkpoints import MASK
from support.engine import Engine, ask, user
from support.oracle import decode, forward, grid, random_prompt

FULL = 10**6
# The block that a token is scored in, and whether the row before it predicts it.
LAYOUTS = {"llama": (1, 1), "nemotron": (1, 1), "sdar": (4, 0), "llada22": (8, 0), "a2d": (8, 0)}
LAYOUTS |= {"fast_dllm": (16, 1), "dream": (FULL, 1), "llada": (FULL, 0)}


def expected_scores(model, prompt, block, shift):
    rows = []
    for index in range(1, len(prompt)):
        end = len(prompt) if block == FULL else (index // block + 1) * block
        tokens = prompt[:index] + [MASK] * (end - index)
        rows.append(
            forward(model, tokens, grid(end, block)).logits[0, index - shift].log_softmax(-1)
        )
    return rows


def check_scores(output, prompt, rows):
    entries = output.scored_prompt.logprobs
    assert [entry.token_id for entry in entries] == prompt[1:]
    for entry, row in zip(entries, rows, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=2e-4)
        assert all(
            value == pytest.approx(float(row[t]), abs=2e-4) for t, value in entry.alternatives
        )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", LAYOUTS)
def test_a_score_never_sees_its_token_or_a_later_one(tmp_path, family, overlap):
    checkpoint = FAMILIES[family](tmp_path)
    prompts = [random_prompt(length, length) for length in (2, 16, 37)]
    with Engine(tmp_path, overlap=overlap) as engine:
        scored = engine.run([ask(p, prompt_logprobs=2, max_tokens=5, n=2) for p in prompts])
        plain = engine.run([ask(p, max_tokens=5) for p in prompts])
        cached = engine.one(prompts[-1], prompt_logprobs=0, max_tokens=0)
        lone = engine.one([7], prompt_logprobs=0, max_tokens=0)
    for prompt, output, unscored in zip(prompts, scored, plain, strict=True):
        check_scores(
            output, prompt, rows := expected_scores(checkpoint.model, prompt, *LAYOUTS[family])
        )
        assert [sample.token_ids for sample in output.samples] == [
            unscored.samples[0].token_ids
        ] * 2
    check_scores(cached, prompts[-1], rows)
    for output in (cached, lone):
        assert [(s.token_ids, s.finish_reason) for s in output.samples] == [([], "length")]
    assert cached.stats.passes <= (1 if LAYOUTS[family][0] == 1 else 37)


@pytest.mark.parametrize("family", ["sdar", "llama"])
def test_scoring_survives_preemption_inside_graphs(tmp_path, family):
    checkpoint = FAMILIES[family](tmp_path)
    prompts = [random_prompt(90, seed) for seed in range(4)]
    settings = {"max_total_tokens": 224, "max_batch_tokens": 128, "max_running_requests": 4}
    with cuda_path(), Engine(tmp_path, overlap=True, **settings) as engine:
        outputs = engine.run([ask(p, prompt_logprobs=1, max_tokens=2) for p in prompts])
        assert engine.stats.preemptions_total > 0 or family == "llama"  # whose canvases are wide
    for prompt, output in zip(prompts, outputs, strict=True):
        check_scores(output, prompt, expected_scores(checkpoint.model, prompt, *LAYOUTS[family]))


@pytest.mark.parametrize(
    ("family", "length", "named"),
    [
        ("diffusion_gemma", 3, "needs a mask"),
        ("dream", 1025, "allows 1024 tokens"),
        ("sdar", 2049, "the prompt has 2049"),
    ],
)
def test_what_cannot_be_scored_is_refused(tmp_path, family, length, named):
    with (
        Engine(FAMILIES[family](tmp_path).folder) as engine,
        pytest.raises(RequestError, match=named),
    ):
        engine.one([5] * length, prompt_logprobs=0, max_tokens=0)


def test_under_full_attention_a_suffix_stands_after_the_hole(tmp_path):
    checkpoint, prompt = families.llada(tmp_path), random_prompt(5, 0)
    with Engine(tmp_path) as engine:
        after = engine.build.tokenizer.encode(" one two")
        options = {"max_tokens": 3, "logprobs": 0, "diffusion_max_steps": 1, "ignore_eos": True}
        (sample,) = engine.one(prompt, suffix=" one two", **options).samples
    tokens = [*prompt, MASK, MASK, MASK, *after]
    rows = forward(checkpoint.model, tokens, grid(len(tokens), FULL)).logits[0, 5:8].log_softmax(-1)
    best = rows.index_fill(1, torch.tensor(MASK), -torch.inf).max(1)
    assert sample.token_ids == best.indices.tolist()
    assert [entry.logprob for entry in sample.logprobs] == pytest.approx(
        best.values.tolist(), abs=1e-4
    )


def test_real_weights_use_the_suffix():
    with Engine(checkpoints.ROBERTA) as engine:
        suffixes = " is the capital of France.", " is the capital of Japan."
        texts = [
            engine.one("The city of", suffix=s, max_tokens=1).samples[0].text for s in suffixes
        ]
    assert texts == [" Paris", " Tokyo"]


def test_a_model_with_tokens_for_it_gets_those(tmp_path):
    agents.make(tmp_path, "hermes")
    with Engine(tmp_path) as engine:
        tokenizer = engine.build.tokenizer
        request = engine.build(ask("def f(", suffix=") <|fim_middle|>"))
        ended = engine.one("", suffix="x", logit_bias={tokenizer.added_ids["<|fim_pad|>"]: 100})
    prompt = request.samples[0].prompt
    assert (
        tokenizer.decode(prompt)
        == "<|fim_prefix|>def f(<|fim_suffix|>) <|fim_middle|><|fim_middle|>"
    )
    assert prompt.count(prompt[-1]) == 1
    assert (ended.samples[0].text, ended.samples[0].finish_reason) == ("", "stop")


def test_on_blocks_a_suffix_must_be_in_sight(sdar, llama):
    prompt = random_prompt(4, 1)
    with Engine(sdar.folder) as engine:
        after = engine.build.tokenizer.encode(" one two")
        (sample,) = engine.one(prompt, suffix=" one two", max_tokens=2).samples
        decode(sdar.model, prompt, 2, seed=[MASK, MASK, *after], pinned=[2, 3]).check(
            sample.token_ids
        )
        with pytest.raises(RequestError, match=r"suffix can't be seen.*only 4 ahead"):
            engine.one(prompt, suffix=" one two", max_tokens=3)
        with pytest.raises(RequestError, match="suffix needs text_input"):
            engine.one(user("hi"), suffix="x")
    with Engine(llama.folder) as engine, pytest.raises(RequestError, match="suffix can't be seen"):
        engine.one(prompt, suffix="x")
