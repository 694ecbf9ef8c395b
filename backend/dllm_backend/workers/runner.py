"""The part of a worker that owns the weights and the KV pool. The rest is shared."""

import contextlib
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.linear import Precision
from dllm_backend.models.network import ImageRows
from dllm_backend.settings import Settings


@dataclass(frozen=True, slots=True)
class ModelInput:
    """The inputs of a pass that canvases write on the device."""

    tokens: Tensor  # [rows]
    in_canvas: Tensor | None = None  # bool [rows, 1]
    conditioning: Tensor | None = None  # [rows, hidden]
    key_ranges: tuple[Tensor, Tensor] | None = None  # `visible_until` and `window_end` of Rows
    images: ImageRows = ()

    @classmethod
    def around(cls, tokens: Tensor, vocabulary: Vocabulary) -> "ModelInput":
        if not vocabulary.soft_embed:
            return cls(tokens)
        in_canvas = tokens.new_zeros(len(tokens), 1, dtype=torch.bool)
        shape = len(tokens), vocabulary.hidden_size
        return cls(tokens, in_canvas, tokens.new_zeros(shape, dtype=torch.float32))


class Runner(Protocol):
    device: torch.device
    capacity: Capacity
    vocabulary: Vocabulary

    def run(self, rows: Rows, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, Tensor | None]:
        """float32 logits for the scored rows, and every row's final hidden state if it has them."""


def report_death(death: Future[str], cause: str) -> None:
    with contextlib.suppress(InvalidStateError):  # the first cause stands
        death.set_result(cause)


def choose_precision(settings: Settings) -> Precision:
    name = settings.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        device, automatic = torch.device("cpu"), "float32"
    else:
        device, automatic = torch.device("cuda", int(name.partition(":")[2] or 0)), "bfloat16"
        if device.index >= (count := torch.cuda.device_count()):
            raise StartupError(f"setting device is {name!r}, but torch finds {count} CUDA devices")
    dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    return Precision(device, dtype, settings.quantization)
