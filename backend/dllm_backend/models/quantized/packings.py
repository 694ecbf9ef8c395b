"""How each tool lays out a layer's codes, scales and zero points. All come out by row."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import (
    FP4,
    FP8,
    INT4,
    pack_nibbles,
    unpack_nibbles,
    whole_row,
)
from dllm_backend.models.quantized.schemes import Packing, Scheme
from dllm_backend.models.quantized.unread import PackedCodes

SCALE_TYPES = [torch.float32, torch.bfloat16, torch.float16]
SCALE_TYPES += torch.float8_e4m3fn, torch.float8_e8m0fnu
SCALE_NAMES = "weight_scale", "weight_scale_inv", "scale", "scales"  # all of them multiply
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, among the fields of their word


class Parts:
    """One layer's tensors, by the ends of their names. Each is handed out once."""

    def __init__(self, layer: str, tensors: Mapping[str, Tensor]) -> None:
        self.layer, self.left = layer, dict(tensors)

    def first_of(self, *parts: str) -> str:
        return next((part for part in parts if part in self.left), parts[0])

    def take(
        self, part: str, kinds: Collection[torch.dtype], shape: tuple[int, ...] | None = None
    ) -> Tensor:
        """Without `shape`, any matrix. With it, tools may add or drop axes of size 1."""
        if (tensor := self.left.pop(part, None)) is None:
            raise StartupError(
                f"the checkpoint lacks the tensor {self.layer}.{part}, which its quantization "
                "config calls for; see that config.json belongs to these safetensors files"
            )
        fits = tensor.ndim == 2 if shape is None else _squeezed(tensor.shape) == _squeezed(shape)
        if not fits or tensor.dtype not in kinds:
            wanted = "a matrix" if shape is None else f"of shape {list(shape)}"
            raise self.refusal(
                part,
                f"is {tensor.dtype} of shape {list(tensor.shape)}, but by the quantization config "
                f"it is {next(iter(kinds))} or the like, {wanted}",
            )
        return tensor if shape is None else tensor.view(shape)

    def refusal(self, part: str, reason: str) -> StartupError:
        return StartupError(f"the tensor {self.layer}.{part} {reason}")

    def check_width(self, part: str, codes: Tensor, axis: int, inputs: int, packed: int) -> None:
        """`packed` inputs lie in each element along that axis."""
        if codes.shape[axis] != -(-inputs // packed):
            raise self.refusal(
                part,
                f"has shape {list(codes.shape)}, which is not {inputs} inputs at {packed} to an "
                "element; see that config.json belongs to it",
            )


class Unpacked(NamedTuple):
    inputs: int
    codes: PackedCodes
    scales: Tensor  # [blocks down, blocks across]
    zeros: Tensor | None = None  # uint8, in the same shape


def block_of(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int]:
    rows, columns = scheme.block
    return rows or outputs, min(columns or whole_row(inputs), whole_row(inputs))


def fields_of(words: Tensor, bits: int) -> Tensor:
    """[..., n] of any integer type -> uint8 [..., fields], lowest first."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else unpack_nibbles(octets)


def _by_row(parts: Parts, scheme: Scheme, inputs: int | None) -> Unpacked:
    code, name = scheme.code, parts.first_of("weight", "weight_packed")
    kinds = {FP8: [torch.float8_e4m3fn], FP4: [torch.uint8]}.get(code, [torch.int8, torch.int32])
    codes = parts.take(name, kinds)
    packed = 1 if codes.dtype == torch.int8 else 8 * codes.element_size() // code.bits
    if (declared := parts.left.pop("weight_shape", None)) is not None:
        inputs = inputs or int(declared[-1])
    parts.check_width(name, codes, 1, inputs := inputs or codes.shape[1] * packed, packed)

    def unpack(piece: Tensor) -> Tensor:
        if piece.dtype != torch.int8:
            return piece.view(torch.uint8)
        values = piece.view(torch.uint8) + code.middle  # which wraps around
        if code == INT4 and values.max() > 15:
            raise parts.refusal(name, "has values beyond the 4 bits of the quantization config")
        return pack_nibbles(values) if code == INT4 else values

    grid = _grid(scheme, len(codes), inputs)
    scales, zeros = _scales(parts, scheme, grid), _zeros(parts, scheme, grid)
    return Unpacked(inputs, PackedCodes(codes, 1, packed, unpack), scales, zeros)


def _paired_rows(parts: Parts, scheme: Scheme, inputs: int | None) -> Unpacked:
    """ModelOpt's int4: a byte holds two rows' values, in two's complement."""
    stored = parts.take("weight", [torch.uint8])
    parts.check_width("weight", stored, 1, inputs := inputs or stored.shape[1], 1)
    parts.left.pop("weight_scale_2", None)  # for kernels that go by way of FP8

    def unpack(piece: Tensor) -> Tensor:
        values = fields_of(piece, 4).view(*piece.shape, 2).mT.flatten(0, 1)
        return pack_nibbles(values ^ INT4.middle)

    scales = _scales(parts, scheme, _grid(scheme, 2 * len(stored), inputs))
    return Unpacked(inputs, PackedCodes(stored, 2, 1, unpack), scales)


def _gptq(parts: Parts, scheme: Scheme, inputs: int | None) -> Unpacked:
    """Everything is transposed. Codes are packed along the inputs, and zeros along the outputs."""
    bits, stored = scheme.code.bits, parts.take("qweight", [torch.int32])
    inputs = inputs or len(parts.left.get("g_idx", ())) or len(stored) * 32 // bits
    parts.check_width("qweight", stored, 0, inputs, 32 // bits)
    outputs, groups = _grid(scheme, stored.shape[1], inputs)
    words = parts.take("qzeros", [torch.int32], (groups, -(-outputs * bits // 32)))
    if scheme.packing == "gptq":  # this version took 1 from each field, by one subtraction a word
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = fields_of(words, bits)[:, :outputs].T
    offsets = {int(own) - scheme.code.middle for own in zeros.aminmax()}
    if scheme.is_symmetric and offsets in ({-1}, {1}):
        raise parts.refusal("qzeros", "is off by one; correct checkpoint_format in config.json")
    is_centred = scheme.is_symmetric and offsets == {0}
    scales = parts.take("scales", SCALE_TYPES, (groups, outputs)).T
    codes = PackedCodes(stored.T, 1, 32 // bits, partial(fields_of, bits=8))
    return Unpacked(inputs, codes, scales, None if is_centred else zeros)


def _awq(parts: Parts, scheme: Scheme, inputs: int | None) -> Unpacked:
    """Everything is transposed, and packed along the outputs in an order of its own."""

    def unpack(words: Tensor) -> Tensor:
        return fields_of(words, 4).view(len(words), -1, 8)[..., AWQ_PLACES].flatten(1).T

    stored = parts.take("qweight", [torch.int32])
    parts.check_width("qweight", stored, 0, inputs := inputs or len(stored), 1)
    outputs, groups = _grid(scheme, 8 * stored.shape[1], inputs)
    zeros = unpack(parts.take("qzeros", [torch.int32], (groups, outputs // 8)))
    scales = parts.take("scales", SCALE_TYPES, (groups, outputs)).T
    codes = PackedCodes(stored.T, 8, 1, lambda piece: pack_nibbles(unpack(piece.T)).contiguous())
    return Unpacked(inputs, codes, scales, zeros)


def _scales(parts: Parts, scheme: Scheme, grid: tuple[int, int]) -> Tensor:
    name = parts.first_of(*SCALE_NAMES)
    if not scheme.scales_are_exponents:
        return parts.take(name, SCALE_TYPES, grid)
    exponents = parts.take(name, [torch.uint8], grid)
    return (exponents.short() << 7).view(torch.bfloat16)  # whose exponent has the same bias


def _zeros(parts: Parts, scheme: Scheme, grid: tuple[int, int]) -> Tensor | None:
    name, code = "weight_zero_point", scheme.code
    stored = parts.left.get(name)
    if scheme.is_symmetric:
        if stored is not None and parts.left.pop(name).float().any():  # older files store zeros
            raise parts.refusal(name, "is not 0, but the quantization is symmetric")
        return None
    if stored is not None and stored.dtype == torch.int32:  # packed down the rows
        words = parts.take(name, [torch.int32], (-(-grid[0] * code.bits // 32), grid[1]))
        return fields_of(words.T, code.bits).T[: grid[0]]
    return parts.take(name, [torch.int8], grid).view(torch.uint8) + code.middle


def _grid(scheme: Scheme, outputs: int, inputs: int) -> tuple[int, int]:
    rows, columns = block_of(scheme, outputs, inputs)
    return -(-outputs // rows), -(-inputs // columns)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


UNPACK: dict[Packing, Callable[[Parts, Scheme, int | None], Unpacked]] = {
    "by row": _by_row,
    "paired rows": _paired_rows,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
}
