"""LLaDA2.1's algorithm: fill open slots by confidence, and edit filled ones in the same pass."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters, Probability
from dllm_backend.algorithms.scores import Scores, Vocabulary
from dllm_backend.validation import Integer, Number


class JointThreshold(Algorithm):
    name = "joint_threshold"
    can_be_captured = True
    edits = True

    threshold: Probability = 0.5
    edit_threshold: Probability = 0.0
    max_post_edit_steps: Integer = Field(16, ge=0, le=1024)
    penalty_lambda: Number = Field(0, ge=0, le=100)

    def initial_state(self, width: int, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return {"full_passes": torch.zeros(1, dtype=torch.long)}

    def max_steps(self, open_slots: int) -> int:
        return open_slots + self.max_post_edit_steps + 1

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        penalty = parameters["penalty_lambda"] * (canvases.slot_numbers() > 0)
        scores.lower(canvases.tokens.roll(1, 1), penalty)  # discourages repeating the last token
        tokens, confidence = scores.proposal
        full_passes = canvases.state["full_passes"] + canvases.is_full()
        sure = canvases.open & (confidence > parameters["threshold"])
        fill = sure | canvases.best_open(confidence)
        edit = ~(canvases.open | canvases.pinned) & (tokens != canvases.tokens)
        edit &= confidence > parameters["edit_threshold"]
        written = (fill | edit) & (full_passes <= parameters["max_post_edit_steps"])
        # It ends on a pass that writes nothing, and so that pass is the block's commit.
        canvases = canvases.write(written, tokens).finish(~written.any(1, keepdim=True))
        return replace(canvases, state={"full_passes": full_passes})
