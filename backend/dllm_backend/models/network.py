"""What a worker needs from a network, and what it gives it. Activations have no batch axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.attention.context import KVContext
from dllm_backend.kernels.attention.layer import Heads

ImageRows = Sequence[tuple[int, Tensor]]  # a row of the pass, and [count, hidden] from there on


@dataclass(frozen=True, slots=True)
class ModelInput:
    """One pass's inputs. Canvases write their rows of these on the device."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    context: KVContext
    images: ImageRows = ()
    # Only for networks with `soft_embed`:
    in_canvas: Tensor | None = None  # bool [rows, 1]
    conditioning: Tensor | None = None  # [rows, hidden]
    adapter_slots: Tensor | None = None  # [rows]; 0 is the base model. None if all have that.

    def with_images(self, embeddings: Tensor) -> Tensor:
        for row, values in self.images:
            embeddings[row : row + len(values)] = values
        return embeddings


def conditioning_inputs(tokens: Tensor, size: int) -> tuple[Tensor, ...]:
    """A blank `in_canvas` and `conditioning` for these rows, or neither if `size` is 0."""
    if not size:
        return ()
    in_canvas = tokens.new_zeros(len(tokens), 1, dtype=torch.bool)
    return in_canvas, tokens.new_zeros(len(tokens), size, dtype=torch.float32)


class CachedLayer(NamedTuple):
    kv_heads: int
    size: int
    window: int = 0


class Sizes(NamedTuple):
    """A network's counts of weights, as its config tells them."""

    matrices: int  # of the layers, which can be quantized, and which ranks divide
    others: int  # such as norms and routers, which are held in the type of the activations
    is_tied: bool | None  # None if its embedding and head count among the others
    layers: Sequence[CachedLayer] = ()
    has_soft_embedding: bool = False
    adapted: int = 0  # the inputs and outputs of all layers that take an adapter


class Network:
    heads: Sequence[Heads] = ()  # of each layer that keeps keys and values
    soft_embed: Callable[[Tensor], Tensor] | None = None
    head: Callable[[Tensor], Tensor]  # [rows, hidden] -> [rows, vocab]

    def __call__(self, inputs: ModelInput) -> Tensor:
        """The final hidden states, [rows, hidden]."""
        raise NotImplementedError

    def rows_in_layers(self, inputs: ModelInput) -> Tensor | None:
        """If its layers see other rows than the pass's: for each, a row of the same sequence."""
        return None
