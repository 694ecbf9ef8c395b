"""Linear layers on a GPU. Which kernel multiplies depends on how many rows a pass has."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels import choice
from dllm_backend.kernels.linear.base import Linear
from dllm_backend.kernels.linear.dense import DenseLinear
from dllm_backend.kernels.linear.quantized import FP8, Matrix, QuantizedWeight
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.kernels.triton.linear import fused_linear
from dllm_backend.kernels.triton.matmul import matmul
from dllm_backend.kernels.triton.rowwise import round_to_fp8
from dllm_backend.kernels.triton.weights import operands, widen

# Up to this many rows, a pass is bound by reading the weights and by the gaps between kernels.
FUSED_ROWS = 16
# From this many, it is bound by arithmetic, in which cuBLAS gains more than widening costs.
WIDENED_ROWS = 512


class FusedLinear(Linear):
    """A small pass gets one kernel for the matmul and its neighbours. A larger one gets `large`."""

    def __init__(self, weight: Matrix, bias: Tensor | None, large: Linear) -> None:
        self._operands, self._outputs = operands(weight), weight.shape[0]
        self._bias, self._large = bias, large

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) > FUSED_ROWS:
            return self._large(x)
        return self._fused(x, None, x.new_empty(len(x), self._outputs))

    def after_norm(self, x: Tensor, norm: RmsNorm) -> Tensor:
        if not _can_fuse_norm(x):
            return super().after_norm(x, norm)
        return self._fused(x, norm, x.new_empty(len(x), self._outputs))

    def gated_after_norm(self, x: Tensor, norm: RmsNorm) -> Tensor:
        if not _can_fuse_norm(x):
            return super().gated_after_norm(x, norm)
        return self._fused(x, norm, x.new_empty(len(x), self._outputs // 2), gates=True)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        if len(x) > FUSED_ROWS:
            self._large.add_to(residual, x)
        else:
            self._fused(x, None, residual, adds=True)

    def _fused(
        self, x: Tensor, norm: RmsNorm | None, out: Tensor, gates: bool = False, adds: bool = False
    ) -> Tensor:
        gain, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        fused_linear(x.contiguous(), *self._operands, self._bias, gain, eps, out, gates, adds)
        return out


class WideningLinear(Linear):
    """Narrow weights times exact inputs."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._operands, self._shape, self._bias = operands(weight), weight.shape, bias

    def __call__(self, x: Tensor) -> Tensor:
        if len(x) >= WIDENED_ROWS:
            widen(*self._operands, weight := x.new_empty(self._shape))
            return F.linear(x, weight, self._bias)
        out = x.new_empty(len(x), self._shape[0])
        matmul(x.contiguous(), *self._operands, self._bias, None, out)
        return out


class NarrowHead(Linear):
    """Narrow weights, 16-bit inputs and float32 outputs. It is too large to be widened whole."""

    def __init__(self, weight: QuantizedWeight) -> None:
        self._operands, self._outputs = operands(weight), weight.shape[0]

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self._outputs, dtype=torch.float32)
        matmul(x.contiguous(), *self._operands, None, None, out)
        return out


class Fp8Linear(Linear):
    """Lossy, with torch's matmul: each row of inputs is rounded to FP8 too."""

    @staticmethod
    def can_hold(weight: QuantizedWeight) -> bool:
        is_aligned = all(size % 16 == 0 for size in weight.shape)
        is_by_row = weight.code == FP8 and weight.scales.shape[1] == 1
        return is_by_row and is_aligned and choice.has_fp8(weight.codes.device)

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._columns, self._bias = weight.codes.view(torch.float8_e4m3fn).T, bias
        self._scales = (weight.scales[:, 0] * weight.row_scales)[None]

    def __call__(self, x: Tensor) -> Tensor:
        codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        round_to_fp8(x.contiguous(), codes, steps := self._scales.new_empty(len(x), 1))
        return torch._scaled_mm(
            codes, self._columns, steps, self._scales, self._bias, out_dtype=x.dtype
        )


def make_cuda_linear(weight: Matrix, bias: Tensor | None, *, may_round: bool) -> Linear:
    """`may_round`: the inputs are bfloat16, and the user has asked for FP8."""
    if isinstance(weight, Tensor):
        large = DenseLinear(weight, bias)
        # DiffusionGemma also multiplies by its embedding's transpose, which only cuBLAS reads.
        return FusedLinear(weight, bias, large) if weight.is_contiguous() else large
    kind = Fp8Linear if may_round and Fp8Linear.can_hold(weight) else WideningLinear
    return FusedLinear(weight, bias, kind(weight, bias))


def _can_fuse_norm(x: Tensor) -> bool:
    # The kernel multiplies before it divides by the norm, which could overflow float16.
    return len(x) <= FUSED_ROWS and x.dtype != torch.float16
