"""Maximum, argmax and logsumexp from one read of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 2048


@triton.jit
def summary_kernel(
    logits: tl.tensor,
    row_stride: int,
    vocab_size: int,
    best_out: tl.tensor,
    token_out: tl.tensor,
    log_total_out: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # Each lane keeps its own maximum and sum. A finite floor keeps -inf from making NaN.
    best = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    token = tl.zeros([TILE], tl.int32)
    for start in range(0, vocab_size, TILE):
        ids = start + tl.arange(0, TILE)
        x = tl.load(logits + row * row_stride + ids, ids < vocab_size, float("-inf"))
        token = tl.where(x > best, ids, token)
        higher = tl.where(x > best, x, best)
        total = total * tl.exp(best - higher) + tl.exp(x - higher)
        best = higher
    top = tl.max(best, 0)
    tl.store(best_out + row, top)
    tl.store(token_out + row, tl.min(tl.where(best == top, token, vocab_size), 0))
    tl.store(log_total_out + row, top + tl.log(tl.sum(total * tl.exp(best - top), 0)))


def _outputs(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = logits.shape[:1]
    return logits.new_empty(rows), logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)


@torch.library.custom_op("dllm::summarize", mutates_args=())
def summarize_in_one_pass(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _outputs(logits)
    if len(logits):
        summary_kernel[(len(logits),)](
            logits, logits.stride(0), logits.shape[1], *outputs, TILE=TILE, num_warps=8
        )
    return outputs


summarize_in_one_pass.register_fake(_outputs)
