"""`min_tokens`: no stop token may come before that many."""

import torch
from torch import Tensor

from dllm_backend.kernels.transfer import Indices
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView, StepView, padded_ids


class MinTokens(LogitsProcessor):
    """Its columns are the first position that may hold a stop token, and then those tokens."""

    name = "min_tokens"
    restricts = True

    @classmethod
    def sizes_for(cls, request: RequestView, vocab_size: int) -> tuple[int, ...] | None:
        stops = request.generation.stop_token_ids
        return (len(stops),) if stops and request.generation.min_tokens else None

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        self.num_columns = 1 + sizes[0]

    def join(self, slot: int, columns: Indices, request: RequestView) -> None:
        columns[0] = len(request.prompt) + request.generation.min_tokens
        columns[1:] = padded_ids([*request.generation.stop_token_ids], len(columns) - 1)

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        is_early = step.slots.gather(step.positions < columns[:, :1])
        stops = step.slots.repeat(columns[:, 1:])
        barred = logits.gather(1, stops).masked_fill_(is_early[:, None], -torch.inf)
        logits.scatter_(1, stops, barred)
