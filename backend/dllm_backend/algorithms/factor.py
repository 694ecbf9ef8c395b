"""Fast-dLLM: settle the n most confident slots, for the largest n with (n + 1)(1 - p_n) <= f."""

from pydantic import Field

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, ranks
from dllm_backend.algorithms.scores import Scores
from dllm_backend.validation import Integer, Number


class Factor(Algorithm):
    name = "factor"
    can_be_captured = True

    factor: Number = Field(1.0, ge=0, le=2048)
    sub_block_size: Integer = Field(0, ge=0, le=1024)

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        tokens, confidence = scores.proposal
        due = canvases.first_open_part(parameters["sub_block_size"])
        _, rank = ranks(confidence, due)
        # The left side grows with the rank, so the slots that pass are the most confident.
        passes = (rank + 2) * (1 - confidence) <= parameters["factor"]
        return canvases.settle(due & (passes | (rank == 0)), tokens)
