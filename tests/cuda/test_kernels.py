"""The Triton kernels against plain torch: on a GPU, or else in Triton's interpreter."""

import numpy as np
import pytest
import torch

from dllm_backend.kernels.attention import BucketedAttention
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
    ("heads", "kv_heads", "size", "window"), [(4, 2, 16, 0), (9, 3, 24, 0), (8, 1, 64, 21)]
)
def test_attention_with_blocks_that_straddle_tiles_and_pages(
    heads, kv_heads, size, window, dtype, tolerance
):
    rows = straddling_rows()
    ends, segment, positions = rows.ends, rows.segment, rows.positions

    pool = torch.full([36 * 15, 2 * kv_heads, size], torch.nan, device=DEVICE, dtype=dtype)
    for index, end in enumerate(ends):
        pool[rows.slots(index, np.arange(end))] = noise(end, 2 * kv_heads, size, dtype=dtype)
    q = noise(len(positions), heads + 3, size, dtype=dtype)[:, :heads]  # a view, as in a layer
    kv = pool[rows.slots(segment, positions)].float()
    expected = BucketedAttention(rows, [pool.float()], DEVICE)(0, q.float(), kv, 0.3, window)

    plan = cut_into_tiles(rows, 12), rows.page_table.ravel(), rows.visible_until, rows.window_end
    out = q.new_zeros(q.shape)
    paged_attention(q, pool, *(torch.tensor(x, device=DEVICE) for x in plan), out, 0.3, window, 15)
    torch.testing.assert_close(out.flatten(1).float(), expected, atol=tolerance, rtol=0)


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
