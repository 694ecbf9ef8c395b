"""float32 arithmetic on a CPU. Weights are packed once, for the kernel that will read them."""

import warnings
from abc import abstractmethod
from ctypes import CDLL

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.c.library import constant
from dllm_backend.kernels.linear.base import Linear
from dllm_backend.kernels.linear.quantized import INT8, QuantizedWeight
from dllm_backend.kernels.linear.rounding import LEAST_PEAK

BFLOAT16, FLOAT32, PAIRS = range(3)  # exact.c's kinds of product


class ExactLinear(Linear):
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
        scratch = x.new_empty(min(rows, self._cached_rows), inputs)
        addresses = x.data_ptr(), scratch.data_ptr(), self._panels.data_ptr(), out.data_ptr()
        self._c.exact_matmul(*addresses, rows, inputs, self._outputs, self._kind, adds)


class PairedLinear(PanelLinear):
    """bfloat16 weights and inputs, which some processors multiply two at a time.

    It is a float32 matrix to its parent, of half as many inputs.
    """

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        is_even = weight.shape[1] % 2 == 0
        return weight.dtype == torch.bfloat16 and is_even and weight.is_contiguous()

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


class Float16Linear(Linear):
    """FBGEMM reads float16 weights and sums in float32: half the bytes of a memory-bound pass."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return out

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        """float16 holds a bfloat16 value exactly from 2^-17 up, and smaller ones within 2^-25."""
        if weight.element_size() != 2 or not _has_fbgemm():
            return False
        least, most = weight.aminmax()
        return max(-float(least), float(most)) <= torch.finfo(torch.float16).max


class OneDnnLinear(Linear):
    """Without gcc or AVX2. Memory grows, since oneDNN keeps a kernel for each number of rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32), bias

    def __call__(self, x: Tensor) -> Tensor:
        return onednn_linear(x, self._packed, self._bias)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `F.linear`. The weight may be packed."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return out


class Int8Linear(Linear):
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
        self._c.int8_matmul(*addresses, rows, inputs, self._outputs, LEAST_PEAK)
        return out if self._bias is None else out.add_(self._bias)


class FbgemmInt8Linear(Linear):
    """For a machine without gcc. It loses more, because inputs have only 7 or 8 bits."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if not _has_fbgemm():
            raise StartupError(
                "setting quantization is 'int8', which needs gcc, or a torch with FBGEMM"
            )
        steps = ((weight := weight.float()).abs().amax(1).clamp_(min=LEAST_PEAK) / 127).double()
        with warnings.catch_warnings(action="ignore"):
            rounded = torch.quantize_per_channel(weight, steps, (0 * steps).long(), 0, torch.qint8)
        self._packed, self._bias = torch.ops.quantized.linear_prepack(rounded, None), bias
        # Without VNNI, sums of two products are held in 16 bits, so inputs give up one bit.
        self._levels = 127 if torch.cpu._is_vnni_supported() else 63

    def __call__(self, x: Tensor) -> Tensor:
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        peaks = x.abs().amax(1, keepdim=True).clamp_(min=LEAST_PEAK)
        out: Tensor = multiply(x / peaks, 1 / self._levels, self._levels + 1, self._packed) * peaks
        return out if self._bias is None else out.add_(self._bias)


def _has_fbgemm() -> bool:
    # torch is retiring its quantized operators.
    return torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(
        torch.ops.quantized, "linear_dynamic_fp16"
    )
