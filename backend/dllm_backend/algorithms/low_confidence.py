"""Settle every open slot whose confidence is above a threshold, and always the most confident."""

from pydantic import Field

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, Probability
from dllm_backend.algorithms.scores import Proposal, Scores
from dllm_backend.validation import Integer


class LowConfidence(Algorithm):
    name = "low_confidence"
    can_be_captured = True

    threshold: Probability = 0.95
    sub_block_size: Integer = Field(0, ge=0, le=1024)

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        return settle_confident(canvases, scores.proposal, parameters)


def settle_confident(canvases: Canvases, proposal: Proposal, parameters: Parameters) -> Canvases:
    """A GPU has one kernel for this, which is checked against it."""
    tokens, confidence = proposal
    due = canvases.first_open_part(parameters["sub_block_size"])
    sure = due & (confidence > parameters["threshold"])
    return canvases.settle(sure | canvases.best_open(confidence, due), tokens)
