"""Matmuls from torch's public operators, for any format and any device, with no compiler."""

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.base import Matmul
from dllm_backend.kernels.linear.quantized import Matrix, dequantize

# Weights that are converted at once: on a CPU they then stay in the cache for their matmul.
CPU_PIECE, GPU_PIECE = 1 << 19, 1 << 24


class PlainMatmul(Matmul):
    """It computes in its input's type. Weights of another are converted at each call, in pieces, so
    that they take no more memory than with any other kernel.
    """

    def __init__(self, weight: Matrix, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self._weight, None if self._bias is None else self._bias.to(x.dtype)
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
