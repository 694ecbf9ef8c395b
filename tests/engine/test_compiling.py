"""Each Triton kernel compiles for A100, Ada and H100 cards, at the real families' shapes."""

import pytest
import torch

from dllm_backend.kernels.experts import StackedLinear
from dllm_backend.kernels.linear import cuda
from dllm_backend.kernels.linear.quantized import stack
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.kernels.tiles import MOST_SPLIT_TILES
from dllm_backend.kernels.triton import attention, routing, rowwise, sampling
from support.compiling import compiled_for
from support.narrow import random_weight

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # the most that one program may have
# heads, key heads, head size
HEADS = {
    "SDAR-1.7B": (16, 8, 128),
    "SDAR-8B": (32, 8, 128),
    "LLaDA-8B": (32, 32, 128),
    "Dream": (28, 4, 128),
    "SmolLM2": (9, 3, 64),
    "DiffusionGemma, sliding": (16, 8, 256),
    "DiffusionGemma, global": (16, 2, 512),
}


@pytest.fixture(params=SHARED_BYTES)
def compiled(request):
    with compiled_for(request.param) as kernels:
        yield kernels


def check(kernels, count):
    assert len(kernels) == count
    for kernel in kernels:
        assert f"sm_{kernel.capability}" in kernel.asm["ptx"]
        assert kernel.shared_bytes <= SHARED_BYTES[kernel.capability], kernel.name
        assert kernel.spilled_bytes == 0 or kernel.capability != 90, kernel.name


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def longs(*shape):
    return torch.empty(shape, dtype=torch.long)


@pytest.mark.parametrize("family", HEADS)
def test_attention_and_rotation(compiled, family):
    heads, kv_heads, size = HEADS[family]
    qkv, pool, rows = half(8, heads + 2 * kv_heads, size), half(16, 2 * kv_heads, size), longs(8)
    angles, gain = torch.empty(8, size // 2), half(heads + kv_heads, size)
    rowwise.rotate_(qkv, angles, angles, gain, 1e-6, pool, rows)
    plan = longs(64), longs(64), rows, rows, longs(MOST_SPLIT_TILES * heads).int()
    window = 1024 * ("sliding" in family)
    attention.paged_attention(qkv[:, :heads], pool, *plan, half(8, heads, size), 0.1, window, 16)
    check(compiled, 2)


def layer(weight, bias=None):
    return cuda.make_cuda_linear(weight, bias, may_round=False)


@pytest.mark.parametrize(("hidden", "fused", "mlp"), [(2048, 4096, 6144), (3584, 4608, 18944)])
def test_a_layers_other_kernels(compiled, hidden, fused, mlp):
    x, norm, inner = half(4, hidden), RmsNorm(half(hidden), 1e-6), half(4, mlp)
    layer(half(fused, hidden), half(fused)).after_norm(x, norm)
    layer(half(2 * mlp, hidden)).gated_after_norm(half(16, hidden), norm)
    layer(half(hidden, mlp)).add_to(x, inner)
    rowwise.rms_norm(x, norm.weight, 1e-6, half(4, hidden))
    rowwise.silu_gated(half(4, 2 * mlp), inner)
    check(compiled, 5)


@pytest.mark.parametrize("rows", [32, 8192, 32768])
def test_experts(compiled, rows):
    StackedLinear(half(256, 1024, 2048))(half(rows, 2048), longs(256))
    check(compiled, 1)


def test_routing_and_mixing(compiled):
    routing.route(longs(32, 8), longs(256), longs(256), longs(32, 8))
    routing.mix(half(256, 2048), longs(32, 8), torch.empty(32, 8), half(32, 2048))
    check(compiled, 2)


@pytest.mark.parametrize("layout", ["int4", "int8 with zeros", "fp8 by row", "fp4"])
def test_narrow_matmuls(compiled, layout):
    """At the widths of DiffusionGemma's experts, which are no multiples of 128."""
    weight = random_weight(layout, 2816, 704)
    layer(weight).gated_after_norm(half(16, 704), RmsNorm(half(704), 1e-6))
    for rows in (4, 256, cuda.WIDENED_ROWS):
        layer(weight, half(2816))(half(rows, 704))
    StackedLinear(stack([weight] * 2))(half(32, 704), longs(128))
    check(compiled, 5)


@pytest.mark.parametrize("outputs", [2048, 8224])
@pytest.mark.parametrize("layout", ["int4 with zeros", "int8 with zeros"])
def test_the_largest_narrow_tiles_fit_the_smallest_shared_memory(layout, outputs):
    """A matrix must be this wide for its loop to hold several turns at once."""
    narrow, norm = layer(random_weight(layout, outputs, 3072)), RmsNorm(half(3072), 1e-6)
    with compiled_for(89) as kernels:
        for rows in (8, cuda.FUSED_ROWS):
            narrow.after_norm(half(rows, 3072), norm)
    check(kernels, 2)


@pytest.mark.parametrize("capability", [89, 90])
def test_rounding_to_fp8(capability):
    codes = torch.empty(32, 18944, dtype=torch.float8_e4m3fn)
    with compiled_for(capability) as kernels:
        rowwise.round_to_fp8(half(32, 18944), codes, torch.empty(32, 1))
    check(kernels, 1)


@pytest.mark.parametrize("vocab_size", [151936, 262144])
def test_the_sampler(compiled, vocab_size):
    sampling.sample(torch.empty(4, vocab_size), torch.empty(4), torch.empty(4, 4), longs(4).int())
    records = longs(2, 33)
    sampling.noise_keys(records[:, 6:7], longs(2, 4), records[:, 1:2])
    check(compiled, 2)
