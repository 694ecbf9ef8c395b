"""Our rules against SGLang's own `step`, on the same logits."""

import random
import zlib
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.dllm.algorithm import gemma4_renoise, get_algorithm
from sglang.srt.dllm.config import DllmConfig

from dllm_backend.algorithms.fast_diffuser import FastDiffuser
from dllm_backend.algorithms.joint_threshold import JointThreshold
from dllm_backend.algorithms.joint_threshold_indel import JointThresholdInDel
from dllm_backend.algorithms.low_confidence import LowConfidence
from dllm_backend.algorithms.renoise import NOISE, Renoise
from dllm_backend.algorithms.scores import Vocabulary
from support.stepping import MASK, history, steps

WIDTH, VOCAB, DELETE, SPLIT = 8, 40, 2, 3


def made_up_model(seed, mask_bias, seen):
    """Logits that depend on the canvas: a little, so that it settles, and cycles too."""

    def noise(key):
        return torch.randn(WIDTH, VOCAB, generator=torch.Generator().manual_seed(key))

    def logits_for(tokens):
        logits = 3 * noise(seed) + 1.5 * noise(zlib.crc32(bytes(tokens)) % 5 + 1000)
        logits[:, MASK] += mask_bias
        logits[:, [DELETE, SPLIT]] += 1.5
        seen.update(logits.argmax(1).tolist())
        return logits

    return logits_for


def theirs(name, parameters, tokens, logits_for):
    config = DllmConfig(name, parameters, WIDTH, MASK, 1, True, False, False, DELETE, SPLIT)
    ids = torch.tensor(tokens)
    batch = SimpleNamespace(batch_size=1, input_ids=ids, dllm_prompt_mask=(ids != MASK)[None])
    algorithm, seen = get_algorithm(config), []
    if name == "JointThresholdInDel":  # our cap on passes doesn't count the prompt's slots
        algorithm.max_regular_update_steps -= WIDTH - tokens.count(MASK)
    states, done = algorithm.init_step_state(batch), False
    while not done:
        (done,) = algorithm.step(batch, logits_for(batch.input_ids.tolist()), states)
        seen.append(batch.input_ids.tolist())
    return seen


IDS = {"delete_token_id": DELETE, "split_token_id": SPLIT}


@pytest.mark.parametrize(
    ("name", "rule", "mask_bias"),
    [
        ("LowConfidence", LowConfidence(threshold=0.7), -4),
        ("NemotronFastDiffuser", FastDiffuser(), 1),
        ("JointThreshold", JointThreshold(), -4),
        (
            "JointThreshold",
            JointThreshold(edit_threshold=0.4, max_post_edit_steps=2, penalty_lambda=2),
            -4,
        ),
        ("JointThresholdInDel", JointThresholdInDel(**IDS), -4),
        (
            "JointThresholdInDel",
            JointThresholdInDel(threshold=0.8, max_post_edit_steps=0, **IDS),
            1,
        ),
        (
            "JointThresholdInDel",
            JointThresholdInDel(edit_threshold=0.3, max_post_edit_steps=3, **IDS),
            1,
        ),
    ],
)
def test_every_pass_writes_the_same(name, rule, mask_bias):
    compared, favourites = 0, Counter()
    for seed in range(100):
        known = random.Random(seed).choices(range(4, VOCAB), k=seed % 3)
        tokens, seen = known + [MASK] * (WIDTH - len(known)), Counter()
        logits_for = made_up_model(seed, mask_bias, seen)
        ours = history(rule, tokens, logits_for, VOCAB)
        if seen[MASK] and name in ("LowConfidence", "JointThreshold"):
            continue  # SGLang would write the mask, which we never do
        expected = theirs(name, dict(rule), tokens, logits_for)
        # SGLang spends one more pass on a commit, which we fold into the next block.
        assert expected in (ours, [*ours, ours[-1]])
        compared += 1
        favourites += seen
    assert compared > 80 and favourites[DELETE] and favourites[SPLIT]


@pytest.mark.parametrize("sharpening", [0, 40])
def test_renoise_keeps_the_same_slots_and_stops_at_the_same_pass(monkeypatch, sharpening):
    """The two draw from different generators, so what they draw is left out."""
    monkeypatch.setattr(gemma4_renoise, "_sample_denoiser", lambda *_: torch.full([WIDTH], 999))
    generator = torch.Generator().manual_seed(0)
    base, table = torch.randn(WIDTH, VOCAB, generator=generator), torch.randn(VOCAB, 5)
    logits = [base * (4 + sharpening * step) for step in range(12)]
    config = DllmConfig("Gemma4Renoise", {"max_denoising_steps": 12, "seed": 0}, WIDTH, -1, 1, True)
    algorithm = get_algorithm(config)
    algorithm.vocab_size = VOCAB
    algorithm.embed_tokens = SimpleNamespace(weight=table, embed_scale=1.0)
    batch = SimpleNamespace(batch_size=1, input_ids=torch.zeros(WIDTH, dtype=torch.long))
    states, passes = algorithm.init_step_state(batch), iter(logits)
    vocabulary = Vocabulary(VOCAB, None, lambda shares: shares @ table, 5)
    for ours in steps(Renoise(steps=12), [MASK] * WIDTH, lambda _: next(passes), vocabulary):
        (done,) = algorithm.step(batch, logits[int(ours.step)], states)
        assert done == bool(ours.final)
        assert torch.equal(ours.tokens[0], states[0]["argmax"])
        if not done:
            assert torch.equal(ours.state["kept"][0] != NOISE, states[0]["current"] == 999)
            torch.testing.assert_close(
                ours.state["conditioning"][0], states[0]["self_conditioning"]
            )
    assert (int(ours.step) < 11) == bool(sharpening)
