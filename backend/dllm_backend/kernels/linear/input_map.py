"""Some quantized layers take their inputs scaled, as after AWQ, or reordered, as after GPTQ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dllm_backend.kernels.linear.quantized import Matrix, dequantize
from dllm_backend.kernels.target import Precision


@dataclass(frozen=True, slots=True, eq=False)
class InputMap:
    scales: Tensor | None  # [in], applied first
    order: Tensor | None  # [in]: the input that each of the matrix's columns takes

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.scales is None else x * self.scales
        return x if self.order is None else x.index_select(1, self.order)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InputMap):
            return False
        pairs = (self.scales, other.scales), (self.order, other.order)
        return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)

    def fold_into(self, matrix: Matrix) -> Tensor:
        """The float32 matrix that needs no map."""
        weight = dequantize(matrix)
        weight = weight if self.order is None else weight[:, self.order.argsort()]
        return weight if self.scales is None else weight * self.scales

    def to(self, precision: Precision) -> "InputMap":
        return InputMap(
            None if self.scales is None else self.scales.to(precision.device, precision.dtype),
            None if self.order is None else self.order.to(precision.device),
        )
