"""Norms, rotation, gating and rounding. Each computes in float32, and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 1024  # elements per program, where a row can be cut
MAX_FP8 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
MIN_PEAK = tl.constexpr(1e-12)  # a row of zeros still needs a nonzero scale


@triton.jit
def norm_kernel(
    x: tl.tensor,  # [rows, size]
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
    scale = tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps)
    tl.store(out + place, values * scale * gain, is_real)


@torch.library.custom_op("dllm::rms_norm", mutates_args=["out"])
def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    assert x.is_contiguous()
    rows, size = x.shape
    padded = triton.next_power_of_2(size)
    warps = min(8, max(1, padded // 256))
    norm_kernel[(rows,)](x, weight, out, eps, size, padded, num_warps=warps)


def normalize(weight: Tensor, eps: float, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    rms_norm(x, weight, eps, out)
    return out


@triton.jit
def rotation_kernel(
    x: tl.tensor,  # [rows, heads, size], rows `stride` apart
    cos: tl.tensor,  # [rows, pairs]
    sin: tl.tensor,
    weight: tl.tensor,  # [heads that rotate, size], or None
    pool: tl.tensor,  # [slots, 2 * KV_HEADS, size]
    slots: tl.tensor,  # [rows]
    stride: int,
    eps: float,
    VALUES: tl.constexpr,  # as in `Heads`
    HEADS: tl.constexpr,  # with the values
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    # A lane holds a pair. Elements that don't rotate are paired among themselves, at an angle of 0.
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    head = (tl.program_id(1) * OWN_HEADS + tl.arange(0, OWN_HEADS))[:, None]
    rotates, is_real = lane < PAIRS, (head < HEADS) & (lane < SIZE // 2)
    first = head * SIZE + tl.where(rotates, lane, lane + PAIRS)
    second = head * SIZE + tl.where(rotates, lane + PAIRS, lane + SIZE // 2)
    c = tl.load(cos + row * PAIRS + lane, rotates, 1.0)
    s = tl.load(sin + row * PAIRS + lane, rotates, 0.0)
    is_value, source = head >= HEADS - KV_HEADS, x + row * stride
    if VALUES == "normed keys":
        source -= tl.where(is_value, KV_HEADS * SIZE, 0)
    a = tl.load(source + first, is_real, 0.0).to(tl.float32)
    b = tl.load(source + second, is_real, 0.0).to(tl.float32)
    plain_a, plain_b = a, b
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / SIZE + eps)[:, None]
        if VALUES != "raw":
            plain_a, plain_b = a * scale, b * scale
        a *= scale * tl.load(weight + first, is_real & ~is_value, 0.0).to(tl.float32)
        b *= scale * tl.load(weight + second, is_real & ~is_value, 0.0).to(tl.float32)
    a, b = tl.where(is_value, plain_a, a * c - b * s), tl.where(is_value, plain_b, b * c + a * s)
    is_query = head < HEADS - 2 * KV_HEADS
    tl.store(x + row * stride + first, a, is_real & is_query)
    tl.store(x + row * stride + second, b, is_real & is_query)
    stored = pool + ((tl.load(slots + row) + 1) * 2 * KV_HEADS - HEADS) * SIZE
    tl.store(stored + first, a, is_real & ~is_query)
    tl.store(stored + second, b, is_real & ~is_query)


@torch.library.custom_op("dllm::rotate_", mutates_args=["x", "pool"])
def rotate_(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    eps: float,
    values: str,
    pool: Tensor,
    slots: Tensor,
) -> None:
    """x's last heads are keys and values, and go to the pool. Values don't rotate."""
    rows, heads, size = x.shape
    kv_heads = pool.shape[1] // 2
    heads += kv_heads * (values == "normed keys")
    assert values == "raw" or weight is not None
    assert size % 2 == 0 and x.stride()[1:] == (size, 1)
    lanes = triton.next_power_of_2(size // 2)
    own_heads = max(1, TILE // lanes)
    rotation_kernel[rows, triton.cdiv(heads, own_heads)](
        *(x, cos, sin, weight, pool, slots, x.stride(0), eps),
        *(values, heads, kv_heads, size, cos.shape[1], own_heads, lanes),
    )


@triton.jit
def activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both kinds are the gate times a sigmoid, since tanh is one too."""
    inner = gate
    if ACTIVATION == "gelu":
        inner = gate * (1.5957691216 + 0.0713548163 * gate * gate)
    return gate * tl.sigmoid(inner)


@triton.jit
def gating_kernel(
    x: tl.tensor, out: tl.tensor, ACTIVATION: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + row * 2 * SIZE + dim, dim < SIZE, 0.0).to(tl.float32)
    up = tl.load(x + row * 2 * SIZE + SIZE + dim, dim < SIZE, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + dim, activate(gate, ACTIVATION) * up, dim < SIZE)


@torch.library.custom_op("dllm::gated", mutates_args=["out"])
def gated(activation: str, gate_and_up: Tensor, out: Tensor) -> None:
    rows, size = out.shape
    gating_kernel[rows, triton.cdiv(size, TILE)](gate_and_up, out, activation, size, TILE)


def gate(activation: str, gate_and_up: Tensor) -> Tensor:
    out = gate_and_up.new_empty(len(gate_and_up), gate_and_up.shape[1] // 2)
    gated(activation, gate_and_up.contiguous(), out)
    return out


@triton.jit
def rounding_kernel(
    x: tl.tensor,  # [rows, SIZE]
    codes: tl.tensor,
    steps: tl.tensor,  # [rows]
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    row, dim = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    values = tl.load(x + row * SIZE + dim, dim < SIZE, 0.0).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(values), 0), MIN_PEAK) / MAX_FP8
    tl.store(codes + row * SIZE + dim, (values / step).to(tl.float8e4nv), dim < SIZE)
    tl.store(steps + row, step)


@torch.library.custom_op("dllm::round_to_fp8", mutates_args=["codes", "steps"])
def round_to_fp8(x: Tensor, codes: Tensor, steps: Tensor) -> None:
    padded = triton.next_power_of_2(x.shape[1])
    warps = min(16, max(1, padded // 512))
    rounding_kernel[(len(x),)](x, codes, steps, x.shape[1], padded, num_warps=warps)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and float32 [rows, 1] steps to multiply them by."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    round_to_fp8(x.contiguous(), codes, steps := x.new_empty(len(x), 1, dtype=torch.float32))
    return codes, steps
