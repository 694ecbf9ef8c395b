"""What each Triton kernel does, in plain torch, from the same arguments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear.quantized import Code, QuantizedWeight
from dllm_backend.kernels.noise import plain_noise_keys
from dllm_backend.kernels.rowwise import plain_rotate_
from dllm_backend.kernels.sampling import plain_sample
from dllm_backend.kernels.tiles import TILE_FIELDS
from dllm_backend.kernels.triton import attention, experts, linear, narrow, rowwise, sampling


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
    pool: Tensor | None,
    slots: Tensor | None,
) -> None:
    stored = 0 if pool is None else pool.shape[1]
    plain_rotate_(x[:, : x.shape[1] - stored // 2], cos, sin, weight, eps)
    if pool is not None:
        pool[slots] = x[:, -stored:]


def _linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    out: Tensor,
    gates: bool,
    adds: bool,
) -> None:
    result = F.linear(x if gain is None else F.rms_norm(x, x.shape[1:], gain, eps), weight, bias)
    if gates:
        _silu_gated(result, out)
    else:
        out.copy_(result + out if adds else result)


def _grouped_matmul(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat(list(map(F.linear, x.split(counts.tolist()), weights)))


def _narrow_matmul(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    row_scales: Tensor,
    bias: Tensor | None,
    counts: Tensor | None,
    out: Tensor,
    bits: int,
    mantissa_bits: int,
    group: int,
) -> None:
    code = Code(bits, mantissa_bits)
    weight = QuantizedWeight(code, x.shape[1], group, codes, scales, row_scales, zeros).widen()
    weight = weight.to(x.dtype)
    out.copy_(F.linear(x, weight, bias) if counts is None else _grouped_matmul(x, weight, counts))


PLAIN: dict[Any, Callable[..., Any]] = {
    attention.paged_attention: _attend,
    experts.grouped_matmul: _grouped_matmul,
    linear.fused_linear: _linear,
    narrow.narrow_matmul: _narrow_matmul,
    rowwise.rms_norm: _rms_norm,
    rowwise.rotate_: _rotate,
    rowwise.silu_gated: _silu_gated,
    sampling.noise_keys: plain_noise_keys,
    sampling.sample: lambda *inputs: tuple(plain_sample(*inputs)),
}
