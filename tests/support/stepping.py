"""Steps one algorithm over logits that the test makes up."""

from dataclasses import astuple, replace

import torch

from dllm_backend.algorithms.base import Canvases
from dllm_backend.algorithms.scores import AllSlots, Scores, Vocabulary
from dllm_backend.kernels.sampling import scramble
from dllm_backend.request import Sampling

MASK = 1
GREEDY = Sampling()


def score_all(logits, sampling, keys, vocabulary):
    """For one canvas."""
    slots, rules = AllSlots(torch.ones_like(keys).bool()), torch.tensor([astuple(sampling)]).float()
    return Scores(logits, slots, rules, keys, vocabulary)


def history(algorithm, tokens, logits_for, vocab_size):
    return [
        c.tokens[0].tolist()
        for c in steps(algorithm, tokens, logits_for, Vocabulary(vocab_size, MASK))
    ]


def steps(algorithm, tokens, logits_for, vocabulary, sampling=GREEDY):
    """The canvas after each pass, from `tokens`, whose unmasked slots are the prompt's."""
    tokens = torch.tensor([tokens])
    width, zero = tokens.shape[1], torch.zeros(1, 1, dtype=torch.long)
    state = {
        name: value[None] for name, value in algorithm.initial_state(width, vocabulary).items()
    }
    canvases = Canvases(tokens, tokens == MASK, tokens != MASK, zero, zero.bool(), zero, state)
    numbers = {k: torch.tensor([[float(v)]]) for k, v in algorithm if not isinstance(v, str)}
    most, seen = algorithm.max_steps(int(canvases.open.sum())), []
    while not canvases.final:
        assert len(seen) < most
        logits = logits_for(canvases.tokens[0].tolist()).clone()
        keys = scramble(torch.arange(width, dtype=torch.int32) + width * len(seen))[None]
        scores = score_all(logits, sampling, keys, vocabulary)
        step = zero + len(seen)
        canvases = algorithm.step(
            replace(canvases, step=step, is_last=step + 1 >= most), scores, numbers
        )
        seen.append(canvases)
    return seen
