"""Fast-dLLM's caches, against transformers' model with the stale keys and values put in."""

import pytest
import transformers

from dllm_backend import StartupError
from dllm_backend.workers import graphs
from load.standin import cuda_path
from support import checkpoints, families
from support.engine import Engine, ask
from support.oracle import check_all, decode_layout, random_prompt, rerunnable

PROMPTS = [random_prompt(length, length) for length in (1, 7, 16, 43)]
BLOCK, LENGTH = 8, 21
OPTIONS = {"algorithm": "low_confidence", "threshold": 1, "diffusion_canvas_length": BLOCK}
OPTIONS |= {"max_tokens": LENGTH, "ignore_eos": True}


@rerunnable
def stale_answer(model, prompt, cache, shift, flipped=()):
    """A block's first pass is exact. Later ones keep its keys and values outside `fresh`."""
    first_pass, fresh = {}, None

    def put_in(projection, _, output):
        if fresh is None:
            first_pass[projection] = output
            return output
        mixed = first_pass[projection].clone()
        mixed[:, fresh] = output[:, fresh]
        return mixed

    def choose(answer, logprobs, step, masks):
        nonlocal fresh
        start = len(prompt) + len(answer.tokens)
        # A shifted model predicts the block's first slot from the row before it.
        fresh = slice(start - shift, start + BLOCK if cache == "dual" else None)
        if len(logprobs) == 1 or cache == "none":
            fresh = None
        return [list(logprobs)[answer.argmax([row.max() for row in logprobs.values()])]]

    projections = [m for name, m in model.named_modules() if name.endswith(("k_proj", "v_proj"))]
    hooks = [projection.register_forward_hook(put_in) for projection in projections]
    answer = decode_layout(
        model,
        prompt,
        LENGTH,
        block=BLOCK,
        context="full",
        choose=choose,
        shift=shift,
        flipped=flipped,
    )
    for hook in hooks:
        hook.remove()
    return answer


@pytest.mark.parametrize("cache", ["prefix", "dual"])
@pytest.mark.parametrize(("make", "shift"), [(families.llada, False), (families.dream, True)])
def test_answers_follow_the_papers_rule(tmp_path, monkeypatch, make, shift, cache):
    model = make(tmp_path).model
    answers = [stale_answer(model, prompt, cache, shift) for prompt in PROMPTS]
    exact = [stale_answer(model, prompt, "none", shift) for prompt in PROMPTS]
    assert [answer.tokens for answer in answers] != [answer.tokens for answer in exact]

    def check(**settings):
        with Engine(tmp_path, approximate_cache=cache, **settings) as engine:
            outputs = engine.run([ask(prompt, logprobs=0, **OPTIONS) for prompt in PROMPTS])
        check_all(answers, [output.samples[0].token_ids for output in outputs])
        for answer, output in zip(answers, outputs, strict=True):
            entries = output.samples[0].logprobs[: answer.first_tie]
            expected = [row.max().item() for row in answer.logprobs[: answer.first_tie]]
            assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-4)
        return engine.stats

    check(overlap=False)
    assert check(overlap=True, draft_states=3).drafts_accepted_total
    monkeypatch.setattr(graphs, "STEPS_BEFORE_CAPTURE", 1)
    with cuda_path():
        check(overlap=True, max_batch_tokens=128, max_running_requests=2)


def test_a_family_with_an_exact_cache_refuses_it(sdar):
    with pytest.raises(StartupError, match=r"approximate_cache is 'dual'.* have an exact cache"):
        Engine(sdar.folder, approximate_cache="dual")


def test_a_masked_language_model_refuses_it_before_its_weights_are_read(tmp_path):
    config = transformers.RobertaConfig(architectures=["RobertaForMaskedLM"], num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    checkpoints.copy_tokenizer(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(StartupError, match="does not apply to masked language models"):
        Engine(tmp_path, approximate_cache="dual")
