"""Linear layers, whatever the format of their weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from dllm_backend.kernels.linear import cuda
from dllm_backend.kernels.linear.base import (
    InFloat32,
    LinearSpec,
    Matmul,
    Neighbours,
    PlainMatmul,
    Projection,
    Unfused,
)
from dllm_backend.kernels.linear.cpu import ExactLinear, cpu_candidates
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    QuantizedWeight,
    dequantize,
    describe,
    empty_like,
    join_rows,
    quantize,
)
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

    def __init__(self, kernels: Kernels, spec: LinearSpec, quantization: str) -> None:
        """`quantization` is what its weights were rounded to, if they came unquantized."""
        target = kernels.target
        self._spec: LinearSpec | None = spec
        self.weight_bytes = spec.weight.nbytes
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
        self._format = empty_like(spec.weight)
        self._quantization = quantization
        # Whatever holds the weights. Most of a GPU's kernels read the spec's own, as plain does.
        own = [kernel.matmul for kernel in self._kernels if isinstance(kernel, Unfused)]
        shared: list[Matmul] = [PlainMatmul(spec.weight, None)] if target.is_gpu else []
        self._holders = list(dict.fromkeys(shared + own))

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        # A CPU has one class, and its small matmuls are quick enough for the search to show.
        kernel = self.kernel(x.shape[0]) if self._row_bounds else self._kernels[0]
        return kernel(x, residual)

    def load(self, first: int, rows: Matrix) -> None:
        """Replaces the weights of some outputs in place, so graphs stay valid."""
        rows = convert_like(rows, self._format, self.target.device, self._quantization)
        for matmul in self._holders:
            matmul.load(first, rows)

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

        def output() -> Tensor:
            normed = around.norm.reference(x.float()) if around.norm else x.float()
            out = PlainMatmul(spec.weight, spec.bias)(normed)
            return plain_silu_gated(out) if around.gate else out

        if not around.adds:
            return Trial(lambda kernel: [kernel(x)], lambda: [output()])
        # As large as the output, so that neither hides an error in the other.
        expected = output()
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


def convert_like(new: Matrix, held: Matrix, device: torch.device, quantization: str) -> Matrix:
    """Into the format of a matrix that is already held. Raises ValueError if it can't be."""
    if isinstance(held, Tensor):
        return dequantize(new).to(device, held.dtype)
    if isinstance(new, Tensor) and quantization != "none":
        new = quantize(new.to(device), quantization)
    if isinstance(new, QuantizedWeight) and new.format == held.format:
        scales = new.scales.to(held.scales.dtype)
        if torch.equal(scales.to(new.scales.dtype), new.scales):
            return replace(new, scales=scales).to(device)
    raise ValueError(f"it is {describe(new)}, and its layer holds {describe(held)}")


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
    spec = LinearSpec(convert(weight, target), bias, neighbours, target.dtype)
    return Linear(kernels, spec, target.quantization)


def make_fused(
    kernels: Kernels,
    parts: Sequence[Matrix],
    bias: Tensor | None = None,
    neighbours: Neighbours = ALONE,
) -> Linear | Unfused:
    """One layer with the outputs of all. It is one matmul, unless their formats differ."""
    if (joined := join_rows(parts)) is not None:
        return make_linear(kernels, joined, bias, neighbours)
    biases = [None] * len(parts) if bias is None else bias.split(list(map(len, parts)))
    layers = [make_linear(kernels, *pair) for pair in zip(parts, biases, strict=True)]
    return Unfused(SideBySide(layers, list(map(len, parts))), neighbours)


def make_head(kernels: Kernels, weight: Matrix) -> Linear:
    """It gives float32. Rounded to bfloat16, logits near 20 would tie within an eighth."""
    target = for_vocabulary(kernels.target)
    spec = LinearSpec(convert(weight, target), None, ALONE, torch.float32)
    return Linear(kernels, spec, target.quantization)


def lookup_in(head: Linear) -> Callable[[Tensor], Tensor] | None:
    """A tied embedding's lookup, if the head's packed weights can serve as its table."""
    kernel = head.kernel(1)
    matmul = kernel.matmul if isinstance(kernel, Unfused) else None
    matmul = matmul.inner if isinstance(matmul, InFloat32) else matmul
    return matmul.weight_rows if isinstance(matmul, ExactLinear) else None


def make_soft_embedding(kernels: Kernels, table: Tensor) -> Linear:
    """[rows, vocab] probabilities -> [rows, hidden]."""
    target = for_vocabulary(kernels.target)
    spec = LinearSpec(convert(table.T, target), None, ALONE, target.dtype)
    return Linear(kernels, spec, target.quantization)


class SideBySide(Matmul):
    """The parts of a fused layer whose formats differ."""

    def __init__(self, parts: Sequence[Linear], sizes: Sequence[int]) -> None:
        self._parts = dict(zip(accumulate(sizes, initial=0), parts, strict=False))  # by first row

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self._parts.values()], 1)

    def load(self, first: int, rows: Matrix) -> None:
        self._parts[first].load(0, rows)
