"""Settle every open slot that is sure enough, and always the surest one."""

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, Probability
from dllm_backend.algorithms.scores import Scores


class LowConfidence(Algorithm):
    name = "low_confidence"

    threshold: Probability = 0.95

    @classmethod
    def step(cls, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        tokens, confidence = scores.proposal
        sure = canvases.open & (confidence > parameters["threshold"])
        canvases = canvases.write(sure | canvases.best_open(confidence), tokens)
        return canvases.finish(canvases.is_full())
