"""Linear layers, whatever the format of their weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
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
from dllm_backend.kernels.linear.cpu import ExactLinear, PackedLinear, cpu_candidates
from dllm_backend.kernels.linear.input_map import InputMap
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    dequantize,
    describe,
    empty_like,
    join_rows,
)
from dllm_backend.kernels.linear.rounding import Converter
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

ALONE = Neighbours()
# A trial has fewer rows than its class where it would pass these: the values of its largest
# tensor, and on a CPU its multiplications.
MAX_TRIAL_VALUES, MAX_CPU_TRIAL_WORK = 1 << 26, 1 << 30
CPU_VOCABULARY_PIECE = 2048


class Linear(Operation[Projection]):
    kind = "matmul"
    is_sliced = True

    def __init__(self, kernels: Kernels, spec: LinearSpec, convert: Converter) -> None:
        """`convert` is what made its weights, and will make any that replace them."""
        target = kernels.target
        self._spec: LinearSpec | None = spec
        self.weight_bytes = spec.weight.nbytes
        self.is_tuned, gate = not spec.is_expert, spec.neighbours.gate
        features = {
            "norm": spec.neighbours.norm,
            "bias": spec.bias is not None,
            f"{gate and gate.activation} gate": gate,
            "residual": spec.neighbours.adds,
            "float32 outputs": spec.out_dtype != target.dtype,
            "of an expert": spec.is_expert,
        }
        shape = ", ".join([describe(spec.weight), *(name for name in features if features[name])])
        super().__init__(kernels, shape, cuda.ROW_BOUNDS if target.is_gpu else ())
        self._spec = None  # so that weights which have been packed are held once
        self._format = empty_like(spec.weight)
        self._convert = convert
        # Whatever holds the weights. Most of a GPU's kernels read the spec's own, as plain does.
        own = [kernel.matmul for kernel in self._kernels if isinstance(kernel, Unfused)]
        shared: list[Matmul] = [PlainMatmul(spec.weight, None)] if target.is_gpu else []
        self._holders = list(dict.fromkeys(shared + own))

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        # A CPU has one class, and its small matmuls are quick enough for the search to show.
        kernel = self.kernel(x.shape[0]) if self._row_bounds else self._kernels[0]
        return kernel(x, residual)

    @property
    def packed(self) -> PackedLinear | None:
        """Its C kernel, if that is what it runs."""
        kernel = self.kernel(1)
        matmul = kernel.matmul if isinstance(kernel, Unfused) else None
        matmul = matmul.inner if isinstance(matmul, InFloat32) else matmul
        return matmul if isinstance(matmul, PackedLinear) else None

    def load(self, first: int, rows: Matrix) -> None:
        """Replaces the weights of some outputs in place, so graphs stay valid."""
        rows = self._convert.like(rows, self._format)
        for matmul in self._holders:
            matmul.load(first, rows)

    def tensors(self) -> list[Tensor]:
        return [tensor for matmul in self._holders for tensor in matmul.tensors()]

    def candidates(self, max_rows: int) -> list[Candidate[Projection]]:
        spec, target = self._spec, self.target
        assert spec
        if target.is_gpu:
            fast = cuda.gpu_candidates(spec, target, max_rows)
        else:
            fast = cpu_candidates(spec, target)

        def plain() -> Matmul:
            # An expert's matrix may be only borrowed, and the other kernels pack a copy.
            own = PlainMatmul(spec.weight.clone() if spec.is_expert else spec.weight, spec.bias)
            return own if spec.out_dtype == target.dtype else InFloat32(own)

        return [*fast, spec.unfused(PLAIN, plain)]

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
            return around.gate.reference(out) if around.gate else out

        if not around.adds:
            return Trial(lambda kernel: [kernel(x)], lambda: [output()])
        # As large as the output, so that neither hides an error in the other.
        expected = output()
        residual = (self.noise(rows, outputs).flip(1) * expected.std()).to(x.dtype)
        return Trial(lambda kernel: [kernel(x, residual.clone())], lambda: [residual + expected])


def _for_vocabulary(kernels: Kernels) -> Converter:
    """Errors in these matrices reach the logits directly, so they are rounded less."""
    is_rounded = kernels.target.quantization != "none" and kernels.target.dtype == torch.float32
    return Converter(kernels, "int8" if is_rounded else "none")


def make_linear(
    kernels: Kernels, weight: Matrix, bias: Tensor | None = None, neighbours: Neighbours = ALONE
) -> Linear:
    """`weight` is [out, in], in the checkpoint's own type."""
    target, convert = kernels.target, Converter(kernels)
    bias = None if bias is None else bias.to(target.device, target.dtype)
    spec = LinearSpec(convert(weight), bias, neighbours, target.dtype)
    return Linear(kernels, spec, convert)


def make_fused(
    kernels: Kernels,
    parts: Sequence[Matrix],
    bias: Tensor | None = None,
    neighbours: Neighbours = ALONE,
    input_map: InputMap | None = None,
) -> Linear | Unfused:
    """One layer with the outputs of all. It is one matmul, unless their formats differ."""
    if input_map:
        inner = make_fused(kernels, parts, bias)
        return Unfused(WithInputMap(inner, input_map.to(kernels.target)), neighbours)
    if (joined := join_rows(parts)) is not None:
        return make_linear(kernels, joined, bias, neighbours)
    biases = [None] * len(parts) if bias is None else bias.split(list(map(len, parts)))
    layers = [make_linear(kernels, *pair) for pair in zip(parts, biases, strict=True)]
    return Unfused(SideBySide(layers, list(map(len, parts))), neighbours)


def make_head(kernels: Kernels, weight: Matrix) -> Linear:
    """It gives float32. Rounded to bfloat16, logits near 20 would tie within an eighth."""
    convert = _for_vocabulary(kernels)
    spec = LinearSpec(convert(weight), None, ALONE, torch.float32)
    return Linear(kernels, spec, convert)


def make_expert(kernels: Kernels, weight: Matrix) -> Linear:
    """One matrix of an expert, on a CPU. It gives float32."""
    convert = Converter(kernels)
    spec = LinearSpec(convert(weight), None, ALONE, torch.float32, is_expert=True)
    return Linear(kernels, spec, convert)


def lookup_in(head: Linear) -> Callable[[Tensor], Tensor] | None:
    """A tied embedding's lookup, if the head's packed weights can serve as its table."""
    return head.packed.weight_rows if isinstance(head.packed, ExactLinear) else None


class SoftEmbedding:
    """[rows, vocab] probabilities -> [rows, hidden]. It reads the table once.

    A CPU takes the vocabulary in pieces, since whole rows of it would not stay in the cache.
    """

    def __init__(self, kernels: Kernels, table: Tensor) -> None:
        target, convert = kernels.target, _for_vocabulary(kernels)
        self._size = len(table) if target.is_gpu else CPU_VOCABULARY_PIECE
        gives = target.dtype if target.is_gpu else torch.float32
        pieces = (convert(piece.T) for piece in table.split(self._size))
        self._layers = [
            Linear(kernels, LinearSpec(piece, None, ALONE, gives), convert) for piece in pieces
        ]

    def __call__(self, probabilities: Tensor) -> Tensor:
        pairs = zip(self._layers, probabilities.split(self._size, 1), strict=True)
        return reduce(Tensor.add_, (layer(piece) for layer, piece in pairs))

    def load(self, table: Matrix) -> None:
        for layer, piece in zip(self._layers, dequantize(table).split(self._size), strict=True):
            layer.load(0, piece.T)

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self._layers for tensor in layer.tensors()]


class SideBySide(Matmul):
    """The parts of a fused layer whose formats differ."""

    def __init__(self, parts: Sequence[Linear], sizes: Sequence[int]) -> None:
        self._parts = dict(zip(accumulate(sizes, initial=0), parts, strict=False))  # by first row

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self._parts.values()], 1)

    def load(self, first: int, rows: Matrix) -> None:
        self._parts[first].load(0, rows)

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self._parts.values() for tensor in part.tensors()]


class WithInputMap(Matmul):
    def __init__(self, inner: Linear | Unfused, input_map: InputMap) -> None:
        self._inner, self._input_map = inner, input_map

    def __call__(self, x: Tensor) -> Tensor:
        return self._inner(self._input_map(x))

    def tensors(self) -> list[Tensor]:
        return self._inner.tensors()
