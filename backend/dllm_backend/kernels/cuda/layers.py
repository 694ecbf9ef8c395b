"""Linear layers on our Triton kernels. `linear/cuda.py` says where each is a candidate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cuda import linear, matmul
from dllm_backend.kernels.cuda.rowwise import to_fp8
from dllm_backend.kernels.cuda.weights import dequantize, operands
from dllm_backend.kernels.linear.base import LinearSpec, Matmul
from dllm_backend.kernels.linear.quantized import Matrix, QuantizedWeight


class FusedLinear:
    """One kernel for the matmul and its neighbours."""

    def __init__(self, spec: LinearSpec, tile: linear.Tile) -> None:
        self._operands, self._tile = (*operands(spec.weight), spec.bias), list(tile)
        self._norm, (self._gate, self._outputs) = spec.neighbours.norm, _gating(spec)

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        norm, adds = self._norm, residual is not None
        # The kernel multiplies before it divides by the norm, which could overflow float16.
        if norm and x.dtype == torch.float16:
            x, norm = norm(x), None
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        out = x.new_empty(len(x), self._outputs) if residual is None else residual
        x = x.contiguous()
        linear.fused_linear(x, *self._operands, gain, eps, out, self._gate, adds, self._tile)
        return out


class TiledLinear:
    """One kernel for all but the norm. It dequantizes the weights in registers."""

    def __init__(self, spec: LinearSpec, tile: matmul.Tile, max_rows: int) -> None:
        self._operands, self._tile = (*operands(spec.weight), spec.bias), list(tile)
        self._norm, (self._gate, self._outputs) = spec.neighbours.norm, _gating(spec)
        self._out_dtype = spec.out_dtype
        tiles = -(-max_rows // tile.rows) * -(-len(spec.weight) // tile.columns)
        self._arrivals = self._operands[0].new_zeros(
            tiles if tile.splits > 1 else 1, dtype=torch.int32
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        x, adds = self._norm(x) if self._norm else x.contiguous(), residual is not None
        out = residual
        if out is None:
            out = x.new_empty(len(x), self._outputs, dtype=self._out_dtype)
        matmul.matmul(x, *self._operands, self._arrivals, out, self._gate, adds, self._tile)
        return out


def _gating(spec: LinearSpec) -> tuple[str, int]:
    """The activation's name, if there is one, and the outputs that are left after it."""
    gate, outputs = spec.neighbours.gate, len(spec.weight)
    return (gate.activation, outputs // 2) if gate else ("", outputs)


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
        codes, steps = to_fp8(x)
        return torch._scaled_mm(
            codes, self._columns, steps, self._scales, self._bias, out_dtype=x.dtype
        )

    def load(self, first: int, rows: Matrix) -> None:
        assert isinstance(rows, QuantizedWeight)
        self._scales[0, first : first + len(rows)] = rows.scales[:, 0] * rows.row_scales
