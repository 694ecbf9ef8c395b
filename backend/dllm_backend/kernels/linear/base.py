"""A linear layer is a matmul and its neighbours: a norm before, and a gate or a residual after."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.quantized import Matrix, copy_rows, dequantize, tensors_of
from dllm_backend.kernels.operation import Candidate
from dllm_backend.kernels.rowwise import Gate, RmsNorm

# Weights that are converted at once: on a CPU they then stay in the cache for their matmul.
CPU_PIECE, GPU_PIECE = 1 << 19, 1 << 24


class Projection(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        """[rows, in] -> [rows, out]. A layer that adds returns `residual`, changed in place."""


@dataclass(frozen=True, slots=True)
class Neighbours:
    norm: RmsNorm | None = None
    gate: Gate | None = None  # the first half of the outputs are its gates
    adds: bool = False  # to a residual


class Matmul(ABC):
    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], with the bias."""

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.add_(self(x))

    def load(self, first: int, rows: Matrix) -> None:  # noqa: B027
        """Replaces rows of the weights, if it keeps them in any form of its own."""

    def tensors(self) -> list[Tensor]:
        """Those that hold its weights on a GPU."""
        return []


@dataclass(frozen=True, slots=True)
class Unfused:
    """A matmul, with a kernel for each of its neighbours."""

    matmul: Matmul
    neighbours: Neighbours

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        norm, gate = self.neighbours.norm, self.neighbours.gate
        if norm:
            x = norm(x)
        if residual is not None:
            self.matmul.add_to(residual, x)
            return residual
        return gate(self.matmul(x)) if gate else self.matmul(x)

    def load(self, first: int, rows: Matrix) -> None:
        self.matmul.load(first, rows)

    def tensors(self) -> list[Tensor]:
        return self.matmul.tensors()


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """What a candidate is built from."""

    weight: Matrix  # [out, in]
    bias: Tensor | None
    neighbours: Neighbours
    out_dtype: torch.dtype  # a head's is float32, whatever its inputs are
    is_expert: bool = False  # on a CPU, where one call runs the C kernels of a whole layer's

    def unfused(
        self, name: str, build: Callable[[], Matmul], tolerance: float = 0.0
    ) -> Candidate[Projection]:
        return Candidate(name, lambda: Unfused(build(), self.neighbours), tolerance)


class InFloat32(Matmul):
    """Gives a head's 16-bit inputs to a matmul that computes in float32."""

    def __init__(self, inner: Matmul) -> None:
        self.inner = inner

    def __call__(self, x: Tensor) -> Tensor:
        return self.inner(x.float())

    def load(self, first: int, rows: Matrix) -> None:
        self.inner.load(first, rows)


class PlainMatmul(Matmul):
    """torch's public operators, for any format and any device, with no compiler.

    It computes in its input's type. Weights of another are converted at each call, in pieces, so
    that they take no more memory than with any other kernel.
    """

    def __init__(self, weight: Matrix, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._weight
        bias = None if self._bias is None else self._bias.to(x.dtype)
        if isinstance(weight, Tensor) and weight.dtype == x.dtype:
            return F.linear(x, weight, bias)
        step = max(1, (CPU_PIECE if x.is_cpu else GPU_PIECE) // weight.shape[1])
        # Made first: small results between the pieces would keep malloc from reusing their memory.
        out = x.new_empty(len(x), len(weight))
        for first in range(0, len(weight), step):
            piece = dequantize(weight[first : first + step]).to(x.dtype)
            out[:, first : first + step] = F.linear(x, piece)
        return out if bias is None else out.add_(bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if isinstance(self._weight, Tensor) and self._weight.dtype == x.dtype:
            residual.addmm_(x, self._weight.T)
            if self._bias is not None:
                residual.add_(self._bias)
        else:
            super().add_to(residual, x)

    def load(self, first: int, rows: Matrix) -> None:
        copy_rows(self._weight, first, rows)

    def tensors(self) -> list[Tensor]:
        return tensors_of(self._weight)
