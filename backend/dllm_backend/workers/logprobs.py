"""Log-probabilities: computed on the device for every slot, and sifted on the host."""

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases
from dllm_backend.algorithms.scores import Scores
from dllm_backend.batch import CanvasLogprobs
from dllm_backend.kernels.transfer import Indices
from dllm_backend.request import Generation, SlotLogprob

IMPOSSIBLE = -9999.0  # JSON has no infinity
# Of a slot: whether it was just written, where it moves to, and its entropy. Ids follow, and then
# as many values.
SLOT_FIELDS = 3


def report_logprobs(
    scores: Scores, before: Canvases, after: Canvases, alternatives: int, listed: Tensor
) -> Tensor:
    """A Report's `logprobs`, by the slots before the step. listed: [rows of logits, count]."""
    tokens, is_open, moved_to = after.tokens, after.open, after.moved_to
    if moved_to is None:
        moved_to = before.slot_numbers().expand_as(tokens)
    else:
        place = moved_to.clamp(max=tokens.shape[1] - 1)  # the host ignores those that are gone
        tokens, is_open = tokens.gather(1, place), is_open.gather(1, place)
    written = (before.open & ~is_open) | (before.tokens != tokens)
    best = scores.logits.topk(alternatives).indices
    ids = torch.cat([scores.gather(tokens)[:, None], best, listed], 1)
    values = (scores.logits.gather(1, ids) - scores.log_total[:, None]).clamp_(min=IMPOSSIBLE)
    figures = scores.spread(torch.cat([ids, values.double().view(torch.long)], 1))
    entropy = scores.entropy.double().view(torch.long)
    return torch.cat([torch.stack([written, moved_to, entropy], 2), figures], 2).flatten(1)


def read_logprobs(
    by_slot: Indices, step: int, alternatives: int, generation: Generation
) -> CanvasLogprobs:
    """For each slot just written. A first pass covers the slots that were given, too."""
    entries, count = {}, (by_slot.shape[1] - SLOT_FIELDS) // 2
    entropies = by_slot[:, 2].view(np.float64).tolist()
    all_ids = by_slot[:, SLOT_FIELDS : SLOT_FIELDS + count]
    all_values = by_slot[:, SLOT_FIELDS + count :].view(np.float64)
    for slot, is_written in enumerate(by_slot[:, 0].tolist()):
        if not is_written and step > 1:
            continue
        own, *pairs = zip(all_ids[slot].tolist(), all_values[slot].tolist(), strict=True)
        if generation.logprob_token_ids:
            others = pairs[alternatives:][: len(generation.logprob_token_ids)]
        else:
            others = [pair for pair in pairs[: generation.logprobs] if pair[1] > IMPOSSIBLE]
        entries[slot] = SlotLogprob(*own, step * is_written, others, entropies[slot])
    return CanvasLogprobs(entries, by_slot[:, 1].tolist())
