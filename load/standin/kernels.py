"""What each Triton kernel does, in plain torch, from the same arguments."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.attention.context import TILE_FIELDS
from dllm_backend.kernels.attention.layer import plain_rotate_
from dllm_backend.kernels.cuda import (
    attention,
    linear,
    matmul,
    routing,
    rowwise,
    sampling,
    weights,
)
from dllm_backend.kernels.experts import plain_mix, plain_route
from dllm_backend.kernels.linear.quantized import Code, QuantizedWeight
from dllm_backend.kernels.sampling import plain_noise_keys, plain_sample


def _attend(
    q: Tensor,
    pool: Tensor,
    tiles: Tensor,
    pages: Tensor,
    visible_until: Tensor,
    window_end: Tensor,
    arrivals: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    page_size: int,
    stages: int,
) -> None:
    listed = tiles[1 : 1 + TILE_FIELDS * int(tiles[0])].view(-1, TILE_FIELDS)
    for first, count, first_page, _, _, start, end, distance in listed[listed[:, 3] == 0].tolist():
        rows = slice(first, first + count)
        keys = torch.arange(int(visible_until[rows].max()))
        sees = keys < visible_until[rows, None]
        if window:
            sees &= keys >= window_end[rows, None] - window
        keys[start:end] += distance
        slots = pages[first_page + keys // page_size] * page_size + keys % page_size
        k, v = pool[slots].transpose(0, 1).chunk(2)
        own = q[rows].transpose(0, 1)
        mixed = F.scaled_dot_product_attention(own, k, v, sees, scale=scale, enable_gqa=True)
        out[rows] = mixed.transpose(0, 1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(F.rms_norm(x, x.shape[1:], weight, eps))


def _silu_gated(gate_and_up: Tensor, out: Tensor) -> None:
    gate, up = gate_and_up.chunk(2, 1)
    torch.mul(F.silu(gate), up, out=out)


def _rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    eps: float,
    pool: Tensor,
    slots: Tensor,
) -> None:
    stored = pool.shape[1]
    plain_rotate_(x[:, : x.shape[1] - stored // 2], cos, sin, weight, eps)
    pool[slots] = x[:, -stored:]


def _dequantize(*operands: Any, like: Tensor) -> Tensor:
    codes, scales, zeros, row_scales, (bits, mantissa_bits, group) = operands
    if scales is None:
        return cast(Tensor, codes)
    code = Code(bits, mantissa_bits)
    inputs = like.shape[1]
    weight = QuantizedWeight(code, inputs, group, codes, scales, row_scales, zeros)
    return weight.dequantize().to(like.dtype)


def _linear(x: Tensor, *arguments: Any) -> None:
    *operands, bias, gain, eps, out, gates, adds, _ = arguments
    normed = x if gain is None else F.rms_norm(x, x.shape[1:], gain, eps)
    result = F.linear(normed, _dequantize(*operands, like=x), bias)
    if gates:
        _silu_gated(result, out)
    else:
        out.copy_(result + out if adds else result)


def _matmul(x: Tensor, *arguments: Any) -> None:
    *operands, bias, counts, out, _ = arguments
    weight = _dequantize(*operands, like=x)
    if counts is None:
        out.copy_(F.linear(x.to(out.dtype), weight.to(out.dtype), bias))
    else:
        torch.cat(list(map(F.linear, x.split(counts.tolist()), weight)), out=out)


def _dequantize_into(*arguments: Any) -> None:
    *operands, out = arguments
    out.copy_(_dequantize(*operands, like=out))


def _round_to_fp8(x: Tensor, codes: Tensor, steps: Tensor) -> None:
    steps.copy_(x.float().abs().amax(1, keepdim=True).clamp_(min=1e-12) / 448)
    codes.copy_(x / steps)


PLAIN: dict[Any, Callable[..., Any]] = {
    attention.paged_attention: _attend,
    linear.fused_linear: _linear,
    matmul.matmul: _matmul,
    routing.mix: plain_mix,
    routing.route: plain_route,
    rowwise.rms_norm: _rms_norm,
    rowwise.rotate_: _rotate,
    rowwise.round_to_fp8: _round_to_fp8,
    rowwise.silu_gated: _silu_gated,
    sampling.noise_keys: plain_noise_keys,
    sampling.sample: lambda *inputs: tuple(plain_sample(*inputs)),
    weights.dequantize: _dequantize_into,
}
