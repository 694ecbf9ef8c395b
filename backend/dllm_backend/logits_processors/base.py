"""What a logits processor is. It declares its parameters, and owns its columns of a record."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dllm_backend.algorithms.scores import ScoredSlots
from dllm_backend.kernels.transfer import Indices
from dllm_backend.request import Generation
from dllm_backend.validation import Fields


class RequestView(NamedTuple):
    parameters: Any  # the processor's own
    generation: Generation
    prompt: list[int]


class RecentTokens(NamedTuple):
    """Slots that the host may not have seen yet. Each is [n, k]."""

    tokens: Tensor
    positions: Tensor
    are_written: Tensor


class StepView(NamedTuple):
    """What a processor may know of the n canvases in a step."""

    slots: ScoredSlots  # which of them the rows of the logits belong to
    positions: Tensor  # [n, width]
    recent_tokens: Callable[[], RecentTokens]


class LogitsProcessor:
    """An instance serves one canvas table. Requests that don't use it have tables without it.

    Those that restrict run first, and then the others. Within each kind they run by name.
    """

    name: ClassVar[str]
    Parameters: ClassVar[type[Fields]] = Fields  # the sampling parameters that it adds
    # It bars tokens, and log-probabilities show that. Otherwise they stay the model's own.
    restricts: ClassVar[bool] = False

    num_columns: int  # of each record

    @classmethod
    def sizes_for(cls, request: RequestView, vocab_size: int) -> tuple[int, ...] | None:
        """What its tensors must hold for a request, or None if the request does not use it."""
        raise NotImplementedError

    @classmethod
    def bytes_per_sequence(cls, sizes: tuple[int, ...]) -> int:
        """That it keeps on the device."""
        return 0

    def __init__(self, sizes: tuple[int, ...], max_sequences: int, device: torch.device) -> None:
        """`sizes` are rounded up to powers of two, so that more requests share a table."""
        raise NotImplementedError

    def join(self, slot: int, columns: Indices, request: RequestView) -> None:
        """Writes its columns for a sequence that takes this slot of the table."""
        raise NotImplementedError

    def follow(self, slot: int, columns: Indices, new_tokens: Sequence[int]) -> None:
        """Hears of the answer's tokens, a finished block at a time."""

    def apply(self, logits: Tensor, columns: Tensor, step: StepView) -> None:
        """Changes [rows, vocab] in place, with fixed shapes and no readback. columns: [n, ...]."""
        raise NotImplementedError


def padded_ids(ids: Sequence[int], length: int) -> list[int]:
    """It repeats the first, which changes no set."""
    return [*ids, *list(ids[:1]) * length][:length]
