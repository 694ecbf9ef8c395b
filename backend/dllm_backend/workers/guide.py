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
from dllm_backend.batch import Canvas, CanvasSpec
from dllm_backend.kernels.transfer import Indices, to_device


class Guide:
    """For one pass over a group of canvases. It reads them back to the host."""

    def __init__(self, specs: list[CanvasSpec], known: list[Canvas], device: torch.device) -> None:
        self._grammars = [spec.sample.grammar for spec in specs if spec.sample.grammar]
        self._stops = [spec.generation.stop_token_ids for spec in specs]
        self._first = [sum(spec.pinned) for spec in specs]  # after the prompt's tail
        self._next = np.array([canvas.open.index(True) for canvas in known])
        self._known = known
        self._next_slot = to_device(self._next[:, None], device)

    def restrict(self, logits: Tensor, scored: Indices) -> None:
        width, vocab_size = len(self._known[0].tokens), logits.shape[1]
        masks = [
            np.frombuffer(grammar.allowed_after(canvas.tokens[first:slot]), np.uint8)
            for grammar, canvas, first, slot in zip(
                self._grammars, self._known, self._first, self._next, strict=True
            )
        ]
        barred = np.unpackbits(~np.stack(masks), 1, vocab_size, "little").view(bool)
        host_rows = np.searchsorted(scored, np.arange(len(masks)) * width + self._next)
        rows = to_device(host_rows, logits.device)
        logits[rows] = logits[rows].masked_fill_(to_device(barred, logits.device), -torch.inf)

    def protect(self, canvases: Canvases) -> Canvases:
        accepted = canvases.slot_numbers() < self._next_slot
        return replace(canvases, pinned=canvases.pinned | accepted)

    def check(self, after: Canvases, proposal: Tensor, mask_token_id: int | None) -> Canvases:
        """For canvases that must be filled to their end."""
        after = after.write(after.slot_numbers() == self._next_slot, proposal)
        tokens, is_open = after.tokens.cpu().numpy().copy(), after.open.cpu().numpy().copy()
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

    def cut(self, after: Canvases) -> Canvases:
        """For canvases of guesses, which end where the first wrong one is."""
        accepted = [self._accepted(row, own) for row, own in enumerate(after.tokens.tolist())]
        limit = to_device(np.array(accepted)[:, None], after.final.device)
        return replace(after, final=after.final.minimum(limit))

    def _accepted(self, row: int, tokens: list[int]) -> int:
        first = self._first[row]
        return max(first + self._grammars[row].accepts(tokens[first:]), self._next[row] + 1)
