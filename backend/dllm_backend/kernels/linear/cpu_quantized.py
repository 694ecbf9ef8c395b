"""Linear layers whose weights stay as narrow codes, and are widened as they are multiplied."""

from ctypes import CDLL

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cpu.library import constant
from dllm_backend.kernels.linear.base import Matmul
from dllm_backend.kernels.linear.quantized import INT4, QuantizedWeight
from dllm_backend.kernels.linear.rounding import INT4_GROUP


class DequantizingLinear(Matmul):
    """With dequantizing.c: float32 arithmetic on the weights' exact values."""

    def __init__(self, c: CDLL, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._c, self._bias, (self._outputs, self._inputs) = c, bias, weight.shape
        self._code, self._group, panel = weight.code, weight.group, constant(c, "panel")
        row_bytes = -(-self._inputs // INT4_GROUP) * INT4_GROUP * weight.code.bits // 8
        words = F.pad(weight.codes, (0, row_bytes - weight.codes.shape[1])).view(torch.int32)
        self._codes, self._scales = _in_panels(words, panel), _in_panels(weight.scales, panel)
        self._zeros = None if weight.zeros is None else _in_panels(weight.zeros, panel)
        self._row_scales = weight.row_scales.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        assert x.shape[1] == self._inputs
        out = torch.empty(len(x), self._outputs)
        self._multiply(x.float().contiguous(), out)
        return (out if self._bias is None else out.add_(self._bias)).to(x.dtype)

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        tensors = x, self._codes, self._scales, self._zeros, self._row_scales, out
        self._c.dequantizing_matmul(
            *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
            *(*x.shape, self._outputs, self._codes.shape[1], self._group),
            *(*self._code, self._scales.element_size()),
        )


class Int4Linear(DequantizingLinear):
    """Lossy, with int4.c: inputs are rounded to 8 bits in the weights' groups."""

    @staticmethod
    def can_hold(weight: QuantizedWeight) -> bool:
        is_plain = weight.zeros is None and weight.scales.dtype == torch.bfloat16
        return (weight.code, weight.group) == (INT4, INT4_GROUP) and is_plain

    def _multiply(self, x: Tensor, out: Tensor) -> None:
        rows, tile = min(len(x), constant(self._c, "cached_rows")), constant(self._c, "int8_tile")
        size = (rows + tile) * self._scales.shape[1] * constant(self._c, "rounded_group_bytes")
        scratch = torch.empty(size, dtype=torch.uint8)
        tensors = x, scratch, self._codes, self._scales, self._row_scales, out
        self._c.int4_matmul(*(tensor.data_ptr() for tensor in tensors), *x.shape, self._outputs)


def _in_panels(by_output: Tensor, panel: int) -> Tensor:
    """[out, n] -> [panels, n, panel], so that a vector holds one value of each of its outputs."""
    padded = F.pad(by_output, (0, 0, 0, -len(by_output) % panel))
    return padded.view(-1, panel, by_output.shape[1]).transpose(1, 2).contiguous()
