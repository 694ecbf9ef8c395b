"""For ordinary causal models: guess a canvas, check it in one pass, keep what agrees.

A slot's token depends only on the tokens before it and on noise that is fixed by its position.
So the guesses change the number of passes, never the answer.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from dllm_backend.algorithms.base import Algorithm, Canvases, CanvasKind, Parameters
from dllm_backend.algorithms.scores import Scores

LOOKBACK = 1024


class Jacobi(Algorithm):
    name = "jacobi"
    can_be_captured = True
    canvas_kind: ClassVar[CanvasKind] = "guesses"

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        tokens = scores.proposal.tokens.where(canvases.open, canvases.tokens)
        right_guesses = (tokens == canvases.tokens)[:, :-1].cumprod(1).sum(1, keepdim=True)
        # The slot after the last right guess had a right context too.
        return replace(canvases.write(canvases.open, tokens), final=right_guesses + 1)

    def max_steps(self, open_slots: int) -> int:
        return 1

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int] | None:
        """What followed the same words earlier in the text, or else the last rejected tail."""
        guesses = [*(_what_followed(list(tokens[-LOOKBACK:]), count) or leftover)][:count]
        return guesses + [tokens[-1]] * (count - len(guesses))

    @property
    def needs_host(self) -> bool:
        return True


def _what_followed(tokens: list[int], count: int) -> list[int]:
    repeats = [i for i, token in enumerate(tokens[:-1]) if token == tokens[-1]]
    if not repeats:
        return []
    best = max(repeats, key=lambda i: (tokens[max(0, i - 1)] == tokens[-2], i))
    period = tokens[best + 1 :]
    return [period[i % len(period)] for i in range(count)]
