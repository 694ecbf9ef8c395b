"""`diffusion_constrained`: only the listed tokens may be written."""

import torch
from torch import Tensor

from dllm_backend.kernels.transfer import Indices
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView, StepView, padded_ids


class AllowedTokens(LogitsProcessor):
    name = "allowed_tokens"
    restricts = True

    @classmethod
    def sizes_for(cls, request: RequestView, vocab_size: int) -> tuple[int, ...] | None:
        allowed = request.generation.allowed_token_ids
        return (len(allowed),) if allowed else None

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        (self.num_columns,) = sizes

    def join(self, slot: int, columns: Indices, request: RequestView) -> None:
        columns[:] = padded_ids(request.generation.allowed_token_ids, len(columns))

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        ids = step.slots.repeat(columns)
        kept = logits.gather(1, ids)
        logits.fill_(-torch.inf).scatter_(1, ids, kept)
