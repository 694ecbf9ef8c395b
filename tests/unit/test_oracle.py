"""The oracle lets a near-tie go either way, and still checks every token after it."""

import copy
from functools import partial

import pytest
import torch

from support.oracle import decode, decode_causal, decode_layout, random_prompt

PROMPT, LENGTH, TWIN = random_prompt(8, 0), 12, 7


def leftmost(answer, logprobs, step, masks):
    return [min(logprobs)]


def with_a_twin(model, token, lead):
    """A copy of the model in which the logit of TWIN is always that of `token`, plus `lead`."""

    def tie(head, inputs, logits):
        logits[..., TWIN] = logits[..., token] + lead

    model = copy.deepcopy(model)
    model.lm_head.register_forward_hook(tie)
    return model


@pytest.mark.parametrize(
    "decoder",
    [
        partial(decode, stops=(), max_steps=1),
        partial(decode_layout, block=4, context="grid", choose=leftmost),
        decode_causal,
    ],
    ids=["grid", "layout", "causal"],
)
@torch.no_grad()
def test_a_wrong_token_after_an_early_tie_is_caught(sdar, decoder):
    first = decoder(sdar.model, PROMPT, LENGTH).tokens[0]
    expected, rounded = (
        decoder(with_a_twin(sdar.model, first, lead), PROMPT, LENGTH) for lead in (-2e-5, 2e-5)
    )
    assert expected.first_tie == 0
    assert (expected.tokens[0], rounded.tokens[0]) == (first, TWIN)

    for right in (expected.tokens, rounded.tokens):
        expected.check(right)
        for wrong in ([], right[:-1], [*right, 5], [*right[:-1], right[-1] + 1], [5, *right[1:]]):
            with pytest.raises(AssertionError, match="do not explain"):
                expected.check(wrong)


@torch.no_grad()
def test_a_choice_that_is_no_near_tie_may_not_go_the_other_way(sdar):
    first = decode_causal(sdar.model, PROMPT, 1).tokens[0]
    with pytest.raises(AssertionError, match="do not explain"):
        decode_causal(with_a_twin(sdar.model, first, -2e-4), PROMPT, 1).check([TWIN])


@torch.no_grad()
def test_a_confidence_at_the_threshold_may_fall_on_either_side(sdar):
    one_pass = decode(sdar.model, PROMPT, 4, stops=(), max_steps=1)
    least_sure = min(row.max().exp().item() for row in one_pass.logprobs)
    expected = decode(sdar.model, PROMPT, 4, stops=(), threshold=least_sure + 2e-5)
    assert expected.tokens != one_pass.tokens
    expected.check(one_pass.tokens)
