"""Each fast CPU kernel against plain torch, with sizes that fill no vector evenly."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F

from dllm_backend.kernels.attention.bucketed import BucketedAttention
from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.attention.layer import plain_rotate_
from dllm_backend.kernels.cpu import calls, library
from dllm_backend.kernels.cpu.calls import PagedAttention
from dllm_backend.kernels.cpu.memory import huge_pages
from dllm_backend.kernels.linear import cpu, make_linear
from dllm_backend.kernels.linear.quantized import quantize
from dllm_backend.kernels.linear.rounding import Rounding
from dllm_backend.kernels.mixture.router import Routes
from dllm_backend.kernels.sampling import plain_sample
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models.layers import Rotary
from support import sampler
from support.kernels import Unchecked, target
from support.matrices import LAYOUTS, random_weight
from support.mixtures import make_experts, mixed, skewed_routes
from support.rows import straddling_rows

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["-march=native", "-march=haswell", "-O2"])
def c(request):
    """The others have narrower vectors: AVX2's, and the architecture's baseline."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            library, "COMMAND", [x.replace("-march=native", request.param) for x in library.COMMAND]
        )
        return library.build.__wrapped__()


def best_bfloat16(c):
    return cpu.AmxBfloat16Linear if library.has_amx(c) else cpu.PanelLinear


def best_int8(c):
    return cpu.AmxInt8Linear if library.has_amx(c) else cpu.Int8Linear


@contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(sum(shape))))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(4, 4, 16, 0), (9, 3, 24, 0), (20, 1, 7, 0), (8, 2, 128, 21), (2, 2, 8, 1)],
)
def test_attention_with_blocks_that_straddle_tiles_and_pages(c, heads, kv_heads, size, window):
    rows = straddling_rows()
    starts, positions = rows.ends - rows.counts, rows.positions
    pool = torch.full([36 * 15, 2 * kv_heads, size], torch.nan)
    for index, start in enumerate(starts):
        pool[rows.slots(index, np.arange(start))] = 3 * noise(start, 2 * kv_heads, size)
    q, kv = noise(len(positions), heads + 2 * kv_heads, size).tensor_split([heads], 1)

    plain_pool = pool.clone()
    expected = BucketedAttention(rows, [plain_pool])(0, q, kv, 0.3, window)
    out = PagedAttention(c, rows, [pool])(0, q, kv, 0.3, window)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(pool, plain_pool, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 5, 700])
def test_norms(c, rows):
    x, weight = noise(rows, 77) * 1e-3, noise(77)
    expected = F.rms_norm(x, [77], weight, 1e-6)
    torch.testing.assert_close(calls.rms_norm(c, weight, 1e-6, x), expected)


@pytest.mark.parametrize("weight", [None, noise(3, 20)])
@pytest.mark.parametrize("share", [1, 0.5])
def test_rotation(c, share, weight):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share}
    rotation = Rotary(rope, 20, 0, target()).at(torch.arange(400) * 7)
    x = noise(400, 5, 20)
    expected = x.double()
    plain_rotate_(expected[:, :3], rotation.cos, rotation.sin, weight, 1e-2)
    calls.rotate_(c, x[:, :3], rotation.cos, rotation.sin, weight, 1e-2)
    torch.testing.assert_close(x, expected.float())


def test_bfloat16_activations_are_computed_in_float32_and_rounded_once(c):
    rows, angles = straddling_rows(), noise(len(straddling_rows().positions), 8)
    x, gains = (noise(len(angles), 8, 24) * 3).bfloat16(), noise(8, 24).bfloat16()
    x[0, 7, 0], x[1, 7, 0] = torch.nan, torch.inf

    def run(x, gains, pool):
        calls.rotate_(c, turned := x.clone(), angles.cos(), angles.sin(), gains, 0.1)
        calls.rotate_(c, plain := x.clone(), angles.cos(), angles.sin(), None, 0.1)
        normed = calls.rms_norm(c, gains.flatten(), 0.1, x.flatten(1))
        attended = PagedAttention(c, rows, [pool])(0, x[:, :4], x[:, 4:], 0.3)
        return [turned, plain, normed, calls.gated(c, "silu", x.flatten(1)), attended, pool]

    inputs = x, gains, noise(36 * 15, 4, 24).bfloat16()
    expected = [out.bfloat16() for out in run(*(tensor.float() for tensor in inputs))]
    outs = run(*inputs)
    torch.testing.assert_close(outs, expected, equal_nan=True)
    # The sums' order may differ, which tips a rounding now and then. Cutting off would tip half.
    for out, right in zip(outs, expected, strict=True):
        assert out.isclose(right, 0, 0, equal_nan=True).float().mean() > 0.999


def test_gating_over_the_whole_range_of_the_exponential(c):
    gate = torch.cat([torch.linspace(-80, 80, 40001), torch.tensor([-1e30, 1e30, torch.nan])])
    up = noise(len(gate))
    out = calls.gated(c, "silu", torch.cat([gate, up])[None])[0]
    expected = (F.silu(gate.double()) * up).float()
    torch.testing.assert_close(out, expected, atol=0, rtol=6e-7, equal_nan=True)


def test_greedy_rows_with_ties_and_values_that_are_not_finite(c):
    sampler.check_greedy(partial(calls.sample, c), CPU)


@pytest.mark.parametrize(("size", "spread"), [(3, 1), (5003, 0.01), (5003, 5), (151936, 2)])
def test_sampled_rows(c, size, spread):
    sampler.check_sampled(partial(calls.sample, c), CPU, size, spread)


@pytest.mark.parametrize(("size", "spread"), [(3, 1), (5003, 0.01), (5003, 5), (151936, 2)])
def test_the_plain_sampler_which_the_others_are_held_against(size, spread):
    sampler.check_greedy(plain_sample, CPU)
    sampler.check_sampled(plain_sample, CPU, size, spread)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 6, 7, 16, 17, 40, 193, 400])
@pytest.mark.parametrize(("size", "outputs"), [(1, 1), (577, 70), (64, 640)])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (lambda _: cpu.PanelLinear, torch.bfloat16),
        (lambda _: cpu.PanelLinear, torch.float32),
        (best_bfloat16, torch.bfloat16),
    ],
    ids=["plain", "float32", "best"],
)
def test_exact_products_are_float32s_whatever_the_batch(c, kind, dtype, rows, size, outputs):
    weight, x = noise(outputs, size).to(dtype), noise(size, rows).T
    multiply = kind(c)(c, weight, None)
    assert torch.equal(multiply.weight_rows(torch.arange(outputs).flip(0)), weight.flip(0))
    out = multiply(x)
    torch.testing.assert_close(
        out, F.linear(x.double(), weight.double()).float(), atol=2e-4, rtol=0
    )
    assert all(torch.equal(out[row], multiply(x[row, None])[0]) for row in range(rows))
    residual = noise(rows, outputs)
    multiply.add_to(summed := residual.clone(), x)
    assert torch.equal(summed, residual + out)


@pytest.mark.parametrize("rows", [0, 1, 5, 7, 193])
@pytest.mark.parametrize(("size", "outputs"), [(2, 1), (2150, 70)])
def test_bfloat16_inputs_are_summed_in_float32_whatever_the_batch(c, rows, size, outputs):
    weight, bias = noise(outputs, size).bfloat16(), noise(outputs).bfloat16()
    x = noise(rows, size + 2).bfloat16()[:, 2:]
    head, layer = (cpu.PairedLinear(c, weight, bias, gives) for gives in (torch.float32, x.dtype))
    assert torch.equal(head.weight_rows(torch.arange(outputs).flip(0)), weight.flip(0))
    out, expected = head(x), F.linear(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(out, expected, atol=5e-4, rtol=0)
    assert all(torch.equal(out[row], head(x[row, None])[0]) for row in range(rows))
    residual = noise(rows, outputs).bfloat16()
    layer.add_to(summed := residual.clone(), x)
    assert torch.equal(summed, residual + out.bfloat16())


@pytest.mark.parametrize("name", ["bfloat16", "float32", "int8"])
def test_sums_go_on_across_slabs_of_unequal_depth(c, name):
    """With whole numbers, an input that is left out or counted twice shows."""
    weight, x = (noise(rows, 6151).mul(3).round().clamp(-1, 1) for rows in (70, 13))
    if name == "int8":
        multiply = cpu.Int8Linear(c, quantize(weight, "int8"), None)
    else:
        multiply = cpu.PanelLinear(c, weight.to(getattr(torch, name)), None)
    assert torch.equal(multiply(x).round(), x @ weight.T)


def test_every_finite_bfloat16_weight_is_held_exactly(c):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weight = weight[weight.isfinite(), None]
    assert torch.equal(cpu.PanelLinear(c, weight, None)(torch.ones(1, 1)), weight.float().T)


def test_every_digit_of_a_float32_input_counts(c):
    x = noise(50, 6200) * torch.logspace(-20, 20, 50)[:, None]  # too wide for one cached part
    chosen = torch.arange(0, 6200, 31)
    multiply = best_bfloat16(c)(c, F.one_hot(chosen, 6200).bfloat16(), None)
    assert torch.equal(multiply(x), x[:, chosen])


@pytest.mark.parametrize(
    ("rows", "size", "outputs"), [(0, 8, 8), (1, 1, 1), (5, 577, 70), (8, 64, 32), (515, 33, 600)]
)
def test_int8_products_lose_only_the_rounding_of_their_inputs(c, rows, size, outputs):
    weight = (noise(outputs, size) * 60).clamp(-127, 127).to(torch.int8)
    x, steps = noise(rows, size) * torch.logspace(-3, 3, rows)[:, None], noise(outputs).abs()
    weight[:, 0] = 127  # so that rounding finds these very steps
    real = weight.double() * steps[:, None]
    out = cpu.Int8Linear(c, quantize(real, "int8"), None)(x)
    assert torch.equal(out, best_int8(c)(c, quantize(real, "int8"), None)(x))
    errors = out - F.linear(x.double(), real)
    half_steps = x.abs().amax(1, keepdim=True) / 32767 / 2
    assert (errors.abs() <= half_steps * real.abs().sum(1)).all()


@pytest.mark.parametrize("kind", [lambda _: cpu.Int8Linear, best_int8], ids=["plain", "best"])
def test_int8_products_do_not_overflow_and_keep_rows_apart(c, kind):
    multiply = kind(c)(c, quantize(torch.full([3, 30000], 127.0), "int8"), None)
    x = torch.tensor([1.0, -1, 0, 1, 1])[:, None].repeat(1, 30000)
    x[3, 9], x[4, 9] = torch.nan, torch.inf
    out = multiply(x)
    torch.testing.assert_close(out[:3], 127 * 30000 * x[:3, :3], atol=0, rtol=1e-3)
    assert not out[3:].isfinite().any()
    assert torch.equal(out[:1], multiply(x[:1]))


SHAPES = [(0, 8, 8), (1, 1, 1), (5, 577, 70), (7, 704, 130), (200, 33, 600)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "size", "outputs"), SHAPES)
def test_narrow_weights_multiply_as_their_widened_values(c, layout, rows, size, outputs):
    weight, x, bias = random_weight(layout, outputs, size), noise(rows, size), noise(outputs)
    multiply = cpu.DequantizingLinear(c, weight, bias)
    out, expected = multiply(x), F.linear(x.double(), weight.dequantize().double(), bias.double())
    torch.testing.assert_close(out, expected.float(), atol=2e-5, rtol=0)
    assert all(torch.equal(out[row], multiply(x[row, None])[0]) for row in range(rows))


@pytest.mark.parametrize(("rows", "size", "outputs"), SHAPES)
def test_int4_products_lose_only_the_rounding_of_their_inputs(c, rows, size, outputs):
    weight = random_weight("int4", outputs, size)
    multiply = cpu.Int4Linear(c, weight, None)
    # Whole multiples of each group's step are not changed by the rounding.
    whole = (
        (noise(rows, size) * 50)
        .round()
        .clamp(-127, 127)
        .index_fill(1, torch.arange(0, size, 32), 127)
    )
    x = whole * noise(rows, size + 1)[:, torch.arange(size) // 32] / 127
    out = multiply(x)
    torch.testing.assert_close(out, F.linear(x, weight.dequantize()), atol=2e-5, rtol=0)
    assert all(torch.equal(out[row], multiply(x[row, None])[0]) for row in range(rows))


def test_int4_products_do_not_overflow_and_keep_rows_apart(c):
    weight = random_weight("int4", 3, 64)
    weight.codes.fill_(255)
    x = torch.tensor([1.0, -1, 0, 1, 1])[:, None].repeat(1, 64)
    x[3, 9], x[4, 9] = torch.nan, torch.inf
    out = cpu.Int4Linear(c, weight, None)(x)
    torch.testing.assert_close(out[:3], F.linear(x[:3], weight.dequantize()))
    assert not out[3:].isfinite().any()


@pytest.mark.parametrize(("name", "error"), [("int4", 0.085), ("int8", 0.009), ("fp8", 0.03)])
def test_rounding_keeps_rows_of_any_size_and_zeros(name, error):
    weight = noise(600, 577) * torch.logspace(-6, 3, 600)[:, None]
    weight[7] = weight[8, :40] = 0
    rounded = quantize(weight, name).dequantize()
    assert not rounded[7].any() and not rounded[8, :40].any()
    assert ((rounded - weight).norm(dim=1) / weight.norm(dim=1)).nanmean() < error


@pytest.mark.parametrize("mode", ["untuned", "plain"])
@pytest.mark.parametrize(
    ("stored", "quantization", "default", "error"),
    [
        (torch.bfloat16, "none", "C", 1e-6),
        (torch.float16, "none", "FBGEMM", 1e-6),
        (torch.float32, "none", "C", 1e-6),
        (torch.bfloat16, "int8", "C-int8", 0.012),
        (torch.bfloat16, "int4", "C-int4", 0.11),
    ],
)
def test_each_format_of_linear_layer(stored, quantization, default, error, mode):
    weight, bias = noise(1070, 577).bfloat16().to(stored), noise(1070)
    x = noise(5, 577) * torch.logspace(-1, 3, 5)[:, None]  # one row's scale must not harm another
    expected = F.linear(x.double(), weight.double(), bias.double())
    kernels = Kernels(target(quantization=quantization), mode)
    layer = make_linear(kernels, weight, bias)
    (choice,) = (own for own in kernels.choices if own.kind == "matmul")
    assert choice.name.replace("-AMX", "") == ("torch" if mode == "plain" else default)
    errors = (layer(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < error


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-gcc", "no-such-gcc"), ("gcc", "absent.h")]
)
def test_a_failed_build_is_logged_with_its_cause(compiler, cause, monkeypatch, caplog):
    monkeypatch.setattr(library, "COMMAND", [compiler, "-include", "absent.h"])
    monkeypatch.setattr(library, "build", library.build.__wrapped__)
    kernels = Kernels(target(), "auto")
    assert kernels.target.c is None and kernels.fallbacks == 1
    assert cause in caplog.text


def test_a_build_is_kept_until_its_sources_or_its_target_change(tmp_path, monkeypatch):
    def answer():
        return library.constant(library.build.__wrapped__(), "answer")

    def kept():
        return {file: file.stat().st_ino for file in tmp_path.glob("cache/dllm-triton/*")}

    monkeypatch.setattr(library, "SOURCES", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a.c").write_text('#include "a.h"\nlong dllm_answer = ANSWER;')
    header = tmp_path / "a.h"
    header.write_text("#define ANSWER 1")
    assert answer() == 1
    (file,) = kept()
    file.write_bytes((whole := file.read_bytes())[:5000])  # as a crash may leave it
    assert answer() == 1
    before = kept()
    assert answer() == 1
    assert kept() == before and file.stat().st_size == len(whole)
    with monkeypatch.context() as patch:
        patch.setattr("os.getuid", lambda: file.stat().st_uid + 1)
        assert answer() == 1 and kept() != before

    header.write_text("#ifdef __AVX2__\n#define ANSWER 2\n#else\n#define ANSWER 3\n#endif")
    for processor, expected in (("haswell", 2), ("x86-64", 3)):
        monkeypatch.setattr(library, "COMMAND", [*library.COMMAND, f"-march={processor}"])
        assert answer() == expected
    assert len(kept()) == 3

    monkeypatch.setenv("XDG_CACHE_HOME", str(header))  # where no folder can be made
    assert answer() == 3


@pytest.mark.parametrize(("threads", "window"), [(2, 0), (5, 0), (7, 10)])
def test_a_lone_requests_keys_are_split_between_threads(c, threads, window):
    positions, pages = np.arange(997, 1001), np.arange(63)[::-1].copy()
    ends = (np.array([x]) for x in (4, 1001, 0, 0))
    rows = Rows(*ends, pages, 16, 0 * positions, positions, positions + 1, positions + 1)
    pool = torch.full([63 * 16, 6, 24], torch.nan)
    pool[rows.slots(0, np.arange(997))] = 3 * noise(997, 6, 24)
    q, kv = noise(4, 12, 24).tensor_split([6], 1)
    expected = BucketedAttention(rows, [pool.clone()])(0, q, kv, 0.3, window)
    with using_threads(threads):
        out = PagedAttention(c, rows, [pool])(0, q, kv, 0.3, window)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)


def on(c, **options):
    kernels = Unchecked(**options)
    kernels.target = replace(kernels.target, c=c)
    return kernels


@pytest.mark.parametrize("rows", [1, 7, 230])
@pytest.mark.parametrize(
    ("stored", "options", "error"),
    [
        *((own, {}, 1e-5) for own in (torch.bfloat16, torch.float16, torch.float32)),
        *((layout, {}, 1e-3 if layout == "int8 by row" else 1e-5) for layout in LAYOUTS),
        ("int4", {"quantization": "int4"}, 0.03),
        (torch.bfloat16, {"dtype": torch.bfloat16}, 0.02),
        (torch.float16, {"dtype": torch.float16}, 2e-3),
    ],
    ids=str,
)
def test_a_layers_experts_are_one_call_whatever_their_format(c, stored, options, error, rows):
    def matrices(seed, *shape):
        if stored in LAYOUTS:
            return [random_weight(stored, *shape, seed + n) for n in range(6)]
        return (noise(6 + seed, *shape)[:6] / 8).to(stored)

    weights, routes = (
        (matrices(0, 38, 70), matrices(6, 38, 70), matrices(12, 70, 38)),
        skewed_routes(rows, 6, 3),
    )
    activation = "gelu" if rows == 7 else "silu"
    experts = make_experts(on(c, **options), *weights, 3, activation)
    x = noise(rows, 70).to(options.get("dtype", torch.float32))
    with mock.patch.object(cpu.PackedLinear, "_run", side_effect=AssertionError):
        out = experts(x, routes)
    expected = mixed(x, routes, *weights, activation)
    assert (out.sum(1) - expected).abs().max() <= error * expected.abs().max()
    last = Routes(routes.chosen[-1:], routes.shares[-1:])
    for threads in (1, 3, 9):  # with the most, they share each matmul
        with using_threads(threads):
            assert torch.equal(experts(x, routes), out)
            assert torch.equal(experts(x[-1:], last), out[-1:])


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize("shape", [(1, 1), (600, 577), (96, 2048)])
def test_rounding_in_c_gives_torchs_very_codes(c, name, shape):
    weight = (noise(*shape) * torch.logspace(-6, 3, shape[0])[:, None]).bfloat16()
    weight[7:8] = weight[8:9, :40] = 0
    for stored in (weight, weight.float(), weight.T.contiguous().T):
        rounded, expected = Rounding(on(c), name)(stored), quantize(weight, name)
        assert rounded.format == expected.format and torch.equal(rounded.codes, expected.codes)
        assert torch.equal(rounded.dequantize(), expected.dequantize())


def test_every_float16_weight_is_held_exactly(c):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.float16)[:, None]
    out = cpu.PanelLinear(c, weight, None)(torch.ones(1, 1))
    torch.testing.assert_close(out, weight.float().T, atol=0, rtol=0, equal_nan=True)


def test_gelu_and_the_cap_on_logits(c):
    x = torch.cat([torch.linspace(-300, 300, 40001), torch.tensor([-1e9, 1e9, torch.nan])])
    out = calls.gated(c, "gelu", torch.cat([x, torch.ones_like(x)])[None])[0]
    expected = F.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(out, expected, atol=1e-7, rtol=1e-6, equal_nan=True)
    expected = (30 * (x.double() / 30).tanh()).float()
    calls.softcap_(c, 30, x)
    torch.testing.assert_close(x, expected, atol=8e-6, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("size", "spread"), [(3, 1), (5003, 0.01), (262144, 9)])
def test_tempering(c, size, spread):
    logits, keys = noise(4, size) * spread, torch.arange(4, dtype=torch.int32)
    logits[:, 1] = -torch.inf
    temperatures = torch.tensor([(0.8, 0.8), (0.001, 0.001), (1, 0.05), (0.4, 3)])
    drawn, entropy, probabilities = calls.temper(c, logits, logits.amax(1), temperatures, keys)
    exact = torch.distributions.Categorical(logits=logits.double() / temperatures[:, :1])
    torch.testing.assert_close(probabilities, exact.probs.float(), atol=1e-9, rtol=1e-5)
    torch.testing.assert_close(entropy, exact.entropy().float())
    untruncated = F.pad(F.pad(temperatures[:, 1:], (0, 1), value=1), (0, 3))
    assert torch.equal(drawn, plain_sample(logits, logits[:, 1], untruncated, keys).tokens)


def test_huge_pages_go_back_though_their_mapping_stays():
    def resident():
        return psutil.Process().memory_info().rss

    kept, freed = (huge_pages.zeros([n << 20], torch.uint8).fill_(1) for n in (1, 64))
    before = resident()
    del freed
    assert before - resident() > 60 << 20 and kept.all()
    assert not huge_pages.zeros([1 << 20], torch.uint8).any()
