"""`diffusion_constrained`: only the listed tokens may be written."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dllm_backend.kernels.transfer import Indices
from dllm_backend.logits_processors.base import LogitsProcessor, StepView, padded_ids
from dllm_backend.request import Generation


class AllowedTokens(LogitsProcessor):
    name = "allowed_tokens"
    restricts = True

    @classmethod
    def sizes_for(
        cls, parameters: Any, generation: Generation, prompt: Sequence[int], vocab_size: int
    ) -> tuple[int, ...] | None:
        return (len(generation.allowed_token_ids),) if generation.allowed_token_ids else None

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        (self.num_columns,) = sizes

    def join(
        self,
        slot: int,
        columns: Indices,
        parameters: Any,
        generation: Generation,
        prompt: list[int],
    ) -> None:
        columns[:] = padded_ids(generation.allowed_token_ids, len(columns))

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        ids = step.slots.repeat(columns)
        kept = logits.gather(1, ids)
        logits.fill_(-torch.inf).scatter_(1, ids, kept)
