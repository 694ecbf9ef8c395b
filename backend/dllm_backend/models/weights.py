"""Hands a network its weights, each checked against the shape that the config gives it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear import ALONE, make_fused
from dllm_backend.kernels.linear.base import Neighbours, Projection
from dllm_backend.kernels.linear.quantized import Matrix, dequantize
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models.stored import MISMATCH, StoredTensors


class Weights:
    """Names are those of transformers' Llama. `renames` turns parts of them into a family's own."""

    def __init__(self, stored: StoredTensors, kernels: Kernels, renames: Mapping[str, str]) -> None:
        self.stored, self.folder = stored, stored.folder
        self.kernels, self.precision = kernels, kernels.target
        self._renames = renames

    def matrix(self, name: str, *shape: int) -> Matrix:
        """As it is stored, which may be quantized."""
        name = self._own_name(name)
        matrix = self.stored.take_matrix(name, shape[-1])
        if isinstance(matrix, Tensor) and not (matrix.is_floating_point() and matrix.itemsize > 1):
            raise StartupError(
                f"tensor {name} is {matrix.dtype}, but only the weight of a layer can be "
                "quantized, and config.json must then have a quantization_config"
            )
        if matrix.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {list(matrix.shape)}, not the config's {list(shape)}; "
                + MISMATCH
            )
        return matrix

    def read(self, name: str, *shape: int) -> Tensor:
        """In its stored type, or in float32 if it is quantized."""
        return dequantize(self.matrix(name, *shape))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.read(name, *shape).to(self.precision.device, self.precision.dtype)

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        neighbours: Neighbours = ALONE,
    ) -> Projection:
        """One linear layer for several stored ones, given by name with their output sizes."""
        weights = [self.matrix(f"{name}.weight", size, inputs) for name, size in parts.items()]
        biases = [self.read(f"{name}.bias", size) for name, size in parts.items() if bias]
        return make_fused(self.kernels, weights, torch.cat(biases) if bias else None, neighbours)

    def has(self, name: str) -> bool:
        return self.stored.holds_matrix(self._own_name(name))

    def skip(self, *prefixes: str) -> None:
        self.stored.skip(*prefixes)

    def _own_name(self, name: str) -> str:
        for ours, theirs in self._renames.items():
            name = name.replace(ours, theirs)
        return name
