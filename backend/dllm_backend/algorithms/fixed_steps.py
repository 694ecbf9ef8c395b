"""Spread a canvas over a set number of passes, most confident first, as LLaDA and Dream do."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, ranks
from dllm_backend.algorithms.scores import Ranking, Scores, Vocabulary
from dllm_backend.validation import Integer

LAST_TIME = 1e-3


class FixedSteps(Algorithm):
    name = "fixed_steps"
    can_be_captured = True

    steps: Integer = Field(0, ge=0, le=4096)  # 0 means one step per slot
    ranking: Ranking = "confidence"
    schedule: Literal["even", "linear_time"] = "even"

    def initial_state(self, width: int, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return {"taken": torch.zeros(1), "slots": torch.zeros(1)}

    def max_steps(self, open_slots: int) -> int:
        return self.steps or open_slots

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        left, taken = canvases.open.sum(1, keepdim=True), canvases.state["taken"]
        slots = canvases.state["slots"].maximum(left)
        steps = parameters["steps"].where(parameters["steps"] > 0, slots)
        if self.schedule == "even":
            count = (left / (steps - taken)).ceil()
        else:
            now, then = (1 - (1 - LAST_TIME) * n.double() / steps for n in (taken, taken + 1))
            count = torch.where(taken + 1 < steps, (left * (1 - then / now)).floor(), left)
        _, rank = ranks(scores.certainty(self.ranking), canvases.open)
        canvases = canvases.settle(rank < count, scores.proposal.tokens)
        return replace(canvases, state={"taken": taken + 1, "slots": slots})
