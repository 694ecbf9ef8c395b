"""A linear layer's fast kernels on a GPU: ours in the Triton language, and torch's special ones.

All but torch's int4 read the weights as they lie, so each class of rows can have its own.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.base import LinearSpec, Matmul, Projection
from dllm_backend.kernels.linear.quantized import FP8, INT4, Matrix, QuantizedWeight
from dllm_backend.kernels.operation import Candidate
from dllm_backend.kernels.target import ADA, AMPERE, Target

ROW_BOUNDS = 8, 16, 32, 64, 128, 256, 512
INPUTS_IN_FP8 = 0.15  # the tolerance of a kernel that rounds them so
# These only order and prune the lists. Up to the first, a pass is bound by reading the weights.
# Past the second it is bound by arithmetic, where cuBLAS should gain more than dequantizing costs.
FEW_ROWS, MANY_ROWS = 64, 256


def gpu_candidates(
    spec: LinearSpec, target: Target, max_rows: int
) -> Iterator[Candidate[Projection]]:
    weight, is_head = spec.weight, spec.out_dtype != target.dtype
    if target.has_triton:
        yield from _in_triton(spec, target, max_rows)
    if target.capability < AMPERE:
        return
    if isinstance(weight, Tensor):
        if is_head:
            yield spec.unfused("torch-float32-out", partial(Float32Head, weight))
    elif max_rows <= FEW_ROWS and not is_head and Int4PackMatmul.can_hold(weight, target):
        yield spec.unfused("torch-int4", partial(Int4PackMatmul, weight, spec.bias))


def _in_triton(spec: LinearSpec, target: Target, max_rows: int) -> Iterator[Candidate[Projection]]:
    from dllm_backend.kernels.cuda import layers, linear, matmul

    weight, bias, is_head = spec.weight, spec.bias, spec.out_dtype != target.dtype
    # DiffusionGemma also multiplies by its embedding's transpose, which only cuBLAS reads.
    is_readable = not isinstance(weight, Tensor) or weight.is_contiguous()
    if max_rows <= linear.MAX_ROWS and is_readable and not is_head:
        is_quantized = isinstance(weight, QuantizedWeight)
        for tile in linear.tiles_for(max_rows, len(weight), is_quantized, target.dtype):
            yield Candidate(f"fused {tile}", partial(layers.FusedLinear, spec, tile))
    if isinstance(weight, Tensor):
        return
    if max_rows > linear.MAX_ROWS and not is_head and may_round_to_fp8(weight, target):
        yield spec.unfused("torch-fp8", partial(layers.Fp8Matmul, weight, bias), INPUTS_IN_FP8)
    found: list[Candidate[Projection]] = [
        Candidate(f"tiled {tile}", partial(layers.TiledLinear, spec, tile, target.max_rows))
        for tile in matmul.split_tiles_for(max_rows, len(weight), weight.inputs, target.dtype)
    ]
    if max_rows > FEW_ROWS and not is_head:  # a head is too large to be dequantized whole
        whole = spec.unfused("dequantizing", partial(layers.DequantizingMatmul, weight, bias))
        found.insert(0 if max_rows > MANY_ROWS else len(found), whole)
    yield from found


def may_round_to_fp8(weight: Matrix, target: Target) -> bool:
    if isinstance(weight, Tensor):
        return False
    is_wanted = (target.quantization, target.dtype) == ("fp8", torch.bfloat16)
    is_by_row = weight.code == FP8 and weight.scales.shape[-1] == 1
    is_aligned = all(size % 16 == 0 for size in weight.shape)
    return is_wanted and is_by_row and is_aligned and target.capability >= ADA


class Float32Head(Matmul):
    """16-bit weights and inputs, and float32 outputs."""

    def __init__(self, weight: Tensor) -> None:
        self._columns = weight.T

    def __call__(self, x: Tensor) -> Tensor:
        if x.is_cpu:  # where the CUDA path is rehearsed, and torch has no such matmul
            return x.float() @ self._columns.float()
        return torch.mm(x, self._columns, out_dtype=torch.float32)


class Int4PackMatmul(Matmul):
    """torch's int4 matmul, on a copy of the weights in its own layout."""

    INNER_TILES = 8  # of 16 inputs

    @classmethod
    def can_hold(cls, weight: QuantizedWeight, target: Target) -> bool:
        outputs, inputs = weight.shape
        is_plain = weight.code == INT4 and weight.zeros is None and weight.group in (32, 64, 128)
        is_aligned = outputs % 16 == 0 and inputs % (16 * cls.INNER_TILES) == 0
        is_bfloat16 = weight.scales.dtype == target.dtype == torch.bfloat16
        return is_plain and is_aligned and is_bfloat16 and target.may_copy_weights

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._packed, self._scales_and_zeros = self._pack()
        is_rehearsal = weight.codes.is_cpu
        self._multiply = (
            torch._weight_int4pack_mm_for_cpu if is_rehearsal else torch._weight_int4pack_mm
        )

    def __call__(self, x: Tensor) -> Tensor:
        group = self._weight.group
        out = self._multiply(x.contiguous(), self._packed, group, self._scales_and_zeros)
        return out if self._bias is None else out.add_(self._bias)

    def load(self, first: int, rows: Matrix) -> None:
        """The shared weights have those rows by now."""
        for held, new in zip((self._packed, self._scales_and_zeros), self._pack(), strict=True):
            held.copy_(new)

    def tensors(self) -> list[Tensor]:
        return [self._packed, self._scales_and_zeros]

    def _pack(self) -> tuple[Tensor, Tensor]:
        weight = self._weight
        scales = (weight.scales * weight.row_scales[:, None]).bfloat16().T
        first, second = weight.codes & 15, weight.codes >> 4
        if weight.codes.is_cpu:  # where the CUDA path is rehearsed
            codes = torch.stack([first, second], 2).flatten(1).int()
            packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        else:
            packed = torch._convert_weight_to_int4pack(first << 4 | second, self.INNER_TILES)
        return packed, F.pad(scales[..., None], (0, 1)).contiguous()
