"""float32 arithmetic on a CPU. Weights are packed once, for the kernel that will read them."""

from abc import abstractmethod
from ctypes import CDLL

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cpu.library import constant
from dllm_backend.kernels.linear.base import Matmul
from dllm_backend.kernels.linear.quantized import INT8, Matrix, QuantizedWeight
from dllm_backend.kernels.linear.rounding import MIN_PEAK

BFLOAT16, FLOAT32, PAIRS = range(3)  # exact.c's kinds of product
MAX_STACK_FLOATS = 1 << 16


class ExactLinear(Matmul):
    """Weights that a C kernel multiplies by float32 inputs without rounding either."""

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self._c, self._bias, (self._outputs, self._inputs) = c, bias, weight.shape

    @abstractmethod
    def weight_rows(self, outputs: Tensor) -> Tensor:
        """[n] -> [n, in], of the matrix as it was given."""

    @abstractmethod
    def _run(self, x: Tensor, out: Tensor, adds: bool) -> None:
        """Both tensors are contiguous."""

    def __call__(self, x: Tensor) -> Tensor:
        return self._multiply(x, x.new_empty(x.shape[0], self._outputs), adds=False)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        assert residual.shape == (x.shape[0], self._outputs) and residual.is_contiguous()
        self._multiply(x, residual, adds=True)

    def _multiply(self, x: Tensor, out: Tensor, *, adds: bool) -> Tensor:
        assert x.shape[1] == self._inputs and x.dtype is out.dtype is torch.float32
        self._run(x.contiguous(), out, adds)
        return out if self._bias is None else out.add_(self._bias)


class PanelLinear(ExactLinear):
    """bfloat16 or float32, with exact.c."""

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(c, weight, bias)
        lanes, panel = constant(c, "lanes"), constant(c, "panel")
        self._cached_rows = constant(c, "cached_rows")
        self._kind = BFLOAT16 if weight.dtype == torch.bfloat16 else FLOAT32
        count, in_word = -(-self._outputs // panel), 4 // weight.itemsize
        vectors = panel // lanes // in_word
        self._panels = weight.new_empty(count, self._inputs, vectors, lanes, in_word)
        self._by_output = self._panels.permute(0, 2, 4, 3, 1)
        # Only the last panel is padded: a padded copy of a head would set the peak of memory.
        whole, last = weight.tensor_split([(count - 1) * panel])
        shape = self._by_output.shape[1:]
        self._by_output[:-1] = whole.view(-1, *shape)
        self._by_output[-1] = F.pad(last, (0, 0, 0, panel - len(last))).view(shape)

    def weight_rows(self, outputs: Tensor) -> Tensor:
        return self._by_output[np.unravel_index(outputs.numpy(), self._by_output.shape[:-1])]

    def _run(self, x: Tensor, out: Tensor, adds: bool) -> None:
        rows, inputs = x.shape
        # For a few rows, making a tensor would take a good part of the call's time.
        is_small = rows * inputs <= MAX_STACK_FLOATS
        scratch = None if is_small else x.new_empty(min(rows, self._cached_rows), inputs)
        room = None if scratch is None else scratch.data_ptr()
        addresses = x.data_ptr(), room, self._panels.data_ptr(), out.data_ptr()
        self._c.exact_matmul(*addresses, rows, inputs, self._outputs, self._kind, adds)


class PairedLinear(PanelLinear):
    """bfloat16 weights and inputs, which some processors multiply two at a time.

    It is a float32 matrix to its parent, of half as many inputs.
    """

    @staticmethod
    def can_hold(weight: Matrix) -> bool:
        is_even = weight.shape[1] % 2 == 0
        return isinstance(weight, Tensor) and weight.dtype == torch.bfloat16 and is_even

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None, gives: torch.dtype) -> None:
        super().__init__(c, weight.view(torch.float32), bias)
        self._kind, self._gives = PAIRS, gives

    def weight_rows(self, outputs: Tensor) -> Tensor:
        return super().weight_rows(outputs).view(torch.bfloat16)

    def __call__(self, x: Tensor) -> Tensor:
        assert x.dtype is torch.bfloat16
        return super().__call__(x.contiguous().view(torch.float32)).to(self._gives)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.add_(self(x))


class Float16Linear(Matmul):
    """FBGEMM reads float16 weights and sums in float32: half the bytes of a memory-bound pass."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return out

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        # torch is retiring its quantized operators.
        has_operator = hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and has_operator
        return weight.dtype == torch.float16 and has_fbgemm


class Int8Linear(Matmul):
    """Lossy, with int8.c: weights have a scale an output, and 16-bit inputs a scale a row."""

    def __init__(self, c: CDLL, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._c, self._bias, (self._outputs, self._inputs) = c, bias, weight.shape
        panel, self._tile = constant(c, "panel"), constant(c, "int8_tile")
        self._steps = weight.scales[:, 0] * weight.row_scales
        rounded = (weight.codes[:, : self._inputs] ^ INT8.middle).view(torch.int8)
        # The padding is zeros, so whatever the scratch holds beside a row adds nothing.
        padded = F.pad(rounded, (0, self._inputs % 2, 0, -self._outputs % panel))
        self._panels = padded.view(-1, panel, padded.shape[1] // 2, 2).transpose(1, 2).contiguous()

    @staticmethod
    def can_hold(weight: QuantizedWeight) -> bool:
        is_by_row = weight.scales.shape[1] == 1 and weight.scales.is_floating_point()
        return weight.code == INT8 and is_by_row and weight.zeros is None

    def __call__(self, x: Tensor) -> Tensor:
        x, (rows, inputs) = x.contiguous(), x.shape
        assert inputs == self._inputs and x.dtype is torch.float32
        out = x.new_empty(rows, self._outputs)
        scratch = x.new_empty(rows + -rows % self._tile, inputs + inputs % 2, dtype=torch.int16)
        addresses = (tensor.data_ptr() for tensor in (x, scratch, self._panels, self._steps, out))
        self._c.int8_matmul(*addresses, rows, inputs, self._outputs, MIN_PEAK)
        return out if self._bias is None else out.add_(self._bias)
