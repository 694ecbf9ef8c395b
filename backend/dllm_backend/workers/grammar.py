"""Keeps canvases within their grammars, whatever the algorithm.

The slots before the first open one are always a run that the grammar accepts. That slot is
drawn from the tokens that may come next, so every pass makes progress. Later slots are guesses:
they serve as context, and the first that the grammar rejects opens again.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases
from dllm_backend.algorithms.scores import ScoredSlots
from dllm_backend.batch import Segment
from dllm_backend.kernels.transfer import to_device
from dllm_backend.workers.tables import CanvasTable


class GrammarCheck:
    """For one pass over a group of canvases. It reads them back to the host."""

    def __init__(self, table: CanvasTable, segments: list[Segment], canvases: Canvases) -> None:
        self._table = table
        self._grammars = [s.sample.grammar for s in segments if s.sample.grammar]
        self._stops = [s.generation.stop_token_ids for s in segments if s.generation]
        self._next_slot = canvases.open.byte().argmax(1, keepdim=True)
        first_slot = canvases.pinned.sum(1, keepdim=True)  # after the prompt's tail
        known = torch.cat([first_slot, self._next_slot, canvases.tokens], 1).cpu().numpy()
        self._first, self._next, self._tokens = known[:, 0], known[:, 1], known[:, 2:]

    def restrict(self, logits: Tensor, slots: ScoredSlots) -> None:
        masks = [
            np.frombuffer(grammar.allowed_after(tokens[first:slot].tolist()), np.uint8)
            for grammar, tokens, first, slot in zip(
                self._grammars, self._tokens, self._first, self._next, strict=True
            )
        ]
        barred = np.unpackbits(~np.stack(masks), 1, logits.shape[1], "little").view(bool)
        every_row = torch.arange(len(logits), device=logits.device)
        rows = slots.spread(every_row).gather(1, self._next_slot)[:, 0]
        logits[rows] = logits[rows].masked_fill_(to_device(barred, logits.device), -torch.inf)

    def protect(self, canvases: Canvases) -> Canvases:
        accepted = canvases.slot_numbers() < self._next_slot
        return replace(canvases, pinned=canvases.pinned | accepted)

    def check(self, after: Canvases, proposal: Tensor) -> Canvases:
        return self._reopen(after, proposal) if self._table.traits.denoises else self._cut(after)

    def _reopen(self, after: Canvases, proposal: Tensor) -> Canvases:
        """For canvases that must be filled to their end."""
        after = after.write(after.slot_numbers() == self._next_slot, proposal)
        tokens, is_open = after.tokens.cpu().numpy().copy(), after.open.cpu().numpy().copy()
        mask_token_id = self._table.vocabulary.mask_token_id
        for row, (own, own_open) in enumerate(zip(tokens, is_open, strict=True)):
            closed = int(np.argmax([*own_open, True]))
            accepted = self._accepted(row, own[:closed].tolist())
            if own[accepted - 1] in self._stops[row]:
                own[accepted:], own_open[accepted:] = own[accepted - 1], False
            elif accepted < closed:
                own_open[accepted] = True
                own[accepted] = own[accepted] if mask_token_id is None else mask_token_id
        device = after.tokens.device
        after = replace(after, tokens=to_device(tokens, device), open=to_device(is_open, device))
        return replace(after, final=after.is_full() * tokens.shape[1])

    def _cut(self, after: Canvases) -> Canvases:
        """For canvases of guesses, which end where the first wrong one is."""
        accepted = [self._accepted(row, own) for row, own in enumerate(after.tokens.tolist())]
        limit = to_device(np.array(accepted)[:, None], after.final.device)
        return replace(after, final=after.final.minimum(limit))

    def _accepted(self, row: int, tokens: list[int]) -> int:
        first = int(self._first[row])
        return max(first + self._grammars[row].accepts(tokens[first:]), int(self._next[row]) + 1)
