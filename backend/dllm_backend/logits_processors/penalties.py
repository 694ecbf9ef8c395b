"""The repetition, frequency and presence penalties. They touch only the tokens concerned."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView, StepView, padded_ids
from dllm_backend.validation import Fields, Number

MIN_HISTORY = 256
# A token weighs this for each time that it is in the answer, and 1 more if it is in the prompt.
ANSWER_WEIGHT = 2
# The columns: three penalties, the position where the history ends, the slot, and the stop tokens.
AMOUNTS, END, SLOT, STOPS = slice(0, 3), slice(3, 4), 4, slice(5, None)


class Penalties(LogitsProcessor):
    """A sequence's history is its distinct tokens, with their weights.

    They may be thousands, so they stay on the device, and a step uploads only those that changed.
    """

    name = "penalties"

    class Parameters(Fields):
        repetition_penalty: Number = Field(1, ge=0.01, le=100)
        frequency_penalty: Number = Field(0, ge=-2, le=2)
        presence_penalty: Number = Field(0, ge=-2, le=2)

    @classmethod
    def sizes_for(cls, request: RequestView, vocab_size: int) -> tuple[int, ...] | None:
        if _amounts(request.parameters) == (1, 0, 0):
            return None
        longest = len(_counted(request)) + request.generation.max_tokens
        return min(max(MIN_HISTORY, longest), vocab_size), len(request.generation.stop_token_ids)

    @classmethod
    def bytes_per_sequence(cls, sizes: tuple[int, ...]) -> int:
        return 8 * sizes[0]

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        length, stops = sizes
        self.num_columns = STOPS.start + stops
        # Tokens, and then weights. A weight of 0 makes a token count for nothing.
        self._histories = torch.zeros(max_sequences, 2, length, dtype=torch.int32, device=device)
        self._weights: dict[int, Counter[int]] = {}  # by slot, as is the next
        self._uploaded: dict[int, Indices] = {}  # the start of what the device has

    def join(self, slot: int, columns: Indices, request: RequestView) -> None:
        columns[AMOUNTS].view(np.float64)[:] = _amounts(request.parameters)
        columns[END] = len(request.prompt)
        columns[SLOT] = slot
        columns[STOPS] = padded_ids([*request.generation.stop_token_ids], len(columns[STOPS]))
        self._weights[slot] = Counter(_counted(request))

    def follow(self, slot: int, columns: Indices, new_tokens: Sequence[int]) -> None:
        weights = self._weights[slot]
        weights.update(list(new_tokens) * ANSWER_WEIGHT)
        columns[END] += len(new_tokens)
        new = np.stack([np.fromiter(part, np.int64) for part in (weights, weights.values())])
        old = self._uploaded.get(slot, new[:, :0])  # perhaps of the slot's last sequence
        length = max(new.shape[1], old.shape[1])
        wanted, held = (np.pad(x, [(0, 0), (0, length - x.shape[1])]) for x in (new, old))
        (places,) = (wanted != held).any(0).nonzero()
        changes = to_device(np.vstack([places, wanted[:, places]]), self._histories.device)
        self._histories[slot].index_copy_(1, changes[0], changes[1:].int())
        self._uploaded[slot] = new

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        """What counts for a slot is the history, and the recent tokens to its left."""
        slots = step.slots
        tokens, positions, are_written = step.recent_tokens()
        histories = self._histories.index_select(0, columns[:, SLOT])
        known_ids, known_weights = histories.long().unbind(1)
        is_no_stop = (tokens[..., None] != columns[:, None, STOPS]).all(2)
        is_new = slots.repeat(are_written & is_no_stop & (positions >= columns[:, END]))
        is_left = slots.repeat(positions) < slots.gather(step.positions)[:, None]
        ids = slots.repeat(torch.cat([known_ids, tokens.clamp(min=0)], 1))
        weights = torch.cat([slots.repeat(known_weights), ANSWER_WEIGHT * (is_new & is_left)], 1)

        # A token may be listed twice, so its weights are summed, in the place of its own logit.
        values = logits.gather(1, ids)
        totals = logits.scatter_(1, ids, 0.0).scatter_add_(1, ids, weights.float()).gather(1, ids)
        counts = (totals / ANSWER_WEIGHT).floor_()
        amounts = slots.repeat(columns[:, AMOUNTS].view(torch.float64).float())
        repetition, frequency, presence = amounts.chunk(3, 1)
        damped = torch.where(values > 0, values / repetition, values * repetition)
        values = damped.where(totals > 0, values) - frequency * counts - presence * (counts > 0)
        logits.scatter_(1, ids, values)


def _amounts(parameters: Penalties.Parameters) -> tuple[float, float, float]:
    return parameters.repetition_penalty, parameters.frequency_penalty, parameters.presence_penalty


def _counted(request: RequestView) -> set[int]:
    """Only the repetition penalty counts the prompt."""
    return set(request.prompt) if request.parameters.repetition_penalty != 1 else set()
