"""A plugin whose state starts from its parameter."""

import torch

from dllm_backend.plugin import Algorithm


class Counting(Algorithm):
    name = "counting"

    start: int = 0

    def initial_state(self, width, vocabulary):
        return {"next": torch.tensor([10 + self.start])}

    def step(self, canvases, scores, parameters):
        token = canvases.state["next"]
        canvases.state["next"] = token + 1
        return canvases.settle(canvases.open.cumsum(1) == 1, token)
