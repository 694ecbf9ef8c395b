"""`logit_bias` and the three penalties. They touch only the logits of the tokens concerned."""

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.slots import ScoredSlots
from dllm_backend.batch import History
from dllm_backend.kernels.transfer import Indices
from dllm_backend.request import Generation

# A record's `history` holds the three penalties, the position where the history ends, the tokens,
# and then as many weights. A token weighs 2 for each time in the answer, and 1 if in the prompt.
HISTORY_FIELDS = 4
ANSWER_WEIGHT = 2


def write_bias(columns: Indices, generation: Generation) -> None:
    """The tokens, then their amounts. Padding adds 0 to token 0."""
    columns[:] = 0
    ids, amounts = columns.reshape(2, -1)[:, : len(generation.logit_bias)]
    ids[:], amounts.view(np.float64)[:] = zip(*generation.logit_bias, strict=True)


def add_bias(logits: Tensor, slots: ScoredSlots, columns: Tensor) -> None:
    ids, amounts = columns.chunk(2, 1)
    logits.scatter_add_(1, slots.repeat(ids), slots.repeat(amounts.view(torch.float64).float()))


def write_history(columns: Indices, generation: Generation, history: History) -> None:
    penalties = generation.penalties
    assert penalties
    columns[:] = 0
    columns[:3].view(np.float64)[:] = penalties.repetition, penalties.frequency, penalties.presence
    columns[3] = history.end
    ids, weights = columns[HISTORY_FIELDS:].reshape(2, -1)[:, : len(history.tokens)]
    ids[:], weights[:] = history.tokens, ANSWER_WEIGHT * history.counts + history.in_prompt


def penalize(
    logits: Tensor,
    slots: ScoredSlots,
    columns: Tensor,
    slot_positions: Tensor,
    tokens: Tensor,
    positions: Tensor,
    are_written: Tensor,
) -> None:
    """A slot's history is the host's, and those of `tokens` that are written to its left.

    slot_positions: [n, width]. The last three, [n, k], are slots that the host has not yet seen.
    """
    fields, history = columns.tensor_split([HISTORY_FIELDS], 1)
    known_ids, known_weights = history.chunk(2, 1)
    is_new = slots.repeat(are_written & (positions >= fields[:, 3:]))
    is_left = slots.repeat(positions) < slots.gather(slot_positions)[:, None]
    ids = slots.repeat(torch.cat([known_ids, tokens.clamp(min=0)], 1))
    weights = torch.cat([slots.repeat(known_weights), ANSWER_WEIGHT * (is_new & is_left)], 1)

    # A token may be listed twice, so its weights are summed, in the place of its own logit.
    values = logits.gather(1, ids)
    totals = logits.scatter_(1, ids, 0.0).scatter_add_(1, ids, weights.float()).gather(1, ids)
    counts = (totals / ANSWER_WEIGHT).floor_()
    figures = slots.repeat(fields[:, :3].view(torch.float64).float())
    repetition, frequency, presence = figures.chunk(3, 1)
    damped = torch.where(values > 0, values / repetition, values * repetition)
    values = damped.where(totals > 0, values) - frequency * counts - presence * (counts > 0)
    logits.scatter_(1, ids, values)
