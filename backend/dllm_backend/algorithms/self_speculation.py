"""Nemotron's lossless mode: draft a canvas in one bidirectional pass, and verify it as `jacobi`."""

from collections.abc import Sequence
from dataclasses import replace

from dllm_backend.algorithms.base import Canvases, Parameters
from dllm_backend.algorithms.jacobi import Jacobi
from dllm_backend.algorithms.scores import Scores


class SelfSpeculation(Jacobi):
    name = "self_speculation"
    can_be_captured = True
    canvas_kind = "speculation"

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        checked, is_draft = super().step(canvases, scores, parameters), canvases.step == 0
        return replace(checked, open=canvases.open & is_draft, final=checked.final * ~is_draft)

    def max_steps(self, open_slots: int) -> int:
        return 2

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> None:
        return None
