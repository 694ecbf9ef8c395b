"""`logit_bias` and the three penalties. They touch only the logits of the tokens concerned."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.slots import ScoredSlots
from dllm_backend.batch import History
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.request import Generation

# A record's `history` holds the three penalties, the position where the history ends, and its seat.
HISTORY_FIELDS = 5
# A token weighs this for each time in the answer, and 1 more if it is in the prompt.
ANSWER_WEIGHT = 2


def write_bias(columns: Indices, generation: Generation) -> None:
    """The tokens, then their amounts. Padding adds 0 to token 0."""
    columns[:] = 0
    ids, amounts = columns.reshape(2, -1)[:, : len(generation.logit_bias)]
    ids[:], amounts.view(np.float64)[:] = zip(*generation.logit_bias, strict=True)


def add_bias(logits: Tensor, slots: ScoredSlots, columns: Tensor) -> None:
    ids, amounts = columns.chunk(2, 1)
    logits.scatter_add_(1, slots.repeat(ids), slots.repeat(amounts.view(torch.float64).float()))


class Histories:
    """The tokens that count for each seat's penalties, with their weights. They may be thousands,
    so they stay on the device, and a step uploads only those that have changed.
    """

    def __init__(self, seats: int, length: int, device: torch.device) -> None:
        # [seats, 2, length]: tokens, then weights. A weight of 0 makes a token count for nothing.
        self.values = torch.zeros(seats, 2, length, dtype=torch.int32, device=device)
        self._written: dict[int, Indices] = {}  # by seat: the start of what the device has

    def write(self, seat: int, columns: Indices, generation: Generation, history: History) -> None:
        """`columns` is that part of the seat's record."""
        penalties = generation.penalties
        assert penalties
        figures = penalties.repetition, penalties.frequency, penalties.presence
        columns[:3].view(np.float64)[:], columns[3:] = figures, (history.end, seat)

        new = np.stack([history.tokens, ANSWER_WEIGHT * history.counts + history.in_prompt])
        old = self._written.get(seat, new[:, :0])  # perhaps of the seat's last sequence
        length = max(new.shape[1], old.shape[1])
        wanted, held = (np.pad(x, [(0, 0), (0, length - x.shape[1])]) for x in (new, old))
        (places,) = (wanted != held).any(0).nonzero()
        changes = to_device(np.vstack([places, wanted[:, places]]), self.values.device)
        self.values[seat].index_copy_(1, changes[0], changes[1:].int())
        self._written[seat] = new


class UnseenSlots(NamedTuple):
    """Slots that the host has not yet seen, and so are in no history. Each is [n, k]."""

    tokens: Tensor
    positions: Tensor
    are_written: Tensor


def penalize(
    logits: Tensor,
    slots: ScoredSlots,
    fields: Tensor,  # [n, HISTORY_FIELDS]
    histories: Histories,
    slot_positions: Tensor,  # [n, width]
    unseen: UnseenSlots,
) -> None:
    """A slot's history is the host's, and the unseen slots that are written to its left."""
    tokens, positions, are_written = unseen
    known_ids, known_weights = histories.values.index_select(0, fields[:, 4]).long().unbind(1)
    is_new = slots.repeat(are_written & (positions >= fields[:, 3:4]))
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
