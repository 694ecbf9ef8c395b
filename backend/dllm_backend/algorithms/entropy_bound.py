"""Settle the most confident slots, as many as fit a bound on (total entropy - max entropy)."""

from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, ranks
from dllm_backend.algorithms.scores import Ranking, Scores
from dllm_backend.validation import Number


class EntropyBound(Algorithm):
    name = "entropy_bound"
    can_be_captured = True

    entropy_bound: Number = Field(0.1, ge=0, le=1e6)
    ranking: Ranking = "entropy"

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        certainty, bound = scores.certainty(self.ranking), parameters["entropy_bound"]
        chosen = within_bound(scores.entropy, certainty, canvases.open, bound)
        return canvases.settle(chosen, scores.proposal.tokens)


def within_bound(entropy: Tensor, certainty: Tensor, among: Tensor, bound: Tensor) -> Tensor:
    order, rank = ranks(certainty, among)
    ordered = entropy.gather(1, order)
    return (ordered.cumsum(1) - ordered.cummax(1).values <= bound).gather(1, rank) & among
