"""Replays a rollout in transformers, from nothing but what its caller was given."""

import torch

from support.checkpoints import MASK
from support.oracle import forward, grid


def replay(model, prompt, entries, width, temperature=None, top_k=None):
    """Each token's log-probability and entropy. With a temperature, as it was drawn."""
    logprobs, entropies = [], []
    for place, entry in enumerate(entries, len(prompt)):
        seen = [own for own in entries if own.block <= entry.block]
        now = entry.block, entry.step
        tokens = prompt + [own.token_id if (own.block, own.step) < now else MASK for own in seen]
        logits = forward(model, tokens, grid(len(tokens), width)).logits[0, place]
        if temperature:
            logits = logits.index_fill(0, torch.tensor(MASK), -torch.inf) / temperature
            logits[logits < logits.topk(top_k or len(logits)).values[-1]] = -torch.inf
        entropies.append(float(torch.distributions.Categorical(logits=logits).entropy()))
        logprobs.append(float(logits.log_softmax(0)[entry.token_id]))
    return logprobs, entropies
