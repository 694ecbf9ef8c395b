"""Each family against transformers: batched, chunked, cached, and with overlap on and off."""

import contextlib

import pytest
import torch
import transformers
from transformers.models.diffusion_gemma import generation_diffusion_gemma as gemma

from dllm_backend import RequestError
from dllm_backend.kernels.sampling import gumbel, random_tokens, scramble
from load.standin import cuda_path
from support import checkpoints, families
from support.checkpoints import MASK, VOCAB
from support.engine import Engine, ask
from support.masking import CASES, LENGTH, check_logits
from support.oracle import (
    Answer,
    check_all,
    decode_causal,
    forward,
    grid,
    random_prompt,
)

LONG = random_prompt(51, 0)
PROMPTS = [*(random_prompt(n, n) for n in (1, 7, 8, 16)), [5, MASK, 6], LONG[:43], LONG]


@pytest.mark.parametrize(
    ("name", "make", "options", "oracle", "caches"), CASES, ids=[c[0] for c in CASES]
)
def test_masking_families(tmp_path, name, make, options, oracle, caches):
    checkpoint = make(tmp_path / name)
    answers = [oracle(checkpoint.model, prompt) for prompt in PROMPTS]
    options = options | {"max_tokens": LENGTH, "ignore_eos": True}
    for overlap in (False, True):
        with Engine(checkpoint.folder, chunked_prefill_size=16, overlap=overlap) as engine:
            outputs = engine.run([ask(p, logprobs=64, **options) for p in PROMPTS])
            check_all(answers, [output.samples[0].token_ids for output in outputs])
            for answer, output in zip(answers, outputs, strict=True):
                check_logits(answer, output.samples[0])
            check_all(answers, engine.tokens([ask(p, **options) for p in PROMPTS]))
            assert (engine.stats.cached_prompt_tokens_total > 0) == caches


@pytest.mark.parametrize("base", ["Qwen2", "Qwen3"])
def test_causal_families(tmp_path, base):
    config = {"architectures": [f"{base}ForCausalLM"], "model_type": base.lower()}
    checkpoint = checkpoints.build(tmp_path, base, config)
    answers = [decode_causal(checkpoint.model, prompt, LENGTH) for prompt in PROMPTS]
    with Engine(checkpoint.folder, chunked_prefill_size=16) as engine:
        outputs = engine.run([ask(p, max_tokens=LENGTH, logprobs=64) for p in PROMPTS])
    check_all(answers, [output.samples[0].token_ids for output in outputs])
    for answer, output in zip(answers, outputs, strict=True):
        check_logits(answer, output.samples[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_self_speculation_is_lossless(tmp_path, overlap):
    checkpoint = families.nemotron(tmp_path)
    options = {"max_tokens": 40, "ignore_eos": True}
    answers = [decode_causal(checkpoint.model, p, 40, suppress_tokens=[MASK]) for p in PROMPTS]
    few = {"diffusion_constrained": True, "logprob_token_ids": [7, 8], "temperature": 9, "seed": 1}
    with Engine(checkpoint.folder, overlap=overlap, chunked_prefill_size=16) as engine:
        for name in ("self_speculation", "jacobi"):
            check_all(
                answers, engine.tokens([ask(p, max_tokens=40, algorithm=name) for p in PROMPTS])
            )
        drafted = engine.one(LONG, algorithm="self_speculation", **options, **few)
        plain = engine.one(LONG, algorithm="jacobi", diffusion_canvas_length=1, **options, **few)
    assert drafted.samples[0].token_ids == plain.samples[0].token_ids
    assert drafted.stats.passes < plain.stats.passes


def test_a_draft_is_one_two_way_pass_from_the_last_token(tmp_path):
    checkpoint, prompt = families.nemotron(tmp_path), PROMPTS[1]
    sees = grid(len(prompt) + 7, 1)
    sees[len(prompt) - 1 :] = True
    logits = forward(checkpoint.model, prompt + [MASK] * 7, sees).logits[0, len(prompt) :]
    request = ask(prompt, stream=True, algorithm="self_speculation") | {"return_canvas": True}
    request["sampling_parameters"]["max_tokens"] = 8
    with Engine(checkpoint.folder) as engine:
        engine.run([request])
    drafts = logits.index_fill(1, torch.tensor(MASK), -torch.inf).argmax(1).tolist()
    assert engine.log[0].data.canvas.token_ids[:7] == drafts


def generate_with_our_noise(model, prompt, noise_key, monkeypatch, warpers=(), **options):
    """transformers' own loop. Only its two sources of randomness are replaced.

    As in vLLM, the `warpers` filter the model's logits before the step sees them.
    """
    answer, place = Answer(), {"start": len(prompt) - 6}

    def keys():
        positions = torch.arange(6, dtype=torch.int32) + place["start"]
        return scramble(scramble(positions + noise_key) + place["step"])

    def begin(self, *arguments, **more):
        place.update(start=place["start"] + 6, step=0)
        return prepare(self, *arguments, **more)

    def draw(probabilities, num_samples):
        drawn = (probabilities.log() + gumbel(keys(), VOCAB)).argmax(1, keepdim=True)
        place["step"] += 1
        answer.passes += 1
        return drawn

    prepare = gemma.DiffusionGemmaGenerationMixin._prepare_denoiser_inputs
    logprobs = {}
    with monkeypatch.context() as patch:
        plain = model.forward

        def watched(**inputs):
            output = plain(**inputs)
            logprobs[place["start"]] = output.logits[0].log_softmax(-1)
            output.logits[0] = transformers.LogitsProcessorList(warpers)(None, output.logits[0])
            return output

        patch.setattr(model, "forward", watched)
        patch.setattr(gemma.DiffusionGemmaGenerationMixin, "_prepare_denoiser_inputs", begin)
        patch.setattr(
            gemma.EntropyBoundSampler,
            "initialize_canvas",
            lambda *_, **__: random_tokens(keys(), VOCAB)[None],
        )
        patch.setattr(torch, "multinomial", draw)
        output = model.generate(
            torch.tensor([prompt]), max_new_tokens=18, eos_token_id=None, **options
        )
    answer.tokens = output.sequences[0, len(prompt) :].tolist()
    answer.logprobs = list(torch.cat(list(logprobs.values())))
    return answer


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("steps", [2, 5])
def test_diffusion_gemma(tmp_path, monkeypatch, overlap, steps):
    checkpoint = families.diffusion_gemma(tmp_path)
    options = {"confidence_threshold": 0.8, "t_min": 0.3, "t_max": 0.9}
    ours = options | {"steps": steps, "entropy_bound": 1.5, "max_tokens": 18, "ignore_eos": True}
    requests = [ask(prompt, seed=3, logprobs=64, **ours) for prompt in PROMPTS]
    options |= {
        "max_denoising_steps": steps,
        "sampler_config": gemma.EntropyBoundSamplerConfig(1.5),
    }
    with Engine(checkpoint.folder, chunked_prefill_size=16, overlap=overlap) as engine:
        key = engine.build(requests[0]).samples[0].noise_key
        outputs = engine.run(requests)
        assert engine.stats.cached_prompt_tokens_total > 0
    answers = [
        generate_with_our_noise(checkpoint.model, p, key, monkeypatch, **options) for p in PROMPTS
    ]
    check_all(answers, [output.samples[0].token_ids for output in outputs])
    if steps == 2:
        # Self-conditioning feeds rounding back. After five steps, transformers' own two
        # attention paths are 6e-4 apart.
        for answer, output in zip(answers, outputs, strict=True):
            check_logits(answer, output.samples[0])
    else:
        passes = [answer.passes for answer in answers]
        assert min(passes) < 15 and max(passes) > 6  # some canvases converged early, some not


@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_path])
def test_top_k_and_top_p_on_diffusion_gemma(tmp_path, monkeypatch, path):
    checkpoint = families.diffusion_gemma(tmp_path)
    options = {"t_min": 1.0, "t_max": 2.0}
    ours = options | {
        "steps": 3,
        "entropy_bound": 3,
        "max_tokens": 18,
        "ignore_eos": True,
        "seed": 3,
    }
    options |= {"max_denoising_steps": 3, "sampler_config": gemma.EntropyBoundSamplerConfig(3.0)}
    cases = [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.5}, [transformers.TopPLogitsWarper(0.5)]),
    ]
    with path(), Engine(checkpoint.folder, max_batch_tokens=64, max_running_requests=3) as engine:
        key = engine.build(ask(LONG, **ours)).samples[0].noise_key
        found = engine.tokens([ask(LONG, **ours, **limit) for limit, _ in cases])
    answers = [
        generate_with_our_noise(checkpoint.model, LONG, key, monkeypatch, warpers, **options)
        for _, warpers in cases
    ]
    check_all(answers, found)
    assert len(set(map(tuple, found))) == 3


def test_canvas_controls_on_noise(tmp_path):
    checkpoint, seed = families.diffusion_gemma(tmp_path), [7, 8, 9, 10, 11, 12]
    logits = checkpoint.model(torch.tensor([LONG]), decoder_input_ids=torch.tensor([seed])).logits
    with Engine(checkpoint.folder) as engine:
        read = engine.one(
            LONG, diffusion_seed_canvas=seed, diffusion_read_only=True, diffusion_max_steps=1
        )
        filled = engine.one(LONG, template="one two{{2}} three four five six{{1}}.", steps=3)
    assert read.samples[0].token_ids == logits[0].argmax(1).tolist()  # the model's, not the seed
    text = filled.samples[0].text
    assert text.startswith("one two") and " three four five six" in text and text.endswith(".")


def test_indel_through_the_scheduler_keeps_the_keys_of_the_final_tokens(tmp_path):
    checkpoint = families.llada22(tmp_path)
    # With so few tokens to choose from, deletions and insertions are frequent.
    options = {"diffusion_constrained": True, "logprob_token_ids": [2, 3, 7, 8, 9]}
    options |= {"max_post_edit_steps": 3, "ignore_eos": True}
    results = []
    for overlap in (False, True):
        with Engine(checkpoint.folder, overlap=overlap, prefix_cache=False) as engine:
            results.append(engine.tokens([ask(p, max_tokens=24, **options) for p in PROMPTS]))
            whole = results[-1][2]
            # Given the first two blocks as a prompt, it computes their keys afresh.
            rest = engine.one(PROMPTS[2] + whole[:16], max_tokens=8, **options)
            assert rest.samples[0].token_ids == whole[16:]
            with pytest.raises(RequestError, match="diffusion_canvas_length is 4: it must be 8"):
                engine.one(LONG, diffusion_canvas_length=4)
    assert results[0] == results[1]
    assert {token for tokens in results[0] for token in tokens} == {7, 8, 9}


def test_tokens_that_indel_moves_keep_their_log_probabilities(tmp_path):
    """No token is edited, so each is the best of the pass that wrote it, wherever it ends up."""
    options = {"threshold": 0, "edit_threshold": 1, "max_tokens": 8, "ignore_eos": True}
    options |= {"logprobs": 0, "diffusion_constrained": True, "logprob_token_ids": [2, 7, 8, 9]}
    checkpoint, moved = families.llada22(tmp_path), 0
    prompts = [random_prompt(8, seed) for seed in range(40)]
    with Engine(checkpoint.folder) as engine:
        outputs = engine.run([ask(prompt, **options) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = forward(checkpoint.model, prompt + [MASK] * 8, grid(16, 8)).logits[0, 8:]
        values, choices = logits[:, [2, 7, 8, 9]].log_softmax(-1).max(1)
        kept, (sample,) = choices > 0, output.samples
        assert [entry.token_id for entry in sample.logprobs] == sample.token_ids
        first_pass = [entry.logprob for entry in sample.logprobs if entry.step == 1]
        assert first_pass == pytest.approx(values[kept].tolist(), abs=1e-4)
        moved += bool(kept.any() and not kept[0])
    assert moved


def test_a_pairing_that_cannot_work_is_refused_with_those_that_can(bundled):
    for name in ("renoise", "jacobi", "joint_threshold_indel", "self_speculation", "nonsense"):
        with pytest.raises(RequestError, match=f"'{name}': SDAR models can use entropy_bound, "):
            bundled.one("x", algorithm=name)


def test_roberta_reads_as_the_fill_mask_pipeline_does():
    pipeline = transformers.pipeline("fill-mask", checkpoints.ROBERTA)
    cases = [("The capital of France is", "."), ("I drank a cup of", " and went to work.")]
    options = {"diffusion_read_only": True, "diffusion_max_steps": 1, "logprobs": 5}
    with Engine(checkpoints.ROBERTA) as engine:
        outputs = engine.run([ask(a, template="{{1}}" + b, **options) for a, b in cases])
        filled = engine.one(
            "", template="Paris is the{{1}} of France, and Rome is the{{1}} of Italy."
        )
        labelled = engine.one(
            "What a dull, awful film.", template=" It was{{1}}.", labels=["great", "terrible"]
        )
    for (before, after), output in zip(cases, outputs, strict=True):
        expected = pipeline(f"{before} <mask>{after}")
        ids, logprobs = zip(*output.samples[0].logprobs[0].alternatives, strict=True)
        assert list(ids) == [item["token"] for item in expected]
        scores = [item["score"] for item in expected]
        assert torch.tensor(logprobs).exp().tolist() == pytest.approx(scores, abs=1e-4)
    assert (
        filled.samples[0].text
        == "Paris is the capital of France, and Rome is the capital of Italy."
    )
    best, _ = max(labelled.samples[0].logprobs[2].alternatives, key=lambda pair: pair[1])
    assert pipeline.tokenizer.decode(best) == " terrible"


def test_bert(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=VOCAB, intermediate_size=48, **sizes)
    model = checkpoints.randomize(transformers.BertForMaskedLM(config))
    model.save_pretrained(tmp_path)
    checkpoints.copy_tokenizer(tmp_path)
    options = {"diffusion_read_only": True, "diffusion_seed_canvas": [MASK, 9], "logprobs": 8}
    with Engine(tmp_path) as engine:
        outputs = engine.run([ask(prompt, **options) for prompt in PROMPTS])
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = model(torch.tensor([[*prompt, MASK, 9]])).logits[0, -2].log_softmax(-1)
        check_logits(Answer(logprobs=[expected]), output.samples[0])
