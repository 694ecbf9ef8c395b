"""Scoring a prompt is decoding it with the tokens given, so it shares the step and its graphs.

A canvas opens with the true tokens in open slots, and a slot's log-probability is reported by the
pass that closes it. These have no name, so no request can choose them.
"""

from collections.abc import Sequence

from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters
from dllm_backend.algorithms.scores import Scores, Vocabulary


class CausalScoring(Algorithm):
    """No row sees the token that it predicts, so one pass scores the canvas."""

    canvas_kind = "guesses"
    can_be_captured = True

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        return canvases.settle(canvases.open, canvases.tokens)

    def max_steps(self, open_slots: int) -> int:
        return 1

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int]:
        return [0] * count


class MaskedScoring(Algorithm):
    """A token is scored with itself and all later ones masked. A pass then unmasks it."""

    can_be_captured = True

    def feed(self, canvases: Canvases, noise_keys: Tensor, vocabulary: Vocabulary) -> Tensor:
        assert vocabulary.mask_token_id is not None
        return canvases.tokens.masked_fill(canvases.open, vocabulary.mask_token_id)

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        return canvases.settle(canvases.open.cumsum(1) == 1, canvases.tokens)
