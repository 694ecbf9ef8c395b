"""`logit_bias`: adds an amount to the logits of some tokens."""

from typing import Annotated

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from dllm_backend.kernels.transfer import Indices
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView, StepView
from dllm_backend.validation import Fields, Integer, Number, checked_ids, from_json
from dllm_client.protocol import limits


def _few_entries(bias: object) -> object:
    """pydantic would count a mapping's entries only after reading them all."""
    if isinstance(bias, dict) and len(bias) > limits.BIASED_TOKENS:
        raise ValueError(f"it may have at most {limits.BIASED_TOKENS} entries")
    return bias


class LogitBias(LogitsProcessor):
    """Its columns are the tokens, and then their amounts. Padding adds 0 to token 0."""

    name = "logit_bias"

    class Parameters(Fields):
        logit_bias: Annotated[
            dict[Annotated[Integer, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]],
            BeforeValidator(_few_entries),
            BeforeValidator(from_json),
        ] = {}

    @classmethod
    def sizes_for(cls, request: RequestView, vocab_size: int) -> tuple[int, ...] | None:
        ids = checked_ids(list(request.parameters.logit_bias), vocab_size, "logit_bias")
        return (len(ids),) if ids else None

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        self.num_columns = 2 * sizes[0]

    def join(self, slot: int, columns: Indices, request: RequestView) -> None:
        columns[:] = 0
        ids, amounts = columns.reshape(2, -1)[:, : len(request.parameters.logit_bias)]
        ids[:] = list(request.parameters.logit_bias)
        amounts.view(np.float64)[:] = list(request.parameters.logit_bias.values())

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        ids, amounts = columns.chunk(2, 1)
        amounts = amounts.view(torch.float64).float()
        logits.scatter_add_(1, step.slots.repeat(ids), step.slots.repeat(amounts))
