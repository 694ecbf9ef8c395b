"""Each fast CPU kernel against plain torch, with sizes that fill no vector evenly."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dllm_backend.kernels import linear
from dllm_backend.kernels.attention import BucketedAttention
from dllm_backend.kernels.c import bfloat16, int8, library, rowwise
from dllm_backend.kernels.c.attention import PagedAttention
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.models.rotary import Rotary
from support.rows import straddling_rows

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["-march=native", "-march=haswell", "-O2"])
def c(request):
    """The others have narrower vectors: AVX2's, and the architecture's baseline."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            library, "COMMAND", [x.replace("-march=native", request.param) for x in library.COMMAND]
        )
        built = library.build.__wrapped__()
    assert built
    return built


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
    expected = BucketedAttention(rows, [plain_pool], CPU)(0, q, kv, 0.3, window)
    out = PagedAttention(c, rows, [pool])(0, q, kv, 0.3, window)
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(pool, plain_pool, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 5, 700])
def test_norms(c, rows):
    x, weight = noise(rows, 77) * 1e-3, noise(77)
    expected = F.rms_norm(x, [77], weight, 1e-6)
    torch.testing.assert_close(rowwise.rms_norm(c, x, None, weight, 1e-6), expected)

    summed = x + (update := x.flip(1))
    out = rowwise.rms_norm(c, x, update, weight, 1e-6)
    torch.testing.assert_close(out, F.rms_norm(summed, [77], weight, 1e-6))
    assert torch.equal(x, summed)


@pytest.mark.parametrize("weight", [None, noise(3, 20)])
@pytest.mark.parametrize("share", [1, 0.5])
def test_rotation(c, share, weight):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share}
    rotation = Rotary(rope, 20, 0, linear.Precision(CPU, torch.float32)).at(torch.arange(400) * 7)
    x = noise(400, 5, 20)
    expected = x.double()  # which takes the plain path
    rotation.apply_(expected[:, :3], None if weight is None else RmsNorm(weight, 1e-2))
    rowwise.rotate_(c, x[:, :3], rotation.cos, rotation.sin, weight, 1e-2)
    torch.testing.assert_close(x, expected.float())


def test_gating_over_the_whole_range_of_the_exponential(c):
    gate = torch.cat([torch.linspace(-80, 80, 40001), torch.tensor([-1e30, 1e30, torch.nan])])
    up = noise(len(gate))
    out = rowwise.silu_gated(c, torch.cat([gate, up])[None])[0]
    expected = (F.silu(gate.double()) * up).float()
    torch.testing.assert_close(out, expected, atol=0, rtol=6e-7, equal_nan=True)


def test_argmax_and_confidence(c):
    logits = noise(7, 5003) * 5
    logits[1, :4500] = -torch.inf
    logits[2, [4100, 30, 2078]] = 99  # a tie goes to the first
    logits[3, -1] = 50
    logits[4, 77], logits[5], logits[6, 9] = torch.nan, torch.nan, torch.inf
    best, tokens, log_total = rowwise.summarize(c, logits)
    assert tokens[:4].tolist() == logits[:4].argmax(1).tolist()
    assert torch.equal(best[:4], logits[:4].amax(1))
    torch.testing.assert_close(log_total[:4], logits[:4].logsumexp(1))
    assert not log_total[4:].isfinite().any() and (tokens < 5003).all()


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 6, 7, 16, 193, 400])
@pytest.mark.parametrize(("size", "outputs"), [(1, 1), (577, 70), (64, 640)])
def test_bfloat16_products_are_float32s_whatever_the_batch(c, rows, size, outputs):
    weight, x = noise(outputs, size).bfloat16(), noise(size, rows).T
    multiply = bfloat16.product(c, weight)
    out = multiply(x)
    torch.testing.assert_close(
        out, F.linear(x.double(), weight.double()).float(), atol=2e-4, rtol=0
    )
    assert all(torch.equal(out[row], multiply(x[row, None])[0]) for row in range(rows))


def test_every_finite_bfloat16_weight_is_held_exactly(c):
    weight = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    weight = weight[weight.isfinite(), None]
    assert torch.equal(bfloat16.product(c, weight)(torch.ones(1, 1)), weight.float().T)


@pytest.mark.parametrize(
    ("rows", "size", "outputs"), [(0, 8, 8), (1, 1, 1), (5, 577, 70), (8, 64, 32), (515, 33, 600)]
)
def test_int8_products_lose_only_the_rounding_of_their_inputs(c, rows, size, outputs):
    weight = (noise(outputs, size) * 60).clamp(-127, 127).to(torch.int8)
    x, steps = noise(rows, size) * torch.logspace(-3, 3, rows)[:, None], noise(outputs).abs()
    real = weight.double() * steps[:, None]
    errors = int8.product(c, weight, steps, 1e-12)(x) - F.linear(x.double(), real)
    half_steps = x.abs().amax(1, keepdim=True) / 32767 / 2
    assert (errors.abs() <= half_steps * real.abs().sum(1)).all()


def test_int8_products_do_not_overflow_and_keep_rows_apart(c):
    multiply = int8.product(c, torch.full([3, 30000], 127, dtype=torch.int8), torch.ones(3), 1e-12)
    x = torch.tensor([1.0, -1, 0, 1, 1])[:, None].repeat(1, 30000)
    x[3, 9], x[4, 9] = torch.nan, torch.inf
    out = multiply(x)
    torch.testing.assert_close(out[:3], 127 * 30000 * x[:3, :3], atol=0, rtol=1e-3)
    assert not out[3:].isfinite().any()
    assert torch.equal(out[:1], multiply(x[:1]))


@pytest.mark.parametrize(
    ("pack", "has_gcc", "error"),
    [
        (linear.bfloat16_linear, True, 1e-6),
        (linear.half_weight_linear, False, 1e-6),
        (linear.onednn_linear, False, 1e-6),
        (linear.int8_linear, True, 0.012),
        (linear.int8_linear, False, 0.03),
    ],
)
def test_products(pack, has_gcc, error, monkeypatch):
    if not has_gcc:
        monkeypatch.setattr(library, "build", lambda: None)
    weight, bias = noise(70, 577).bfloat16(), noise(70)
    x = noise(5, 577) * torch.logspace(-1, 3, 5)[:, None]  # one row's scale must not harm another
    expected = F.linear(x.double(), weight.double(), bias.double())
    errors = (pack(weight, bias)(x) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < error


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-gcc", "no-such-gcc"), ("gcc", "absent.h")]
)
def test_a_failed_build_is_logged_with_its_cause(compiler, cause, monkeypatch, caplog):
    monkeypatch.setattr(library, "COMMAND", [compiler, "-include", "absent.h"])
    assert library.build.__wrapped__() is None
    assert cause in caplog.text
