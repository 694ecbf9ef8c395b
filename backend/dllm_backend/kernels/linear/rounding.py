"""Brings a checkpoint's matrix into the format that the device holds, rounding it if asked to."""

from collections.abc import Callable
from ctypes import CDLL
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.quantized import (
    INT4,
    INT4_GROUP,
    INT8,
    Matrix,
    QuantizedWeight,
    by_row,
    dequantize,
    describe,
    quantize,
)
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

RoundingKernel = Callable[[Tensor], QuantizedWeight]


class Rounding(Operation[RoundingKernel]):
    kind = "rounding"
    is_tuned = False

    def __init__(self, kernels: Kernels, quantization: str) -> None:
        super().__init__(kernels, quantization)

    def __call__(self, weight: Tensor) -> QuantizedWeight:
        return self._kernels[0](weight.to(self.target.device))

    def candidates(self, max_rows: int) -> list[Candidate[RoundingKernel]]:
        plain = Candidate[RoundingKernel].of(PLAIN, partial(quantize, name=self.shape))
        if not self.target.c:
            return [plain]
        return [Candidate.of("C", partial(IN_C[self.shape], self.target.c)), plain]

    def trials(self, max_rows: int) -> list[Trial[RoundingKernel]]:
        weight = self.noise(67, 330, dtype=torch.bfloat16)

        def parts(rounded: QuantizedWeight) -> list[Tensor]:
            return [rounded.codes, rounded.scales.float()]

        return [
            Trial(lambda kernel: parts(kernel(weight)), lambda: parts(quantize(weight, self.shape)))
        ]


class Converter:
    def __init__(self, kernels: Kernels, quantization: str | None = None) -> None:
        """`quantization` overrules the model's."""
        self._target = kernels.target
        quantization = quantization or self._target.quantization
        self._round = None if quantization == "none" else Rounding(kernels, quantization)

    def __call__(self, weight: Matrix) -> Matrix:
        target = self._target
        if isinstance(weight, QuantizedWeight):
            return weight.to(target.device)
        if self._round:
            return self._round(weight)
        if target.is_gpu:
            return weight.to(target.device, target.dtype)
        # A CPU's kernels multiply 16-bit weights by float32 inputs, which is exact and reads less.
        stays = target.dtype == torch.float32 and weight.itemsize == 2
        return (weight if stays else weight.to(target.dtype)).contiguous()

    def like(self, new: Matrix, held: Matrix) -> Matrix:
        """Into the format of a matrix that is already held. Raises ValueError if it can't be."""
        device = self._target.device
        if isinstance(held, Tensor):
            return dequantize(new).to(device, held.dtype)
        if isinstance(new, Tensor) and self._round:
            new = self._round(new)
        if isinstance(new, QuantizedWeight) and new.format == held.format:
            scales = new.scales.to(held.scales.dtype)
            if torch.equal(scales.to(new.scales.dtype), new.scales):
                return replace(new, scales=scales).to(device)
        raise ValueError(f"it is {describe(new)}, and its layer holds {describe(held)}")


def _int8_in_c(c: CDLL, weight: Tensor) -> QuantizedWeight:
    weight = _readable(weight)
    codes, steps = torch.empty(weight.shape, dtype=torch.uint8), torch.empty(len(weight))
    c.round_to_int8(*map(Tensor.data_ptr, (weight, codes, steps)), *weight.shape, weight.itemsize)
    return by_row(INT8, codes, steps)


def _int4_in_c(c: CDLL, weight: Tensor) -> QuantizedWeight:
    outputs, inputs = weight.shape
    weight = _readable(F.pad(weight, (0, -inputs % INT4_GROUP)) if inputs % INT4_GROUP else weight)
    codes = torch.empty(outputs, weight.shape[1] // 2, dtype=torch.uint8)
    scales = torch.empty(outputs, weight.shape[1] // INT4_GROUP, dtype=torch.bfloat16)
    c.round_to_int4(*map(Tensor.data_ptr, (weight, codes, scales)), scales.numel(), weight.itemsize)
    return QuantizedWeight(INT4, inputs, INT4_GROUP, codes, scales, torch.ones(outputs))


def _readable(weight: Tensor) -> Tensor:
    return (weight if weight.dtype == torch.bfloat16 else weight.float()).contiguous()


IN_C = {"int4": _int4_in_c, "int8": _int8_in_c}
