"""Linear layers, whatever the format of their weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from dllm_backend.kernels.linear import cuda
from dllm_backend.kernels.linear.base import (
    InFloat32,
    LinearSpec,
    Matmul,
    Neighbours,
    Projection,
    Unfused,
)
from dllm_backend.kernels.linear.cpu import ExactLinear
from dllm_backend.kernels.linear.cpu_candidates import cpu_candidates
from dllm_backend.kernels.linear.plain import PlainMatmul
from dllm_backend.kernels.linear.quantized import Matrix, QuantizedWeight, describe, join_rows
from dllm_backend.kernels.linear.rounding import quantize
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.rowwise import plain_silu_gated
from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Target

ALONE = Neighbours()
# A trial has fewer rows than its class where it would pass these: the values of its largest
# tensor, and on a CPU its multiplications.
MAX_TRIAL_VALUES, MAX_CPU_TRIAL_WORK = 1 << 26, 1 << 30


class Linear(Operation[Projection]):
    kind = "matmul"

    def __init__(self, kernels: Kernels, spec: LinearSpec) -> None:
        self._spec: LinearSpec | None = spec
        self.weight_bytes, target = spec.weight.nbytes, kernels.target
        features = {
            "norm": spec.neighbours.norm,
            "bias": spec.bias is not None,
            "gate": spec.neighbours.gate,
            "residual": spec.neighbours.adds,
            "float32 outputs": spec.out_dtype != target.dtype,
        }
        shape = ", ".join([describe(spec.weight), *(name for name in features if features[name])])
        super().__init__(kernels, shape, cuda.ROW_BOUNDS if target.is_gpu else ())
        self._spec = None  # so that weights which have been packed are held once

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        # A CPU has one class, and its small matmuls are quick enough for the search to show.
        kernel = self.kernel(x.shape[0]) if self._row_bounds else self._kernels[0]
        return kernel(x, residual)

    def candidates(self, max_rows: int) -> list[Candidate[Projection]]:
        spec, target = self._spec, self.target
        assert spec
        if target.is_gpu:
            fast = cuda.gpu_candidates(spec, target, max_rows)
        else:
            fast = cpu_candidates(spec, target)
        plain: Matmul = PlainMatmul(spec.weight, spec.bias)
        plain = plain if spec.out_dtype == target.dtype else InFloat32(plain)
        return [*fast, spec.unfused(PLAIN, lambda: plain)]

    def trials(self, max_rows: int) -> list[Trial[Projection]]:
        assert self._spec
        outputs, inputs = self._spec.weight.shape
        if self.target.is_gpu:
            counts = [max(1, min(max_rows, 2048) - 3)]
            limit = MAX_TRIAL_VALUES // max(outputs, inputs)
        else:
            counts, limit = self.trial_rows(max_rows), MAX_CPU_TRIAL_WORK // (outputs * inputs)
        return [self._trial(rows) for rows in sorted({min(n, max(2, limit)) for n in counts})]

    def with_copied_weights(self) -> Self:
        assert self._spec
        twin = copy.copy(self)
        twin._spec = replace(self._spec, weight=self._spec.weight.clone())
        return twin

    def _trial(self, rows: int) -> Trial[Projection]:
        spec = self._spec
        assert spec
        (outputs, inputs), around = spec.weight.shape, spec.neighbours
        x = self.noise(rows, inputs)

        def product() -> Tensor:
            normed = around.norm.reference(x.float()) if around.norm else x.float()
            out = PlainMatmul(spec.weight, spec.bias)(normed)
            return plain_silu_gated(out) if around.gate else out

        if not around.adds:
            return Trial(lambda kernel: [kernel(x)], lambda: [product()])
        # As large as the product, so that neither hides an error in the other.
        expected = product()
        residual = (self.noise(rows, outputs).flip(1) * expected.std()).to(x.dtype)
        return Trial(lambda kernel: [kernel(x, residual.clone())], lambda: [residual + expected])


def convert(weight: Matrix, target: Target) -> Matrix:
    """From the checkpoint's own type, into the one that the device holds."""
    if isinstance(weight, QuantizedWeight):
        return weight.to(target.device)
    if target.quantization != "none":
        return quantize(weight.to(target.device), target.quantization)
    if target.is_gpu:
        return weight.to(target.device, target.dtype)
    # A CPU's kernels multiply 16-bit weights by float32 inputs, which is exact and reads less.
    stays = target.dtype == torch.float32 and weight.itemsize == 2
    return (weight if stays else weight.to(target.dtype)).contiguous()


def for_vocabulary(target: Target) -> Target:
    """Errors in these matrices reach the logits directly, so they are rounded less."""
    is_rounded = target.quantization != "none" and target.dtype == torch.float32
    return replace(target, quantization="int8" if is_rounded else "none")


def make_linear(
    kernels: Kernels, weight: Matrix, bias: Tensor | None = None, neighbours: Neighbours = ALONE
) -> Linear:
    """`weight` is [out, in], in the checkpoint's own type."""
    target = kernels.target
    bias = None if bias is None else bias.to(target.device, target.dtype)
    return Linear(kernels, LinearSpec(convert(weight, target), bias, neighbours, target.dtype))


def make_fused(
    kernels: Kernels,
    parts: Sequence[Matrix],
    bias: Tensor | None = None,
    neighbours: Neighbours = ALONE,
) -> Projection:
    """One layer with the outputs of all. It is one matmul, unless their formats differ."""
    if (joined := join_rows(parts)) is not None:
        return make_linear(kernels, joined, bias, neighbours)
    biases = [None] * len(parts) if bias is None else bias.split(list(map(len, parts)))
    layers = [make_linear(kernels, *pair) for pair in zip(parts, biases, strict=True)]
    return Unfused(_SideBySide(layers), neighbours)


def make_head(kernels: Kernels, weight: Matrix) -> Linear:
    return Linear(kernels, _head_spec(weight, kernels.target))


def make_tied(kernels: Kernels, table: Tensor) -> tuple[Callable[[Tensor], Tensor], Linear]:
    """An embedding's lookup, and the head of the same matrix. They share memory where they can."""
    head = make_head(kernels, table := table.to(kernels.target.device))
    kernel = head.kernel(1)
    matmul = kernel.matmul if isinstance(kernel, Unfused) else None
    matmul = matmul.inner if isinstance(matmul, InFloat32) else matmul
    if isinstance(matmul, ExactLinear):
        return matmul.weight_rows, head
    return partial(table.index_select, 0), head


def make_soft_embedding(kernels: Kernels, table: Tensor) -> Linear:
    """[rows, vocab] probabilities -> [rows, hidden]."""
    weight = convert(table.T, for_vocabulary(kernels.target))
    return Linear(kernels, LinearSpec(weight, None, ALONE, kernels.target.dtype))


def _head_spec(weight: Matrix, target: Target) -> LinearSpec:
    """It gives float32. Rounded to bfloat16, logits near 20 would tie within an eighth."""
    return LinearSpec(convert(weight, for_vocabulary(target)), None, ALONE, torch.float32)


class _SideBySide(Matmul):
    def __init__(self, parts: Sequence[Linear]) -> None:
        self._parts = parts

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self._parts], 1)
