"""`min_tokens`: no stop token may come before that many."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dllm_backend.kernels.transfer import Indices
from dllm_backend.logits_processors.base import LogitsProcessor, StepView, padded_ids
from dllm_backend.request import Generation


class MinTokens(LogitsProcessor):
    """Its columns are the first position that may hold a stop token, and then those tokens."""

    name = "min_tokens"
    restricts = True

    @classmethod
    def sizes_for(
        cls, parameters: Any, generation: Generation, prompt: Sequence[int], vocab_size: int
    ) -> tuple[int, ...] | None:
        stops = generation.stop_token_ids
        return (len(stops),) if stops and generation.min_tokens else None

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        self.num_columns = 1 + sizes[0]

    def join(
        self,
        slot: int,
        columns: Indices,
        parameters: Any,
        generation: Generation,
        prompt: list[int],
    ) -> None:
        columns[0] = len(prompt) + generation.min_tokens
        columns[1:] = padded_ids([*generation.stop_token_ids], len(columns) - 1)

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        is_early = step.slots.gather(step.positions < columns[:, :1])
        stops = step.slots.repeat(columns[:, 1:])
        logits.scatter_(
            1, stops, logits.gather(1, stops).masked_fill_(is_early[:, None], -torch.inf)
        )
