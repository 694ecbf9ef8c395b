"""Linear layers on our Triton kernels. `linear/cuda.py` says where each is a candidate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cuda import linear, matmul
from dllm_backend.kernels.cuda.rowwise import round_to_fp8
from dllm_backend.kernels.cuda.weights import dequantize, operands
from dllm_backend.kernels.linear.base import LinearSpec, Matmul
from dllm_backend.kernels.linear.quantized import Matrix, QuantizedWeight


class FusedLinear:
    """One kernel for the matmul and its neighbours."""

    def __init__(self, spec: LinearSpec, tile: linear.Tile) -> None:
        self._operands, self._tile = (*operands(spec.weight), spec.bias), list(tile)
        self._norm, self._gates = spec.neighbours.norm, spec.neighbours.gate is not None
        self._outputs = len(spec.weight) // (2 if self._gates else 1)

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        norm, adds = self._norm, residual is not None
        # The kernel multiplies before it divides by the norm, which could overflow float16.
        if norm and x.dtype == torch.float16:
            x, norm = norm(x), None
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        out = x.new_empty(len(x), self._outputs) if residual is None else residual
        x = x.contiguous()
        linear.fused_linear(x, *self._operands, gain, eps, out, self._gates, adds, self._tile)
        return out


class TiledMatmul(Matmul):
    """It dequantizes the weights in registers."""

    def __init__(self, spec: LinearSpec, tile: matmul.Tile) -> None:
        self._operands, self._tile = (*operands(spec.weight), spec.bias), list(tile)
        self._outputs, self._out_dtype = len(spec.weight), spec.out_dtype

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._outputs, dtype=self._out_dtype)
        matmul.matmul(x.contiguous(), *self._operands, None, out, self._tile)
        return out


class DequantizingMatmul(Matmul):
    """It dequantizes the whole matrix into a temporary, for cuBLAS."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._operands, self._shape, self._bias = operands(weight), weight.shape, bias

    def __call__(self, x: Tensor) -> Tensor:
        dequantize(*self._operands, weight := x.new_empty(self._shape))
        return F.linear(x, weight, self._bias)


class Fp8Matmul(Matmul):
    """Lossy, with torch's matmul: each row of inputs is rounded to FP8 too."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._columns, self._bias = weight.codes.view(torch.float8_e4m3fn).T, bias
        self._scales = (weight.scales[:, 0] * weight.row_scales)[None]

    def __call__(self, x: Tensor) -> Tensor:
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        round_to_fp8(x.contiguous(), codes, steps := self._scales.new_empty(len(x), 1))
        return torch._scaled_mm(
            codes, self._columns, steps, self._scales, self._bias, out_dtype=x.dtype
        )

    def load(self, first: int, rows: Matrix) -> None:
        assert isinstance(rows, QuantizedWeight)
        self._scales[0, first : first + len(rows)] = rows.scales[:, 0] * rows.row_scales
