"""Nemotron's algorithm: `low_confidence` with a lower threshold, compared by >= and not >."""

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, Probability
from dllm_backend.algorithms.scores import Scores


class FastDiffuser(Algorithm):
    name = "fast_diffuser"
    can_be_captured = True
    aliases = ("NemotronFastDiffuser",)

    threshold: Probability = 0.9

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        tokens, confidence = scores.proposal
        sure = confidence >= parameters["threshold"]
        return canvases.settle(sure | canvases.best_open(confidence), tokens)
