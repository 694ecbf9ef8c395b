"""A linear layer is a matmul and its neighbours: a norm before, and a gate or a residual after."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.operation import Candidate
from dllm_backend.kernels.rowwise import RmsNorm, SiluGate


class Projection(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        """[rows, in] -> [rows, out]. A layer that adds returns `residual`, changed in place."""


@dataclass(frozen=True, slots=True)
class Neighbours:
    norm: RmsNorm | None = None
    gate: SiluGate | None = None  # the first half of the outputs are its gates
    adds: bool = False  # to a residual


class Matmul(ABC):
    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in] -> [rows, out], with the bias."""

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.add_(self(x))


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


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """What a candidate is built from."""

    weight: Matrix  # [out, in]
    bias: Tensor | None
    neighbours: Neighbours
    out_dtype: torch.dtype  # a head's is float32, whatever its inputs are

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
