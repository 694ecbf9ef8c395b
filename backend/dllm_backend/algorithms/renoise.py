"""DiffusionGemma's algorithm: sample every slot, keep the most certain, and renoise the rest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases, Parameters
from dllm_backend.algorithms.entropy_bound import within_bound
from dllm_backend.algorithms.scores import Scores, Vocabulary
from dllm_backend.kernels.sampling import random_tokens
from dllm_backend.request import Sampling
from dllm_backend.validation import Integer, Number

NOISE = -1  # in place of a token: the slot is fed a random one


class Renoise(Algorithm):
    """`tokens` holds the argmax, which is what is emitted. The model is fed `kept`."""

    name = "renoise"
    can_be_captured = True
    aliases = ("Gemma4Renoise",)
    canvas_kind = "noise"
    truncates: ClassVar[bool] = False

    steps: Integer = Field(48, ge=1, le=4096)
    t_min: Number = Field(0.4, ge=1e-3, le=100)
    t_max: Number = Field(0.8, ge=1e-3, le=100)
    entropy_bound: Number = Field(0.1, ge=0, le=1e6)
    confidence_threshold: Number = Field(0.005, ge=0, le=100)
    # The request's temperature. It scales the schedule only for sampling. If it scaled entropies
    # too, a low one would make every slot look certain at the first pass.
    temperature: Number = Field(1, gt=0, le=100)

    def adopt(self, sampling: Sampling) -> tuple["Renoise", Sampling]:
        scale = sampling.temperature or self.temperature
        update: dict[str, Any] = {"temperature": scale}
        if sampling.sampled_confidence:
            update = {"t_min": self.t_min * scale, "t_max": self.t_max * scale, "temperature": 1}
        limits = replace(sampling, temperature=0, sampled_confidence=False)
        if limits == Sampling():
            return self.model_copy(update=update), limits
        return TruncatedRenoise.model_construct(**dict(self) | update), limits

    def max_steps(self, open_slots: int) -> int:
        return self.steps

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int]:
        return [NOISE] * count

    def initial_state(self, width: int, vocabulary: Vocabulary) -> dict[str, Tensor]:
        return {
            "kept": torch.full([width], NOISE),
            "conditioning": torch.zeros(width, vocabulary.hidden_size),
        }

    def feed(self, canvases: Canvases, noise_keys: Tensor, vocabulary: Vocabulary) -> Tensor:
        tokens = canvases.state["kept"].where(canvases.open & (canvases.step > 0), canvases.tokens)
        return tokens.where(tokens != NOISE, random_tokens(noise_keys, vocabulary.size))

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        steps, t_min, is_open = parameters["steps"], parameters["t_min"], canvases.open
        steps_left = (steps - canvases.step).clamp(min=1)
        temperature = t_min + (parameters["t_max"] - t_min) * (steps_left / steps)
        draw_temperature = temperature * parameters["temperature"]
        logits = scores.truncated_logits() if self.truncates else scores.logits
        drawn, entropy, conditioning = scores.temper(logits, temperature, draw_temperature)
        entropy *= is_open
        keep = within_bound(entropy, -entropy, is_open, parameters["entropy_bound"])

        best = scores.proposal.tokens.where(is_open, canvases.tokens)
        is_stable = (best == canvases.tokens).all(1, keepdim=True) & (canvases.step > 0)
        is_sure = entropy.mean(1, keepdim=True) < parameters["confidence_threshold"]
        state = {
            "kept": drawn.where(keep, NOISE),
            "conditioning": conditioning * (is_open & ~canvases.pinned)[..., None],
        }
        done = (is_stable & is_sure) | (steps_left == 1)
        return replace(canvases, tokens=best, state=state).settle(done, best)


class TruncatedRenoise(Renoise):
    """With top_k, top_p or min_p. As in vLLM, the whole step sees only the tokens that they leave.

    It is a class of its own, so that other requests' steps don't pay for the search.
    """

    can_be_captured = True
    truncates = True
