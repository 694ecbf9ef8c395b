"""Rounds a 16-bit matrix to the format that the setting `quantization` names."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.quantized import (
    FP8,
    INT4,
    INT8,
    Code,
    QuantizedWeight,
    join_rows,
    pack_nibbles,
    whole_row,
)

MIN_PEAK = 1e-12  # a row of zeros still needs a scale
INT4_GROUP = 32
# How many steps from zero a group's largest weight may lie. Beyond 8 it is clipped.
INT4_REACHES = (8.0, 7.5, 7.0, 8.5)
WEIGHTS_AT_ONCE = 1 << 18  # so that the float32 temporaries stay in the cache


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
    return _by_row(INT8, codes, steps)


def _to_fp8(weight: Tensor) -> QuantizedWeight:
    most = torch.finfo(torch.float8_e4m3fn).max
    steps = weight.abs().amax(1).clamp_(min=MIN_PEAK) / most
    codes = (weight / steps[:, None]).clamp_(-most, most).to(torch.float8_e4m3fn)
    return _by_row(FP8, codes.view(torch.uint8), steps)


def _by_row(code: Code, codes: Tensor, steps: Tensor) -> QuantizedWeight:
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
    return QuantizedWeight(
        INT4, inputs, INT4_GROUP, codes, scales[..., 0], weight.new_ones(outputs)
    )
