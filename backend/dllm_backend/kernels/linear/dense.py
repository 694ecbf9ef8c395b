"""Weights that are held in the type that the model computes in."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.base import Linear


class DenseLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.addmm_(x, self._weight.T)
        if self._bias is not None:
            residual.add_(self._bias)


class Float32Head(Linear):
    """16-bit weights and inputs, and float32 outputs."""

    def __init__(self, weight: Tensor) -> None:
        self._columns = weight.T

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return (x @ self._columns).float()
        return torch.mm(x, self._columns, out_dtype=torch.float32)
