"""Norms, rotation and gating. Each computes in float32, and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # elements a program, where a row can be cut


@triton.jit
def norm_kernel(
    x: tl.tensor,  # [rows, size]
    update: tl.tensor,  # the same, or None
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    dim = tl.arange(0, PADDED_SIZE)
    place, is_real = tl.program_id(0).to(tl.int64) * SIZE + dim, dim < SIZE
    gain = tl.load(weight + dim, is_real).to(tl.float32)
    values = tl.load(x + place, is_real, 0.0).to(tl.float32)
    if update is not None:
        values += tl.load(update + place, is_real, 0.0).to(tl.float32)
        tl.store(x + place, values, is_real)
    tl.store(
        out + place, values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps) * gain, is_real
    )


@torch.library.custom_op("dllm::rms_norm", mutates_args=["x", "out"])
def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
    assert x.is_contiguous() and (update is None or update.is_contiguous())
    rows, size = x.shape
    padded = triton.next_power_of_2(size)
    warps = min(8, max(1, padded // 256))  # two warps on one element would race to update it
    norm_kernel[(rows,)](x, update, weight, out, eps, size, padded, num_warps=warps)


@triton.jit
def rotation_kernel(
    x: tl.tensor,  # [rows, heads, size], rows `stride` apart
    cos: tl.tensor,  # [rows, pairs]
    sin: tl.tensor,
    weight: tl.tensor,  # [heads, size], or None
    stride: int,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # A lane holds a pair. Elements that don't turn are paired among themselves, at an angle of 0.
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    head = (tl.program_id(1) * OWN_HEADS + tl.arange(0, OWN_HEADS))[:, None]
    turns, is_real = lane < PAIRS, (head < HEADS) & (lane < SIZE // 2)
    first = head * SIZE + tl.where(turns, lane, lane + PAIRS)
    second = head * SIZE + tl.where(turns, lane + PAIRS, lane + SIZE // 2)
    c = tl.load(cos + row * PAIRS + lane, turns, 1.0)
    s = tl.load(sin + row * PAIRS + lane, turns, 0.0)
    a = tl.load(x + row * stride + first, is_real, 0.0).to(tl.float32)
    b = tl.load(x + row * stride + second, is_real, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / SIZE + eps)[:, None]
        a *= scale * tl.load(weight + first, is_real).to(tl.float32)
        b *= scale * tl.load(weight + second, is_real).to(tl.float32)
    tl.store(x + row * stride + first, a * c - b * s, is_real)
    tl.store(x + row * stride + second, b * c + a * s, is_real)


@torch.library.custom_op("dllm::rotate_", mutates_args=["x"])
def rotate_(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float) -> None:
    rows, heads, size = x.shape
    assert size % 2 == 0 and x.stride()[1:] == (size, 1)
    lanes = triton.next_power_of_2(size // 2)
    own_heads = max(1, TILE // lanes)
    rotation_kernel[rows, triton.cdiv(heads, own_heads)](
        x, cos, sin, weight, x.stride(0), eps, heads, size, cos.shape[1], own_heads, lanes
    )


@triton.jit
def gating_kernel(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * 2 * SIZE + dim, dim < SIZE, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * SIZE + SIZE + dim, dim < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + dim, gate * tl.sigmoid(gate) * up, dim < SIZE)


@torch.library.custom_op("dllm::silu_gated", mutates_args=["out"])
def silu_gated(gate_and_up: Tensor, out: Tensor) -> None:
    rows, size = out.shape
    gating_kernel[rows, triton.cdiv(size, TILE)](gate_and_up, out, size, TILE)
