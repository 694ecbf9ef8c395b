"""Matmuls on a CPU. Each packs the weights in the order that its kernel reads, so one is kept."""

import ctypes
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from ctypes import CDLL
from functools import partial
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cpu import library
from dllm_backend.kernels.cpu.library import PackedMatrix, constant
from dllm_backend.kernels.cpu.memory import huge_pages, scratch
from dllm_backend.kernels.linear.base import InFloat32, LinearSpec, Matmul, Projection
from dllm_backend.kernels.linear.quantized import (
    INT4,
    INT4_GROUP,
    INT8,
    Matrix,
    QuantizedWeight,
)
from dllm_backend.kernels.operation import Candidate
from dllm_backend.kernels.target import Target

INPUTS_IN_16_BITS, INPUTS_IN_8_BITS = 1e-3, 5e-2  # the tolerances of kernels that round them

Option = tuple[str, Callable[[], Matmul], float]  # a name, a builder and a tolerance
KINDS, PAIRS = {torch.bfloat16: 0, torch.float32: 1, torch.float16: 3}, 2  # as in matrix.h
TILE_ROWS, TILE_BYTES = 16, 64
PANEL_TILES, TILE_OUTPUTS = 2, 16


def cpu_candidates(spec: LinearSpec, target: Target) -> Iterator[Candidate[Projection]]:
    weight, c = spec.weight, target.c
    is_paired = target.dtype == torch.bfloat16 and PairedLinear.can_hold(weight)
    # With AMX, torch's own bfloat16 matmul uses that unit, which ours does not.
    if c and is_paired and not library.has_amx(c):
        assert isinstance(weight, Tensor)
        build = partial(PairedLinear, c, weight, spec.bias, spec.out_dtype)
        yield spec.unfused("C-bfloat16", build)
    elif spec.out_dtype == torch.float32:
        for name, option, tolerance in _in_float32(spec, target):
            is_cast = target.dtype != torch.float32
            yield spec.unfused(name, partial(_cast, option) if is_cast else option, tolerance)
    elif c and isinstance(weight, QuantizedWeight):
        for name, option, tolerance in _quantized(c, weight, spec.bias, target):
            yield spec.unfused(name, option, tolerance)


def _in_float32(spec: LinearSpec, target: Target) -> Iterator[Option]:
    weight, bias, c = spec.weight, spec.bias, target.c
    if isinstance(weight, Tensor):
        if c and weight.dtype == torch.bfloat16 and library.has_amx(c):
            yield "C-AMX", partial(AmxBfloat16Linear, c, weight, bias), 0
        if not spec.is_expert and Float16Linear.can_hold(weight):
            yield "FBGEMM", partial(Float16Linear, weight, bias), 0
        if c and weight.dtype in KINDS:
            yield "C", partial(PanelLinear, c, weight, bias), 0
    elif c:
        if Int8Linear.can_hold(weight) and library.has_amx(c):
            yield "C-AMX-int8", partial(AmxInt8Linear, c, weight, bias), INPUTS_IN_16_BITS
        if Int8Linear.can_hold(weight):
            yield "C-int8", partial(Int8Linear, c, weight, bias), INPUTS_IN_16_BITS
        yield from _quantized(c, weight, bias, target)


def _quantized(
    c: CDLL, weight: QuantizedWeight, bias: Tensor | None, target: Target
) -> Iterator[Option]:
    """These take inputs of any type."""
    if target.quantization == "int4" and Int4Linear.can_hold(weight):
        yield "C-int4", partial(Int4Linear, c, weight, bias), INPUTS_IN_8_BITS
    yield "C-dequantizing", partial(DequantizingLinear, c, weight, bias), 0


def _cast(build: Callable[[], Matmul]) -> Matmul:
    return InFloat32(build())


class Panels:
    """A matrix whose rows are interleaved in memory, a panel of them at a time."""

    def __init__(self, view: Tensor, row_axes: int, c: CDLL | None = None) -> None:
        """The view's first `row_axes` axes number the rows, and the very first the panels. It
        starts as zeros. Given `c`, its memory must be [panels, columns, a panel's rows].
        """
        self._view, self.address, self._c = view, view.data_ptr(), c
        self._row_shape, self._column_shape = view.shape[:row_axes], view.shape[row_axes:]

    @classmethod
    def by_column(cls, c: CDLL, rows: int, columns: int, dtype: torch.dtype) -> "Panels":
        """A vector holds one value of each row of its panel."""
        panel = constant(c, "panel")
        return cls(huge_pages.zeros((-(-rows // panel), columns, panel), dtype).mT, 2, c)

    def read(self, rows: Tensor) -> Tensor:
        return self._view[np.unravel_index(rows.numpy(), self._row_shape)].flatten(1)

    def write(self, first: int, rows: Tensor) -> None:
        """The rows are padded with zeros, and then their bytes are taken as this matrix's type."""
        view, panel = self._view, math.prod(self._row_shape[1:])
        columns = math.prod(self._column_shape) * view.itemsize // rows.itemsize
        if columns > rows.shape[1]:
            rows = F.pad(rows, (0, columns - rows.shape[1]))
        rows = rows.contiguous().view(view.dtype).unflatten(1, self._column_shape)
        whole_panels = 0 if first % panel else len(rows) // panel
        whole, rest = rows.tensor_split([whole_panels * panel])
        self._write_panels(view[first // panel :][:whole_panels], whole)
        if len(rest):
            view[np.unravel_index(first + np.arange(len(whole), len(rows)), self._row_shape)] = rest

    def _write_panels(self, panels: Tensor, rows: Tensor) -> None:
        rows = rows.view(panels.shape)
        if self._c is None:
            panels.copy_(rows)
            return
        places = np.indices(self._row_shape[1:]).reshape(len(self._row_shape) - 1, -1)
        order = (np.array(panels.stride()[1:-1]) @ places).argsort()
        sizes = len(rows), rows.shape[-1], rows.itemsize
        self._c.interleave(rows.data_ptr(), panels.data_ptr(), order.ctypes.data, *sizes)


class PackedLinear(Matmul):
    """A C kernel's matmul. A subclass allocates its panels before it calls this constructor."""

    kernel_name: ClassVar[str]

    def __init__(self, c: CDLL, weight: Matrix, bias: Tensor | None, **fields: int | None) -> None:
        """`fields` are those of `PackedMatrix` that its format has."""
        self._bias = bias
        self._outputs, self._inputs = weight.shape
        self._multiply = getattr(c, self.kernel_name)
        address = ctypes.cast(self._multiply, ctypes.c_void_p)
        self.packed = PackedMatrix(address, self._inputs, self._outputs, **fields)
        self._address = ctypes.addressof(self.packed)
        self.scratch_bytes = self._scratch_bytes(c, constant(c, "cached_rows"))
        self.load(0, weight)

    @abstractmethod
    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        """For the rows that its kernel takes at a time."""

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        assert inputs == self._inputs and x.dtype is torch.float32
        x = x.contiguous()
        out = x.new_empty(rows, self._outputs)
        self._run(x.data_ptr(), out.data_ptr(), rows)
        return out if self._bias is None else out.add_(self._bias)

    def _run(self, x: int, out: int, rows: int, adds: bool = False) -> None:
        """Takes the addresses of contiguous float32 tensors."""
        self._multiply(self._address, x, scratch.reserve(self.scratch_bytes), out, rows, adds)


class ExactLinear(PackedLinear):
    """Multiplies float32 inputs without rounding them or the weights."""

    _panels: Panels

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        rows, inputs = x.shape
        assert inputs == self._inputs and x.dtype is residual.dtype is torch.float32
        assert residual.shape == (rows, self._outputs) and residual.is_contiguous()
        x = x.contiguous()
        self._run(x.data_ptr(), residual.data_ptr(), rows, True)
        if self._bias is not None:
            residual.add_(self._bias)

    def load(self, first: int, rows: Matrix) -> None:
        assert isinstance(rows, Tensor)
        self._panels.write(first, rows)
        self._dtype = rows.dtype

    def weight_rows(self, outputs: Tensor) -> Tensor:
        """[n] -> [n, in], of the matrix as it was given."""
        return self._panels.read(outputs).view(self._dtype)


class PanelLinear(ExactLinear):
    """Weights of any of `KINDS`."""

    kernel_name = "exact_matmul"

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        lanes, panel = constant(c, "lanes"), constant(c, "panel")
        outputs, inputs = weight.shape
        per_word = 2 if weight.dtype == torch.bfloat16 else 1
        shape = -(-outputs // panel), inputs, panel // lanes // per_word, lanes, per_word
        memory = huge_pages.zeros(shape, weight.dtype)
        self._panels = Panels(memory.permute(0, 2, 4, 3, 1), row_axes=4, c=c)
        super().__init__(c, weight, bias, values=self._panels.address, kind=KINDS[weight.dtype])

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return 4 * rows * self._inputs


class PairedLinear(PanelLinear):
    """bfloat16 weights and inputs, which some processors multiply two at a time.

    To its parent it is a float32 matrix of half as many inputs.
    """

    @staticmethod
    def can_hold(weight: Matrix) -> bool:
        is_even = weight.shape[1] % 2 == 0
        return isinstance(weight, Tensor) and weight.dtype == torch.bfloat16 and is_even

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None, gives: torch.dtype) -> None:
        super().__init__(c, weight.view(torch.float32), bias)
        self.packed.kind, self._dtype, self._gives = PAIRS, weight.dtype, gives

    def __call__(self, x: Tensor) -> Tensor:
        assert x.dtype is torch.bfloat16
        return super().__call__(x.contiguous().view(torch.float32)).to(self._gives)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        residual.add_(self(x))


class Float16Linear(Matmul):
    """FBGEMM reads float16 weights and sums in float32: half the bytes of a memory-bound pass."""

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        # torch is retiring its quantized operators.
        has_operator = hasattr(torch.ops.quantized, "linear_dynamic_fp16")
        has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm") and has_operator
        return weight.dtype == torch.float16 and has_fbgemm

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, self._packed)
        return out if self._bias is None else out.add_(self._bias)

    def load(self, first: int, rows: Matrix) -> None:
        """Its layout is FBGEMM's secret, so the whole matrix is packed again."""
        weight, _ = torch.ops.quantized.linear_unpack_fp16(self._packed)
        weight[first : first + len(rows)] = rows
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)


class Int8Linear(PackedLinear):
    """Lossy, with int8.c: inputs are rounded to 16 bits, with one scale per row."""

    kernel_name = "int8_matmul"

    @staticmethod
    def can_hold(weight: QuantizedWeight) -> bool:
        is_per_row = weight.scales.shape[1] == 1 and weight.scales.is_floating_point()
        return weight.code == INT8 and is_per_row and weight.zeros is None

    def __init__(self, c: CDLL, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._panels = self._allocate(c, *weight.shape)
        self._scales = torch.empty(len(weight))
        addresses = {"values": self._panels.address, "row_scales": self._scales.data_ptr()}
        super().__init__(c, weight, bias, **addresses)

    def load(self, first: int, rows: Matrix) -> None:
        assert isinstance(rows, QuantizedWeight)
        # The padding is zeros, so whatever the scratch holds beside a row adds nothing.
        self._panels.write(first, rows.codes[:, : self._inputs] ^ INT8.middle)
        self._scales[first : first + len(rows)] = rows.scales[:, 0] * rows.row_scales

    def _allocate(self, c: CDLL, outputs: int, inputs: int) -> Panels:
        return Panels.by_column(c, outputs, -(-inputs // 2), torch.int16)

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return 2 * rows * (self._inputs + 1)


class DequantizingLinear(PackedLinear):
    """Any quantized format, with dequantizing.c: float32 arithmetic on its exact values."""

    kernel_name = "dequantizing_matmul"

    def __init__(self, c: CDLL, weight: QuantizedWeight, bias: Tensor | None) -> None:
        outputs, groups = weight.scales.shape
        words = -(-weight.inputs // INT4_GROUP) * INT4_GROUP * weight.code.bits // 32
        self._codes = Panels.by_column(c, outputs, words, torch.int32)
        self._scales = Panels.by_column(c, outputs, groups, weight.scales.dtype)
        self._zeros = None
        if weight.zeros is not None:
            self._zeros = Panels.by_column(c, outputs, groups, torch.uint8)
        self._row_scales = torch.empty(outputs)
        super().__init__(
            c,
            weight,
            bias,
            values=self._codes.address,
            scales=self._scales.address,
            zeros=self._zeros.address if self._zeros else None,
            row_scales=self._row_scales.data_ptr(),
            words=words,
            group=weight.group,
            bits=weight.code.bits,
            mantissa_bits=weight.code.mantissa_bits,
            scale_bytes=weight.scales.itemsize,
        )

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype is torch.float32:
            return PackedLinear.__call__(self, x)
        return PackedLinear.__call__(self, x.float()).to(x.dtype)

    def load(self, first: int, rows: Matrix) -> None:
        assert isinstance(rows, QuantizedWeight)
        self._codes.write(first, rows.codes)
        self._scales.write(first, rows.scales)
        self._row_scales[first : first + len(rows)] = rows.row_scales
        if self._zeros and rows.zeros is not None:
            self._zeros.write(first, rows.zeros)

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return 0


class Int4Linear(DequantizingLinear):
    """Lossy, with int4.c: inputs are rounded to 8 bits, in the weights' groups."""

    kernel_name = "int4_matmul"

    @staticmethod
    def can_hold(weight: QuantizedWeight) -> bool:
        is_plain = weight.zeros is None and weight.scales.dtype == torch.bfloat16
        return (weight.code, weight.group) == (INT4, INT4_GROUP) and is_plain

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return rows * -(-self._inputs // INT4_GROUP) * constant(c, "rounded_group_bytes")


class AmxBfloat16Linear(ExactLinear):
    """With Intel's matrix unit, AMX, which reads a value below 1e-38 as 0."""

    kernel_name = "amx_bfloat16_matmul"

    def __init__(self, c: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        self._panels = tiled_panels(len(weight), row_bytes=2 * weight.shape[1])
        super().__init__(c, weight, bias, values=self._panels.address)

    def weight_rows(self, outputs: Tensor) -> Tensor:
        return super().weight_rows(outputs)[:, : self._inputs]

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return 6 * _padded_values(rows, self._inputs)


class AmxInt8Linear(Int8Linear):
    """Gives its parent's very results. int4 would gain little: its sums are scaled too often."""

    kernel_name = "amx_int8_matmul"

    def _allocate(self, c: CDLL, outputs: int, inputs: int) -> Panels:
        return tiled_panels(outputs, row_bytes=inputs)

    def _scratch_bytes(self, c: CDLL, rows: int) -> int:
        return 2 * _padded_values(rows, self._inputs)


def tiled_panels(outputs: int, row_bytes: int) -> Panels:
    """In amx.c's order. A tile's row holds one 4-byte word of each of its outputs."""
    panels, steps = -(-outputs // (PANEL_TILES * TILE_OUTPUTS)), -(-row_bytes // TILE_BYTES)
    words = huge_pages.zeros((panels, steps, PANEL_TILES, TILE_ROWS, TILE_OUTPUTS), torch.int32)
    return Panels(words.permute(0, 2, 4, 1, 3), row_axes=3)


def _padded_values(rows: int, inputs: int) -> int:
    """With those that fill up the last tiles."""
    return (rows + TILE_ROWS) * (inputs + TILE_BYTES)
