"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dllm_backend.kernels import routing, rowwise, tiles
from dllm_backend.kernels.attention import BucketedAttention, Rows
from dllm_backend.kernels.experts import StackedLinear
from dllm_backend.kernels.linear import Precision, cuda, make_head, make_linear
from dllm_backend.kernels.linear.quantized import stack, widen
from dllm_backend.kernels.linear.rounding import quantize
from dllm_backend.kernels.noise import noise_keys, plain_noise_keys
from dllm_backend.kernels.triton.attention import TiledAttention
from dllm_backend.kernels.triton.sampling import sample
from support import sampler
from support.narrow import LAYOUTS, random_weight
from support.rows import rows_of, straddling_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.half
TOLERANCES = [(torch.float32, 1e-4), (HALF, 4e-2)]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(sum(shape)))).to(
        DEVICE, dtype
    )


def tiled(rows, pool, padding=0):
    """Padding rows write the pool's last slot."""
    listed = tiles.cut_into_tiles(rows, len(rows.positions) + padding, pages_at=0)
    slots = np.append(rows.slots(rows.segment, rows.positions), [len(pool) - 1] * padding)
    key_ranges = np.pad([rows.visible_until, rows.window_end], [(0, 0), (0, padding)])
    plan = slots, *key_ranges, np.append(len(listed), listed), rows.pages
    arrivals = torch.zeros(tiles.MOST_SPLIT_TILES * 32, dtype=torch.int32, device=DEVICE)
    tensors = (torch.tensor(x, device=DEVICE).long() for x in plan)
    return TiledAttention([pool], rows.page_size, *tensors, arrivals)


def check_attention(rows, heads, kv_heads, size, window, padding, dtype, tolerance):
    shape = len(rows.pages) * rows.page_size + 1, 2 * kv_heads, size
    pool = torch.full(shape, torch.nan, device=DEVICE, dtype=dtype)
    for index, start in enumerate(rows.ends - rows.counts):
        pool[rows.slots(index, np.arange(start))] = noise(start, *shape[1:], dtype=dtype)
    count, scale = len(rows.positions), 1.5 / size**0.5
    q, kv = noise(count + padding, heads + shape[1], size, dtype=dtype).tensor_split([heads], 1)
    plain = BucketedAttention(rows, [pool.float().clone()], DEVICE)
    expected = plain(0, q[:count].float(), kv[:count].float(), scale, window)

    attend = tiled(rows, pool, padding)
    out = attend(0, q, kv, scale, window).float()
    torch.testing.assert_close(out, F.pad(expected, (0, 0, 0, padding)), atol=tolerance, rtol=0)
    assert not attend.arrivals.any()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "padding"),
    # The last four are the head sizes and groups of SDAR, Dream and DiffusionGemma's two layers.
    [
        (9, 3, 24, 0, 45),
        (4, 2, 128, 0, 0),
        (14, 2, 128, 0, 3),
        (2, 1, 256, 21, 0),
        (8, 1, 512, 0, 0),
    ],
)
def test_attention_with_blocks_that_straddle_tiles_and_pages(
    heads, kv_heads, size, window, padding, dtype, tolerance
):
    check_attention(straddling_rows(), heads, kv_heads, size, window, padding, dtype, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("prompt", "window"), [(4, 0), (4, 300), (520, 0)])
def test_long_contexts_are_split_however_many_rows_a_pass_has(prompt, window, dtype, tolerance):
    rows = rows_of(starts=[0, 1200, 610], ends=[prompt, 1204, 618], block=4, page_size=16)
    parts = tiles.cut_into_tiles(rows, len(rows.positions), 0)[:, 4]
    assert parts.max() == 4 and parts.min() == 1
    check_attention(rows, 2, 1, 128, window, 0, dtype, tolerance)


def test_more_tiles_than_programs():
    """Segments of one row, each of which sees one key."""
    ones, each = np.ones(40, np.int64), np.arange(40)
    rows, kv = Rows(ones, ones, each, each, each, 1, each, 0 * each, ones, ones), noise(40, 2, 16)
    out = tiled(rows, torch.empty_like(kv))(0, noise(40, 1, 16), kv, 1.0)
    torch.testing.assert_close(out, kv[:, 1])


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(("pairs", "is_normed"), [(64, True), (32, False)])
def test_norm_rotation_and_the_cache_store_in_one_kernel(pairs, is_normed, dtype, tolerance):
    rows = rows_of(starts=[0, 0], ends=[5, 2], block=4, page_size=4)
    qkv, angles = noise(7, 8, 128, dtype=dtype), noise(7, pairs)
    norm = rowwise.RmsNorm(noise(6, 128, dtype=dtype), 0.1) if is_normed else None
    turned = qkv.float().clone()
    rowwise.plain_rotate_(turned[:, :6], angles.cos(), angles.sin(), norm and norm.weight, 0.1)
    pool, plain_pool = torch.zeros(2, 13, 4, 128, device=DEVICE)
    expected = BucketedAttention(rows, [plain_pool], DEVICE)(0, *turned.split(4, 1), 128**-0.5)
    rotation, pool = rowwise.Rotation(angles.cos(), angles.sin()), pool.to(dtype)
    out = tiled(rows, pool).rotated(0, qkv, 4, rotation, norm)
    torch.testing.assert_close(pool, plain_pool.to(dtype))
    torch.testing.assert_close(out.float(), expected, atol=tolerance, rtol=0)


def check_layer(weight, bias, rows, dtype, **tolerances):
    """Alone, and with each of its neighbours."""
    (outputs, inputs), wide = weight.shape, widen(weight).float()
    x, residual = noise(rows, inputs, dtype=dtype), noise(rows, outputs, dtype=dtype)
    layer = make_linear(weight, bias, Precision(DEVICE, dtype))
    norm = rowwise.RmsNorm(noise(inputs, dtype=dtype), 0.1)
    normed = F.rms_norm(x.float(), [inputs], norm.weight.float(), 0.1)
    bias = None if bias is None else bias.float()
    plain, after_norm = (F.linear(v, wide, bias) for v in (x.float(), normed))
    gate, up = after_norm.chunk(2, 1)
    layer.add_to(summed := residual.clone(), x)
    outs = [layer(x), layer.after_norm(x, norm), layer.gated_after_norm(x, norm), summed]
    expected = [plain, after_norm, F.silu(gate) * up, residual + plain]
    torch.testing.assert_close([out.float() for out in outs], expected, **tolerances)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 40, 22), (16, 2048, 64), (17, 70, 8)])
def test_linear_layers_with_their_neighbours(rows, inputs, outputs, has_bias, dtype, tolerance):
    weight = noise(outputs, inputs, dtype=dtype) / inputs**0.5 / 2
    bias = noise(outputs, dtype=dtype) / 4 if has_bias else None
    check_layer(weight, bias, rows, dtype, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [64, 2200])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_norms_and_gating(dtype, size):
    x, norm = noise(5, size, dtype=dtype), rowwise.RmsNorm(noise(size, dtype=dtype), 0.1)
    expected = F.rms_norm(x.float(), [size], norm.weight.float(), 0.1)
    torch.testing.assert_close(norm(x), expected.to(dtype))
    gate, up = x.float().chunk(2, 1)
    torch.testing.assert_close(rowwise.silu_gated(x), (F.silu(gate) * up).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("size", "pairs", "is_normed"), [(128, 64, True), (20, 4, True), (24, 12, False)]
)
def test_rotation_is_a_complex_product(size, pairs, is_normed, dtype):
    x, angles = noise(3, 20, size, dtype=dtype), noise(3, pairs)
    norm = rowwise.RmsNorm(noise(18, size, dtype=dtype), 0.1) if is_normed else None
    expected = x.float().clone()
    own = expected[:, :18]
    if norm:
        own.copy_(F.rms_norm(own, [size], eps=0.1) * norm.weight)
    first, second = own[..., : 2 * pairs].chunk(2, -1)
    turned = torch.complex(first, second) * torch.complex(angles.cos(), angles.sin())[:, None]
    first[:], second[:] = turned.real, turned.imag
    rowwise.Rotation(angles.cos(), angles.sin()).apply_(x[:, :18], norm)
    torch.testing.assert_close(x, expected.to(dtype))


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
    assert torch.equal(keys.cpu(), plain_noise_keys(columns[:, :1], positions, columns[:, 1:]))


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("counts", [[0, 17, 0, 1, 16], [200, 0, 65], [0, 0, 1]])
def test_grouped_matmuls(counts, dtype, tolerance):
    x, weights = noise(sum(counts), 72, dtype=dtype), noise(len(counts), 80, 72, dtype=dtype) / 9
    expected = [
        rows.float() @ w.float().T for rows, w in zip(x.split(counts), weights, strict=True)
    ]
    out = StackedLinear(weights)(x, torch.tensor(counts, device=DEVICE))
    torch.testing.assert_close(out.float(), torch.cat(expected), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_matmuls_dense_and_grouped(layout, dtype, tolerance):
    weights = [random_weight(layout, 70, 328, seed).to(DEVICE) for seed in range(3)]
    for counts in ([3, 0, 2], [70, 1, 0]):
        x, bias = noise(sum(counts), 328, dtype=dtype), noise(70, dtype=dtype)
        dense = make_linear(weights[0], bias, Precision(DEVICE, dtype))(x)
        grouped = StackedLinear(stack(weights))(x, torch.tensor(counts, device=DEVICE))
        parts = [own.float() @ w.widen().T for own, w in zip(x.split(counts), weights, strict=True)]
        expected = [F.linear(x.float(), weights[0].widen(), bias.float()), torch.cat(parts)]
        torch.testing.assert_close(
            [dense.float(), grouped.float()],
            expected,
            atol=tolerance,
            rtol=0.01 * (dtype != torch.float32),
        )


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_layers_with_their_neighbours(layout, dtype, tolerance):
    weight = random_weight(layout, 22, 1096).to(DEVICE)
    weight.row_scales.div_(2 * weight.widen().norm(dim=1))  # as large as the wide layers' above
    check_layer(weight, noise(22, dtype=dtype) / 4, 5, dtype, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, HALF])
@pytest.mark.parametrize("rows", [8, 40, cuda.WIDENED_ROWS])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_code_is_widened_and_rounded_at_most_twice(layout, rows, dtype):
    """Rows of an identity matrix pick the weights out, so no sum hides a small one's error."""
    weight = random_weight(layout, 70, 136).to(DEVICE)
    picked = torch.arange(rows, device=DEVICE) * 19 % 136
    x = torch.eye(136, device=DEVICE, dtype=dtype)[picked]
    out, limits = make_linear(weight, None, Precision(DEVICE, dtype))(x), torch.finfo(dtype)
    least = 2 * limits.smallest_normal * limits.eps
    share = limits.eps + torch.finfo(torch.float32).eps  # `widen` rounds twice too
    torch.testing.assert_close(out.float(), weight.widen().T[picked], rtol=share, atol=least)


def test_a_quantized_head_gives_logits_that_are_not_rounded():
    weight, x = random_weight("fp8 by row", 70, 328).to(DEVICE), noise(3, 328, dtype=HALF)
    logits = make_head(weight, Precision(DEVICE, HALF))(x)
    torch.testing.assert_close(logits, x.float() @ weight.widen().T, atol=1e-4, rtol=1e-4)


def test_fp8_inputs_are_scaled_row_by_row():
    """Each row is FP8 values times a step of its own, so rounding it loses nothing."""
    weight, bias = quantize(noise(48, 400) / 20, "fp8"), noise(48, dtype=HALF)
    x = (noise(20, 400) * 100).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    x[:, 0], x[0] = 448, 0
    x = (x * 2.0 ** torch.arange(-15, 5, device=DEVICE)[:, None]).to(HALF)
    expected = x.float() @ weight.widen().T
    error = (cuda.Fp8Linear(weight, None)(x) - expected).norm(dim=1)
    assert (error <= 0.005 * expected.norm(dim=1)).all()
    assert torch.equal(cuda.Fp8Linear(weight, bias)(x)[0], bias)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("rows", "choices", "size"), [(1, 1, 8), (3, 8, 1100), (350, 3, 8)])
def test_routing_and_mixing(rows, choices, size, dtype):
    shares, chosen = noise(rows, 11).topk(choices)
    counts, sources, places = routing.route(chosen, 12)
    experts, order = chosen.flatten().sort(stable=True)
    assert torch.equal(counts, experts.bincount(minlength=12))
    assert torch.equal(sources, order // choices)
    answers = noise(rows, choices, size, dtype=dtype)
    mixed = routing.mix(answers.flatten(0, 1)[order], places, shares)
    torch.testing.assert_close(mixed, (answers * shares[..., None]).sum(1).to(dtype))
