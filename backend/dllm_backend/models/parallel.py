"""Layers of which each rank holds a slice, made to look whole. Without ranks they stay as given."""

from collections.abc import Callable

import torch
from torch import Tensor

from dllm_backend.kernels.collectives import Ranks
from dllm_backend.kernels.linear.base import Projection
from dllm_backend.models.slices import Section

Function = Callable[[Tensor], Tensor]


def summed(ranks: Ranks, layer: Projection) -> Projection:
    """For a layer whose inputs are divided."""

    def whole(x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        if residual is not None:
            ranks.keep_once_(residual)
        return ranks.sum_(layer(x, residual))

    return whole if ranks.size > 1 else layer


def whole_lookup(ranks: Ranks, vocab: Section, lookup: Function, dtype: torch.dtype) -> Function:
    own = vocab.of_rank(ranks.rank, ranks.size)

    def whole(tokens: Tensor) -> Tensor:
        nearest = tokens.clamp(own.start, own.stop - 1)
        rows = lookup(nearest - own.start).to(dtype)
        return ranks.sum_(rows.masked_fill_((nearest != tokens)[:, None], 0))

    return whole if ranks.size > 1 else lookup


def whole_head(ranks: Ranks, vocab: Section, head: Projection) -> Function:
    """Only rank 0 gets all the logits."""
    sizes = [len(vocab.of_rank(rank, ranks.size)) for rank in range(ranks.size)]

    def whole(x: Tensor) -> Tensor:
        own = head(x)
        parts = [own]
        for rank in range(1, ranks.size):
            part = own if rank == ranks.rank else own.new_empty(len(x), sizes[rank])
            parts.append(ranks.broadcast_(part, rank))
        return own if ranks.rank else torch.cat(parts, 1)

    return whole if ranks.size > 1 else head


def whole_soft_embedding(ranks: Ranks, vocab: Section, mix: Function) -> Function:
    own = vocab.of_rank(ranks.rank, ranks.size)

    def whole(probabilities: Tensor) -> Tensor:
        return ranks.sum_(mix(probabilities[:, own.start : own.stop].contiguous()))

    return whole if ranks.size > 1 else mix
