"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dllm_backend.kernels import rowwise
from dllm_backend.kernels.attention import BucketedAttention, Rows
from dllm_backend.kernels.triton.attention import paged_attention
from dllm_backend.kernels.triton.confidence import summarize_in_one_pass
from dllm_backend.kernels.triton.experts import grouped_product
from dllm_backend.workers.graphs import cut_into_tiles
from support.rows import straddling_rows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.half
TOLERANCES = [(torch.float32, 1e-4), (HALF, 4e-2)]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(int(sum(shape)))).to(
        DEVICE, dtype
    )


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "padding"),
    [(4, 2, 16, 0, 0), (9, 3, 24, 0, 450), (8, 1, 64, 21, 61)],
)
def test_attention_with_blocks_that_straddle_tiles_and_pages(
    heads, kv_heads, size, window, padding, dtype, tolerance
):
    """The padding also decides into how many parts the keys are split."""
    rows = straddling_rows()
    ends, segment, positions = rows.ends, rows.segment, rows.positions

    pool = torch.full([36 * 15, 2 * kv_heads, size], torch.nan, device=DEVICE, dtype=dtype)
    for index, end in enumerate(ends):
        pool[rows.slots(index, np.arange(end))] = noise(end, 2 * kv_heads, size, dtype=dtype)
    count = len(positions)
    q = noise(count + padding, heads + 3, size, dtype=dtype)[:, :heads]  # a view, as in a layer
    kv = pool[rows.slots(segment, positions)].float()
    plain = BucketedAttention(rows, [pool.float()], DEVICE)
    expected = F.pad(plain(0, q[:count].float(), kv, 0.3, window), (0, 0, 0, padding))

    by_row = np.pad([rows.visible_until, rows.window_end], [(0, 0), (0, padding)])
    plan = cut_into_tiles(rows), rows.page_table.ravel(), *by_row
    out = q.new_full(q.shape, torch.nan)
    paged_attention(q, pool, *(torch.tensor(x, device=DEVICE) for x in plan), out, 0.3, window, 15)
    torch.testing.assert_close(out.flatten(1).float(), expected, atol=tolerance, rtol=0)


def test_more_tiles_than_programs():
    """Nine segments of one row, each of which sees one key."""
    ones, each = np.ones(9, np.int64), np.arange(9)
    rows = Rows(ones, ones, each[:, None], 1, each, 0 * each, ones, ones)
    pool, out = noise(9, 2, 16), torch.empty(9, 1, 16, device=DEVICE)
    plan = (torch.tensor(x, device=DEVICE) for x in (cut_into_tiles(rows), each, ones, ones))
    paged_attention(noise(9, 1, 16), pool, *plan, out, 1.0, 0, 1)
    torch.testing.assert_close(out, pool[:, 1:])


@pytest.mark.parametrize("size", [64, 2200])
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_norms_and_gating(dtype, size):
    x, update, weight = noise(5, size, dtype=dtype), noise(6, size, dtype=dtype)[1:], noise(size)
    norm, summed = rowwise.RmsNorm(weight.to(dtype), 0.1), x.float() + update
    for given, whole in (None, x.float().clone()), (update, summed):
        expected = F.rms_norm(whole, [size], norm.weight.float(), 0.1)
        torch.testing.assert_close(norm(x, given), expected.to(dtype))
    assert torch.equal(x, summed.to(dtype))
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
    rowwise.rotate_(x[:, :18], angles.cos(), angles.sin(), norm)
    torch.testing.assert_close(x, expected.to(dtype))


def test_argmax_and_confidence():
    logits = noise(5, 5000) * 5
    logits[1, :4500] = -torch.inf
    logits[2, [4100, 30, 2078]] = 99  # a tie goes to the first
    logits[4, 77] = torch.nan
    best, tokens, log_total = summarize_in_one_pass(logits)
    assert tokens[:4].tolist() == logits[:4].cpu().argmax(1).tolist()
    assert torch.equal(best[:4], logits[:4].amax(1))
    torch.testing.assert_close(log_total, logits.logsumexp(1), equal_nan=True)
    assert tokens[4] < 5000


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("counts", [[0, 17, 0, 1, 16], [200, 0, 65], [0, 0, 1]])
def test_grouped_products(counts, dtype, tolerance):
    x, weights = noise(sum(counts), 72, dtype=dtype), noise(len(counts), 80, 72, dtype=dtype) / 9
    expected = [
        rows.float() @ w.float().T for rows, w in zip(x.split(counts), weights, strict=True)
    ]
    out = grouped_product(x, weights, torch.tensor(counts, device=DEVICE))
    torch.testing.assert_close(out.float(), torch.cat(expected), atol=tolerance, rtol=0)
