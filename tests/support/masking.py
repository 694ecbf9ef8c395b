"""The families that fill in masks, each with the slow decoder that it must agree with."""

import pytest
import torch

from support import families
from support.oracle import decode, decode_layout

LENGTH = 21


def surest(answer, logprobs, count, key=torch.max):
    order = sorted(logprobs, key=lambda p: -key(logprobs[p]))
    if 0 < count < len(order):
        last_in, first_out = order[count - 1 : count + 1]
        if answer.flips(key(logprobs[last_in]) - key(logprobs[first_out])):
            order.remove(last_in)
    return order[:count]


def above(threshold, sub_block=10**6):
    def choose(answer, logprobs, step, masks):
        due = {
            p: row for p, row in logprobs.items() if p // sub_block == min(logprobs) // sub_block
        }
        return [p for p in due if due[p].max().exp() > threshold] or surest(answer, due, 1)

    return choose


def evenly(steps):
    def choose(answer, logprobs, step, masks):
        return surest(answer, logprobs, masks // steps + (step < masks % steps))

    return choose


def as_dream(steps):
    def negative_entropy(logprobs):
        shares = logprobs.exp()
        return -torch.special.entr(torch.cat([shares, (1 - shares.sum()).clamp(min=0)[None]])).sum()

    def choose(answer, logprobs, step, masks):
        now, then = torch.linspace(1, 1e-3, steps + 1)[step : step + 2]
        count = int(len(logprobs) * (1 - then / now)) if step < steps - 1 else len(logprobs)
        return surest(answer, logprobs, count, negative_entropy)

    return choose


def on_grid(**options):
    return lambda model, prompt: decode(model, prompt, LENGTH, stops=(), **options)


def laid_out(**options):
    return lambda model, prompt: decode_layout(model, prompt, LENGTH, **options)


def bd3lm(model, prompt):
    offset = -len(prompt) % 8
    return laid_out(block=8, context="grid", offset=offset, choose=above(1))(model, prompt)


in_three_steps = laid_out(block=8, context="full", choose=evenly(3))
# The folder's name, its maker, the request's parameters, the oracle, and whether anything caches.
CASES = [
    ("SDAR-MoE", families.sdar_moe, {"threshold": 0.5}, on_grid(threshold=0.5), True),
    ("LLaDA2.0", families.llada2, {}, on_grid(block=8), True),
    (
        "LLaDA2.1",
        families.llada2,
        {"max_post_edit_steps": 2},
        on_grid(block=8, threshold=0.7, edit_threshold=0.5, max_post_edit_steps=2),
        True,
    ),
    ("LLaDA2.2", families.llada22, {"algorithm": "LowConfidence"}, on_grid(block=8), True),
    ("bd3lm", families.a2d, {}, bd3lm, True),
    ("mdlm", families.a2d, {}, laid_out(block=8, context="full", choose=above(1)), False),
    (
        "Fast-dLLM",
        families.fast_dllm,
        {"threshold": 0.6},
        laid_out(block=16, context="grid", shift=True, seeded=True, choose=above(0.6, 8)),
        True,
    ),
    (
        "Nemotron",
        families.nemotron,
        {},
        laid_out(block=8, context="causal", seeded=True, choose=above(0.9)),
        True,
    ),
    (
        "LLaDA",
        families.llada,
        {"steps": 3},
        laid_out(block=8, context="full", choose=evenly(3)),
        False,
    ),
    ("LLaDA-MoE", families.llada_moe, {"steps": 3}, in_three_steps, False),
    ("LLaDA-MoE-v2", families.llada_moe2, {"steps": 3}, in_three_steps, False),
    ("iLLaDA", families.illada, {"steps": 3}, in_three_steps, False),
    ("Stable-DiffCoder", families.stable_diffcoder, {}, on_grid(), True),
    ("Qwen2-bd3lm", families.a2d_qwen2, {}, bd3lm, True),
    ("Llama-mdlm", families.a2d_llama, {"steps": 3}, in_three_steps, False),
    (
        "Dream",
        families.dream,
        {"steps": 6},
        laid_out(block=1024, context="full", shift=True, choose=as_dream(6)),
        False,
    ),
]


def check_logits(answer, sample):
    """Log-probabilities are the logits less one number per row."""
    for entry, expected in zip(sample.logprobs[: answer.first_tie], answer.logprobs, strict=False):
        ids, values = map(list, zip(*entry.alternatives, strict=True))
        assert values == pytest.approx(expected[ids].tolist(), abs=1e-4)
