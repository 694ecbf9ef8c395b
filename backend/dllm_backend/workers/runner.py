"""The part of a worker that owns the weights and the KV pool. The rest is shared."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.kernels.collectives import ALONE, Ranks
from dllm_backend.kernels.sampling import NoiseKeys, Sampler
from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Precision, Target
from dllm_backend.kernels.tempering import Tempering
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import ModelInput
from dllm_backend.settings import Settings

ROOMY_SHARE = 0.25  # of a card. Beside a checkpoint this small, a kernel may keep its own copy.


class Runner(Protocol):
    device: torch.device
    capacity: Capacity
    vocabulary: Vocabulary
    kernels: Kernels
    pool: list[Tensor]  # the keys and values of each layer, if they are in our layout

    def run(self, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, Tensor | None]:
        """float32 logits for the scored rows, and every row's final hidden state if it has them."""


def make_kernels(
    checkpoint: Checkpoint,
    settings: Settings,
    precision: Precision,
    limits: Capacity,
    ranks: Ranks = ALONE,
) -> Kernels:
    # By the whole card and not by what is free, so that every start makes the same choices.
    has_room = precision.device.type != "cuda" or (
        checkpoint.weight_files().nbytes / ranks.size
        <= ROOMY_SHARE * torch.cuda.get_device_properties(precision.device).total_memory
    )
    target = Target(
        precision.device,
        precision.dtype,
        precision.quantization,
        max_rows=limits.max_batch_tokens,
        page_size=limits.page_size,
        may_copy_weights=has_room,
        ranks=ranks,
    )
    return Kernels(target, settings.kernels)


def make_vocabulary(
    info: ModelInfo, kernels: Kernels, soft_embed: Callable[[Tensor], Tensor] | None = None
) -> Vocabulary:
    size, hidden_size = info.config.vocab_size, info.config.hidden_size
    sample, noise_keys = Sampler(kernels, size), NoiseKeys(kernels)
    vocabulary = Vocabulary(size, info.mask_token_id, soft_embed, hidden_size, sample, noise_keys)
    return replace(vocabulary, temper=Tempering(kernels, size)) if soft_embed else vocabulary
