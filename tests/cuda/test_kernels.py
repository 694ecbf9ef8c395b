"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dllm_backend.kernels import target
from dllm_backend.kernels.attention.bucketed import BucketedAttention
from dllm_backend.kernels.attention.context import (
    KVContext,
    Rows,
    Tiling,
    cut_into_tiles,
    pad_rows,
    sample_rows,
)
from dllm_backend.kernels.attention.layer import STAGES, Attention, Heads, Rotation, plain_rotate_
from dllm_backend.kernels.cuda.attention import attend
from dllm_backend.kernels.cuda.layers import Fp8Matmul
from dllm_backend.kernels.cuda.rowwise import rotate_
from dllm_backend.kernels.cuda.sampling import noise_keys, sample
from dllm_backend.kernels.linear import make_head, make_linear
from dllm_backend.kernels.linear.base import Neighbours
from dllm_backend.kernels.linear.quantized import (
    INT4,
    INT8,
    QuantizedWeight,
    dequantize,
    quantize,
)
from dllm_backend.kernels.mixture.router import Router, RoutingRule, plain_route
from dllm_backend.kernels.operation import find_fault
from dllm_backend.kernels.residual import AddParts, BranchScales, JoinBranches, Sandwich
from dllm_backend.kernels.rowwise import Gate, RmsNorm
from dllm_backend.kernels.sampling import numpy_noise_keys
from dllm_backend.kernels.tempering import Softcap, Tempering
from dllm_backend.workers.canvas_kernels import CanvasKernels
from support import sampler
from support.kernels import Unchecked, built
from support.matrices import LAYOUTS, random_weight
from support.mixtures import ACTIVATIONS, make_experts, mixed, skewed_routes
from support.rows import straddling_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# The interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.half
TOLERANCES = [(torch.float32, 1e-4), (HALF, 4e-2)]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(sum(shape)))).to(
        DEVICE, dtype
    )


def on(dtype):
    return Unchecked(DEVICE, dtype)


def tried(operation, rows):
    """The default, and torch's. Other tiles have their own tests, since each must be compiled."""
    found = built(operation, rows)
    return [found[name] for index, name in enumerate(found) if index == 0 or "torch" in name]


@pytest.fixture(params=["this card"] if ON_GPU else [(8, 0), (9, 0)])
def each_card(request):
    """Hopper's tiles are taller, and its widest heads are cut in two."""
    with mock.patch.object(
        target,
        "capability",
        side_effect=None if ON_GPU else lambda _: request.param,
        wraps=target.capability,
    ):
        yield


def check_attention(rows, heads, kv_heads, size, window, padding, dtype, tolerance):
    shape = len(rows.pages) * rows.page_size + 1, 2 * kv_heads, size
    pool = torch.full(shape, torch.nan, device=DEVICE, dtype=dtype)
    for index, start in enumerate(rows.ends - rows.counts):
        pool[rows.slots(index, np.arange(start))] = noise(start, *shape[1:], dtype=dtype)
    count, scale = len(rows.positions), 1.5 / size**0.5
    q, kv = noise(count + padding, heads + shape[1], size, dtype=dtype).tensor_split([heads], 1)
    plain = BucketedAttention(rows, [pool.float().clone()])
    expected = plain(0, q[:count].float(), kv[:count].float(), scale, window)

    tiling = Heads(heads, kv_heads, size, 0, scale, window).tiling(on(dtype).target)
    padded = pad_rows(rows, padding, tiling, DEVICE)
    pool[padded.slots] = kv
    out = attend(q, pool, padded, scale, window, STAGES[0]).float()
    torch.testing.assert_close(out, F.pad(expected, (0, 0, 0, padding)), atol=tolerance, rtol=0)
    assert not padded.arrivals.any()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "padding"),
    # Then come the head sizes and groups of SDAR, Dream and DiffusionGemma's two layers.
    [
        (9, 3, 24, 0, 45),
        (4, 2, 128, 0, 0),
        (14, 2, 128, 0, 3),
        (2, 1, 256, 21, 0),
        (8, 1, 512, 0, 0),
        (20, 1, 512, 0, 1),
    ],
)
def test_attention_with_blocks_that_straddle_tiles_and_pages(
    heads, kv_heads, size, window, padding, dtype, tolerance, each_card
):
    check_attention(straddling_rows(), heads, kv_heads, size, window, padding, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("prompt", "window"), [(4, 0), (4, 600), (520, 0)])
def test_long_contexts_are_split_however_many_rows_a_pass_has(prompt, window, dtype, tolerance):
    rows = sample_rows(starts=[0, 1200, 610], ends=[prompt, 1204, 618], block=4, page_size=16)
    parts = cut_into_tiles(rows, len(rows.positions), 0, Tiling(64, 2, window))[:, 4]
    assert parts.max() == (2 if window else 4) and parts.min() == 1
    check_attention(rows, 2, 1, 128, window, 0, dtype, tolerance)


def test_more_tiles_than_programs():
    """Segments of one row, each of which sees one key."""
    ones, each = np.ones(40, np.int64), np.arange(40)
    rows, kv = Rows(ones, ones, each, each, each, 1, each, 0 * each, ones, ones), noise(40, 2, 16)
    out = attend(noise(40, 1, 16), kv, pad_rows(rows, 0, Tiling(16, 1), DEVICE), 1.0, 0, STAGES[0])
    torch.testing.assert_close(out, kv[:, 1])


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("pairs", "is_normed"), [(64, True), (32, False)])
def test_norm_rotation_and_the_cache_store_in_one_kernel(pairs, is_normed, dtype, tolerance):
    rows = sample_rows(starts=[0, 0], ends=[5, 2], block=4, page_size=4)
    qkv, angles = noise(7, 8, 128, dtype=dtype), noise(7, pairs)
    gain = noise(6, 128, dtype=dtype) if is_normed else None
    turned = qkv.float().clone()
    plain_rotate_(turned[:, :6], angles.cos(), angles.sin(), gain, 0.1)
    pool, plain_pool = torch.zeros(2, 13, 4, 128, device=DEVICE)
    expected = BucketedAttention(rows, [plain_pool])(0, *turned.split(4, 1), 128**-0.5)
    rotation, pool = Rotation(angles.cos(), angles.sin()), pool.to(dtype)
    layer = Attention(on(dtype), 0, Heads(4, 2, 128, pairs, 128**-0.5, gain=gain, eps=0.1))
    out = layer(qkv, rotation, KVContext(rows, [pool], pad_rows(rows, 0, Tiling(64, 2), DEVICE)))
    torch.testing.assert_close(pool, plain_pool.to(dtype))
    torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=0)


def check_layer(weight, bias, rows, dtype, **tolerances):
    """Alone, and with each of its neighbours."""
    (outputs, inputs), wide = weight.shape, dequantize(weight).float()
    x, residual = noise(rows, inputs, dtype=dtype), noise(rows, outputs, dtype=dtype)
    norm, gating = (
        RmsNorm(on(dtype), noise(inputs, dtype=dtype), 0.1),
        Gate(on(dtype), outputs // 2),
    )
    gelu = Gate(on(dtype), outputs // 2, "gelu")
    normed = F.rms_norm(x.float(), [inputs], norm.weight.float(), 0.1)
    bias = None if bias is None else bias.float()
    plain, after_norm = (F.linear(v, wide, bias) for v in (x.float(), normed))
    gate, up = after_norm.chunk(2, 1)
    for around, expected in (
        (Neighbours(), plain),
        (Neighbours(norm), after_norm),
        (Neighbours(norm, gating), F.silu(gate) * up),
        (Neighbours(norm, gelu), ACTIVATIONS["gelu"](gate) * up),
        (Neighbours(adds=True), residual + plain),
    ):
        for kernel in tried(make_linear(on(dtype), weight, bias, around), rows):
            out = kernel(x, residual.clone() if around.adds else None)
            torch.testing.assert_close(out.float(), expected, **tolerances)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 40, 22), (16, 2048, 64), (17, 70, 8)])
def test_linear_layers_with_their_neighbours(rows, inputs, outputs, has_bias, dtype, tolerance):
    weight = noise(outputs, inputs, dtype=dtype) / inputs**0.5 / 2
    bias = noise(outputs, dtype=dtype) / 4 if has_bias else None
    check_layer(weight, bias, rows, dtype, atol=tolerance, rtol=0)


@pytest.mark.parametrize("rows", [5, 13, 30, 61, 140])
def test_every_other_tile(rows):
    weight, x = quantize(noise(144, 384) / 20, "int4").to(DEVICE), noise(rows, 384, dtype=HALF)
    expected = x.float() @ weight.dequantize().T
    for name, kernel in built(make_linear(on(HALF), weight), rows).items():
        torch.testing.assert_close(kernel(x).float(), expected, atol=4e-2, rtol=0, msg=name)


@pytest.mark.parametrize("size", [64, 2200])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_norms_and_gating(dtype, size):
    x, norm = noise(5, size, dtype=dtype), RmsNorm(on(dtype), noise(size, dtype=dtype), 0.1)
    expected = F.rms_norm(x.float(), [size], norm.weight.float(), 0.1)
    torch.testing.assert_close(norm(x), expected.to(dtype))
    gate, up = x.float().chunk(2, 1)
    for name, activation in ACTIVATIONS.items():
        out = Gate(on(dtype), size // 2, name)(x)
        torch.testing.assert_close(out, (activation(gate) * up).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("size", "pairs", "is_normed"), [(128, 64, True), (20, 4, True), (24, 12, False)]
)
def test_rotation_is_a_complex_product(size, pairs, is_normed, dtype):
    x, angles = noise(3, 20, size, dtype=dtype), noise(3, pairs)
    gain = noise(18, size, dtype=dtype) if is_normed else None
    expected = x.float().clone()
    own = expected[:, :18]
    if is_normed:
        own.copy_(F.rms_norm(own, [size], eps=0.1) * gain)
    first, second = own[..., : 2 * pairs].chunk(2, -1)
    turned = torch.complex(first, second) * torch.complex(angles.cos(), angles.sin())[:, None]
    first[:], second[:] = turned.real, turned.imag
    pool = x.new_empty(3, 4, size)
    rotate_(x, angles.cos(), angles.sin(), gain, 0.1, "raw", pool, torch.arange(3, device=DEVICE))
    torch.testing.assert_close(torch.cat([x[:, :16], pool], 1), expected.to(dtype))


def test_greedy_rows_with_ties_and_values_that_are_not_finite():
    sampler.check_greedy(sample, DEVICE)


@pytest.mark.parametrize(("size", "spread"), [(3, 1), (5003, 0.01), (5003, 5), (151936, 2)])
def test_sampled_rows(size, spread):
    sampler.check_sampled(sample, DEVICE, size, spread)


def test_noise_keys():
    columns = torch.tensor([[-(2**31), 0], [2**31 - 1, 7], [12345, 4096]])
    positions = torch.arange(3 * 130).view(3, 130) * 1000
    on_device = columns.to(DEVICE)
    keys = noise_keys(on_device[:, :1], positions.to(DEVICE), on_device[:, 1:])
    assert torch.equal(keys.cpu(), numpy_noise_keys(columns[:, :1], positions, columns[:, 1:]))


def check_experts(matrices, rows, dtype, tolerance, activation="silu"):
    x, routes = noise(rows, matrices[0][0].shape[1], dtype=dtype), skewed_routes(rows, 4, 2, DEVICE)
    expected = mixed(x, routes, *matrices, activation)
    for kernel in tried(make_experts(on(dtype), *matrices, 2, activation), rows):
        out = kernel(x, routes).float().sum(1)
        torch.testing.assert_close(out, expected, atol=tolerance * expected.abs().max() / 2, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("rows", "activation"), [(1, "silu"), (17, "gelu"), (200, "silu")])
def test_experts(rows, activation, dtype, tolerance):
    gates, ups = noise(2, 4, 40, 72, dtype=dtype) / 9
    downs = noise(4, 72, 40, dtype=dtype) / 6
    check_experts([gates, ups, downs], rows, dtype, tolerance, activation)


def narrow_experts(*layouts, hidden=136, inner=40):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return [
        [random_weight(layout, *shape, 4 * part + n).to(DEVICE) for n in range(4)]
        for part, (layout, shape) in enumerate(zip(layouts, shapes, strict=True))
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_matmuls_and_experts(layout, dtype, tolerance):
    weight = random_weight(layout, 70, 328).to(DEVICE)
    for rows in (5, 71):
        x, bias = noise(rows, 328, dtype=dtype), noise(70, dtype=dtype)
        tolerances = {"atol": tolerance, "rtol": 0.01 * (dtype != torch.float32)}
        expected = F.linear(x.float(), weight.dequantize(), bias.float())
        for kernel in tried(make_linear(on(dtype), weight, bias), len(x)):
            for _ in range(2):  # the first leaves its counts of arrivals for the second
                torch.testing.assert_close(kernel(x).float(), expected, **tolerances)
        check_experts(narrow_experts(layout, layout, layout), rows, dtype, tolerance)


def test_experts_whose_gates_and_ups_differ_in_format():
    check_experts(narrow_experts("int4", "int8 by row", "fp4"), 5, *TOLERANCES[0])


@pytest.mark.skipif(
    ON_GPU and target.capability(DEVICE) < target.ADA, reason="this card has no FP8"
)
def test_experts_that_multiply_in_fp8():
    matrices = [
        [quantize(own / 8, "fp8") for own in noise(4, *shape) * sign]
        for shape, sign in (((48, 144), 1), ((48, 144), -1), ((144, 48), 1))
    ]
    x = noise(19, 144, dtype=HALF) * torch.logspace(-1, 1, 19, device=DEVICE, dtype=HALF)[:, None]
    routes, kernel = (
        skewed_routes(19, 4, 2, DEVICE),
        make_experts(on(HALF), *matrices, 2).kernel(19),
    )
    expected = mixed(x, routes, *matrices)
    kernel._rounds = True
    error = (kernel(x, routes).float().sum(1) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.min() > 0.01 and error.max() < 0.15


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("layout", "rows"), [*((x, 5) for x in LAYOUTS), ("int4", 19)])
def test_narrow_layers_with_their_neighbours(layout, rows, dtype, tolerance):
    weight = random_weight(layout, 22, 1096).to(DEVICE)
    weight.row_scales.div_(
        2 * weight.dequantize().norm(dim=1)
    )  # as large as the wide layers' above
    check_layer(weight, noise(22, dtype=dtype) / 4, rows, dtype, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, HALF])
@pytest.mark.parametrize("rows", [8, 40, 512])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_code_is_widened_and_rounded_at_most_twice(layout, rows, dtype):
    """Rows of an identity matrix pick the weights out, so no sum hides a small one's error."""
    weight = random_weight(layout, 70, 136).to(DEVICE)
    picked = torch.arange(rows, device=DEVICE) * 19 % 136
    x = torch.eye(136, device=DEVICE, dtype=dtype)[picked]
    out, limits = make_linear(on(dtype), weight)(x), torch.finfo(dtype)
    least = 2 * limits.smallest_normal * limits.eps
    share = limits.eps + torch.finfo(torch.float32).eps  # `widen` rounds twice too
    torch.testing.assert_close(out.float(), weight.dequantize().T[picked], rtol=share, atol=least)


def test_a_quantized_head_gives_logits_that_are_not_rounded():
    weight, x = random_weight("fp8 by row", 70, 328).to(DEVICE), noise(3, 328, dtype=HALF)
    logits = make_head(on(HALF), weight)(x)
    torch.testing.assert_close(logits, x.float() @ weight.dequantize().T, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(
    ON_GPU and target.capability(DEVICE) < target.ADA, reason="this card has no FP8"
)
def test_fp8_inputs_are_scaled_row_by_row():
    """Each row is FP8 values times a step of its own, so rounding it loses nothing."""
    weight, bias = quantize(noise(48, 400) / 20, "fp8"), noise(48, dtype=HALF)
    x = (noise(20, 400) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    x[:, 0], x[0] = 448, 0
    x = (x * 2.0 ** torch.arange(-15, 5, device=DEVICE)[:, None]).to(HALF)
    expected = x.float() @ weight.dequantize().T
    error = (Fp8Matmul(weight, None)(x) - expected).norm(dim=1)
    assert (error <= 0.005 * expected.norm(dim=1)).all()
    assert torch.equal(Fp8Matmul(weight, bias)(x)[0], bias)


def test_the_kernels_around_an_algorithm_do_as_plain_torch_does():
    operation = CanvasKernels(on(torch.float32))
    for trial in operation.trials(1):
        torch.testing.assert_close(trial.run(operation.kernel(1)), trial.reference())


RULES = {
    "SDAR": RoutingRule(3),
    "unnormalized": RoutingRule(1, normalizes=False),
    "DiffusionGemma": RoutingRule(4, expert_scales=noise(36)),
    "LLaDA2.0": RoutingRule(3, "sigmoid", scale=2.5, bias=noise(36) / 9, groups=6, kept_groups=2),
    "LLaDA2.2": RoutingRule(3, "sigmoid", bias=noise(36) / 9, block=4, capacity=5),
}


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("rule", RULES)
def test_routing(rule, dtype):
    # Segments that end within a block, and then padding.
    positions = torch.tensor([*range(8, 14), *range(4), *range(4, 11), 0, 0], device=DEVICE)
    x, weight = noise(len(positions), 300, dtype=dtype), noise(36, 300) / 17
    expected = plain_route(weight, RULES[rule], x, positions)
    routes = Router(on(dtype), weight, RULES[rule])(x, positions)
    assert torch.equal(routes.chosen, expected.chosen)
    torch.testing.assert_close(routes.shares, expected.shares)
    for expert, (count, listed) in enumerate(zip(*routes.by_expert, strict=True)):
        (own,) = (expected.chosen.flatten() == expert).nonzero(as_tuple=True)
        assert sorted(listed[:count].tolist()) == own.tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", RULES)
def test_a_row_of_nan_still_goes_to_experts_that_exist(rule):
    x, positions = noise(3, 16), torch.zeros(3, dtype=torch.long, device=DEVICE)
    x[1] = torch.nan
    chosen, shares, (counts, _) = Router(on(x.dtype), noise(36, 16), RULES[rule])(x, positions)
    assert torch.equal(counts.long(), chosen.flatten().bincount(minlength=36))
    assert counts.sum() == 3 * RULES[rule].top_k
    assert shares.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_the_kernels_of_diffusion_gemma_pass_their_trials(dtype, tolerance):
    """Its tokens hold the trials' references against transformers."""
    kernels = Unchecked(DEVICE, dtype, rows=7)
    norms = [RmsNorm(kernels, own, 0.1) for own in noise(4, 1100, dtype=dtype)]
    gain = noise(6, 32, dtype=dtype)
    heads = Heads(4, 2, 32, 16, 1.0, window=40, gain=gain, eps=0.1, values="normed")
    for operation in (
        AddParts(kernels, 1100, 3),
        Sandwich(kernels, norms[0], norms[1:]),
        JoinBranches(kernels, norms[:3], BranchScales(*noise(2, 1, dtype=dtype)), 3),
        Softcap(kernels, 9001, 30),
        Tempering(kernels, 9001),
        Attention(kernels, 0, heads),
        Attention(kernels, 0, replace(heads, window=0, values="normed keys")),
    ):
        (trial, *_), kernel = operation.trials(7), operation.kernel(7)
        with mock.patch.multiple("dllm_backend.kernels.operation", MIN_REPEATS=1, MAX_REPEATS=1):
            assert find_fault(kernel, [trial], tolerance) is None, operation.site


@pytest.mark.skipif(not ON_GPU, reason="only a GPU runs a kernel's threads side by side")
@pytest.mark.parametrize("code", [INT4, INT8])
@pytest.mark.parametrize("rows", [32, 64, 256])
def test_quantized_matmuls_give_the_same_whole_numbers_200_times(code, rows):
    """Every sum is exact in float32, so any other value is a race."""
    outputs, inputs = 4096, 12288
    codes = (noise(outputs, inputs * code.bits // 8) * 1000).long().to(torch.uint8)
    scales = torch.ones(outputs, inputs // 128, device=DEVICE, dtype=HALF)
    weight = QuantizedWeight(code, inputs, 128, codes, scales, scales[:, 0].float())
    x = noise(rows, inputs).round().clamp(-2, 2)
    expected, x = (x.double() @ weight.dequantize().double().T).float(), x.to(HALF)
    for name, kernel in built(make_head(on(HALF), weight), rows).items():
        wrong = sum(not torch.equal(kernel(x), expected) for _ in range(200))
        assert wrong == 0, name
