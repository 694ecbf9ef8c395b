from dataclasses import replace

import pytest
import torch
import transformers

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.kernels.sampling import random_tokens, scramble
from dllm_backend.request import Sampling
from support.stepping import score_all

DRAWS = 40_000
KEYS = scramble(torch.arange(DRAWS, dtype=torch.int32))
LOGITS = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)) * 1.5


def check_frequencies(tokens, expected):
    counts = tokens.flatten().bincount(minlength=len(expected))
    assert not counts[expected == 0].any()
    spread = (DRAWS * expected * (1 - expected)).sqrt()
    assert ((counts - DRAWS * expected).abs() <= 4 * spread + 1).all()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.5, top_p=0.9),
        Sampling(2.0, top_k=4),
        Sampling(1.5, min_p=0.2),
        Sampling(1.3, top_p=0.8, top_k=6, min_p=0.3),
    ],
)
@pytest.mark.parametrize("sampled_confidence", [False, True])
def test_draws_follow_transformers_distribution(sampling, sampled_confidence):
    sampling = replace(sampling, sampled_confidence=sampled_confidence)
    warpers = [
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or 12),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, LOGITS.clone()).softmax(-1)[0]
    scores = score_all(LOGITS.repeat(DRAWS, 1), sampling, KEYS[None], Vocabulary(12, None))
    tokens, confidence = scores.proposal
    check_frequencies(tokens, expected)
    torch.testing.assert_close(
        confidence, (expected if sampled_confidence else LOGITS.softmax(1)[0])[tokens]
    )


def test_random_tokens_are_uniform():
    check_frequencies(random_tokens(KEYS, 12), torch.full([12], 1 / 12))
