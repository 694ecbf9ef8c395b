"""A quantized matrix: codes and scales, read from any checkpoint or rounded from 16 bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_PEAK = 1e-12  # a row of zeros still needs a scale
INT4_GROUP = 32
# How many steps from zero a group's largest weight may lie. Beyond 8 it is clipped.
INT4_REACHES = (8.0, 7.5, 7.0, 8.5)
WEIGHTS_AT_ONCE = 1 << 18  # so that the float32 temporaries stay in the cache


class Code(NamedTuple):
    """A float has a sign, an exponent and a mantissa. An integer is stored above its zero point."""

    bits: int
    mantissa_bits: int = 0  # 0 for an integer

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1


INT4, INT8, FP4, FP8 = Code(4), Code(8), Code(4, 1), Code(8, 3)


@dataclass(frozen=True, slots=True)
class QuantizedWeight:
    """weight[n, k] = (the code's value - its zero point) * scales[n, k // group] * row_scales[n]

    Stacked experts have one more axis in front of every tensor.
    """

    code: Code
    inputs: int
    group: int  # a multiple of 8. The last may be cut short.
    codes: Tensor  # uint8 [out, bytes], with the first column in the lowest bits
    scales: Tensor  # [out, groups]: bfloat16, float32, or the bytes of FP8 as uint8
    row_scales: Tensor  # float32 [out]
    zeros: Tensor | None = None  # uint8 [out, groups]; without, an integer's zero is the middle

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: int | slice) -> "QuantizedWeight":
        """Some of a matrix's rows, or one of a stack's experts."""
        return _combine([self], lambda tensors: tensors[0][index])

    @property
    def format(self) -> tuple[object, ...]:
        """Matrices that agree in this can be joined."""
        optional = self.zeros is None, self.scales.is_floating_point()
        return self.code, self.inputs, self.group, self.codes.shape[-1], *optional

    def dequantize(self) -> Tensor:
        """float32 [out, in]."""
        codes = unpack_nibbles(self.codes) if self.code.bits == 4 else self.codes
        codes = codes[..., : self.inputs]
        if self.code == FP8:
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.code == FP4:
            # The sign and magnitude move to float16's places, whose exponent's bias is 14 more.
            bits = (codes & 8) << 4 | (codes & 7) << 1
            values = (bits.view(torch.int8).short() << 8).view(torch.float16).float().mul_(2**14)
        else:
            zeros = self.code.middle if self.zeros is None else self._by_column(self.zeros)
            values = codes.float().sub_(zeros)
        scales = self.scales
        if not scales.is_floating_point():
            scales = scales.view(torch.float8_e4m3fn).float()
        return values.mul_(self._by_column(scales)).mul_(self.row_scales[..., None])

    def columns(self, start: int, end: int) -> "QuantizedWeight":
        """A cut inside a group makes the groups smaller. Raises ValueError if they can't be."""
        if start % 8 or (end % 8 and end != self.inputs):
            raise ValueError("its quantized inputs can only be cut at multiples of 8")
        is_per_row = self.scales.shape[-1] == 1
        group = whole_row(end - start) if is_per_row else math.gcd(self.group, start)
        groups = torch.arange(start, end, group) // self.group
        return replace(
            self,
            inputs=end - start,
            group=group,
            codes=self.codes[..., start * self.code.bits // 8 : -(-end * self.code.bits // 8)],
            scales=self.scales[..., groups],
            zeros=None if self.zeros is None else self.zeros[..., groups],
        )

    def to(self, device: torch.device) -> "QuantizedWeight":
        return _combine([self], lambda tensors: tensors[0].to(device).contiguous())

    def clone(self) -> "QuantizedWeight":
        return _combine([self], lambda tensors: tensors[0].clone())

    def _by_column(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, -1)[..., : self.inputs]


Matrix = Tensor | QuantizedWeight


def whole_row(inputs: int) -> int:
    """The group of a matrix that has one scale per row."""
    return inputs + -inputs % 128


def pack_nibbles(values: Tensor) -> Tensor:
    """uint8 [..., n] -> [..., n / 2]."""
    values = F.pad(values, (0, values.shape[-1] % 2))
    return values[..., ::2] | values[..., 1::2] << 4


def unpack_nibbles(octets: Tensor) -> Tensor:
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def dequantize(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.dequantize()


def copy_rows(matrix: Matrix, first: int, rows: Matrix) -> None:
    """In place. Both have the same format."""
    own = matrix[first : first + len(rows)]
    for target, source in zip(tensors_of(own), tensors_of(rows), strict=True):
        target.copy_(source)


def empty_like(matrix: Matrix) -> Matrix:
    """Its format alone, which holds no memory."""
    return matrix.to(torch.device("meta"))


def tensors_of(matrix: Matrix) -> list[Tensor]:
    if isinstance(matrix, Tensor):
        return [matrix]
    zeros = [] if matrix.zeros is None else [matrix.zeros]
    return [matrix.codes, matrix.scales, matrix.row_scales, *zeros]


def describe(matrix: Matrix) -> str:
    """Its sizes and format. Matrices that one compiled kernel can read have the same."""
    sizes = f"{matrix.shape[-2]}x{matrix.shape[-1]}"
    if isinstance(matrix, Tensor):
        layout = "" if matrix.is_contiguous() else " transposed"
        return f"{sizes} {_type_name(matrix)}{layout}"
    code = f"{'fp' if matrix.code.mantissa_bits else 'int'}{matrix.code.bits}"
    zeros = "" if matrix.zeros is None else " and zero points"
    return f"{sizes} {code} with {_type_name(matrix.scales)} scales{zeros} per {matrix.group}"


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def join_rows(parts: Sequence[Matrix], axis: int = -2) -> Matrix | None:
    """None if their formats differ. Only plain tensors can be joined along another axis."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat(list(map(dequantize, parts)), axis)
    return _combine(alike, torch.cat) if (alike := _alike(parts)) else None


def stack(parts: Sequence[Matrix]) -> QuantizedWeight | None:
    """None unless all are quantized alike."""
    return _combine(alike, torch.stack) if (alike := _alike(parts)) else None


def _alike(parts: Sequence[Matrix]) -> list[QuantizedWeight]:
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    is_uniform = len(quantized) == len(parts) and len({part.format for part in quantized}) == 1
    return quantized if is_uniform else []


def _combine(
    parts: Sequence[QuantizedWeight], combine: Callable[[list[Tensor]], Tensor]
) -> QuantizedWeight:
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=combine([part.codes for part in parts]),
        scales=combine([part.scales for part in parts]),
        row_scales=combine([part.row_scales for part in parts]),
        zeros=combine(zeros) if zeros else None,
    )


def quantize(weight: Tensor, name: str) -> QuantizedWeight:
    rounding = {"int4": _to_int4, "int8": _to_int8, "fp8": _to_fp8}[name]
    at_once = WEIGHTS_AT_ONCE * (1 if weight.is_cpu else 64)
    pieces = weight.split(max(1, at_once // weight.shape[1]))
    joined = join_rows([rounding(piece.float()) for piece in pieces])
    assert isinstance(joined, QuantizedWeight)
    return joined


def _to_int8(weight: Tensor) -> QuantizedWeight:
    steps = weight.abs().amax(1).clamp_(min=MIN_PEAK) / 127
    codes = (weight / steps[:, None]).round_().add_(INT8.middle).to(torch.uint8)
    return by_row(INT8, codes, steps)


def _to_fp8(weight: Tensor) -> QuantizedWeight:
    most = torch.finfo(torch.float8_e4m3fn).max
    steps = weight.abs().amax(1).clamp_(min=MIN_PEAK) / most
    codes = (weight / steps[:, None]).clamp_(-most, most).to(torch.float8_e4m3fn)
    return by_row(FP8, codes.view(torch.uint8), steps)


def by_row(code: Code, codes: Tensor, steps: Tensor) -> QuantizedWeight:
    inputs, ones = codes.shape[1], torch.ones_like(steps)
    return QuantizedWeight(code, inputs, whole_row(inputs), codes, steps[:, None], ones)


def _to_int4(weight: Tensor) -> QuantizedWeight:
    """Each group takes, of a few scales, the one that leaves the least squared error."""
    outputs, inputs = weight.shape
    groups = F.pad(weight, (0, -inputs % INT4_GROUP)).view(outputs, -1, INT4_GROUP)
    least, most = groups.aminmax(dim=2, keepdim=True)
    # The codes reach further below zero than above, so a scale's sign puts the peak there.
    peak = least.where(-least > most, most)
    peak = peak.where(peak.abs() > MIN_PEAK, MIN_PEAK)

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-8, 7)

    best, best_error = peak, torch.full_like(peak, torch.inf)
    for reach in INT4_REACHES:
        codes = rounded(peak / -reach)
        product, square = (codes * groups).sum(2, True), codes.square_().sum(2, True).clamp_(min=1)
        error = -product * product / square  # less a constant, after a least-squares fit
        best = (product / square).where(error < best_error, best)
        best_error = error.minimum(best_error)
    scales = best.where(best != 0, MIN_PEAK).bfloat16()
    codes = pack_nibbles(rounded(scales.float()).add_(INT4.middle).to(torch.uint8).flatten(1))
    ones = weight.new_ones(outputs)
    return QuantizedWeight(INT4, inputs, INT4_GROUP, codes, scales[..., 0], ones)
