"""Each row's best logit and its softmax denominator, without making the softmax."""

import torch
from torch import Tensor

from dllm_backend.kernels.choice import uses_triton

ROWS_AT_ONCE = 8


def summarize(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [rows, vocab] -> the maximum, its first index, and the logsumexp, each [rows]."""
    if uses_triton(logits.device):
        from dllm_backend.kernels.triton.confidence import summarize_in_one_pass

        best, tokens, log_total = summarize_in_one_pass(logits)
        return best, tokens, log_total
    # numpy's argmax is vectorized, and several times quicker than torch's.
    tokens = torch.from_numpy(logits.numpy().argmax(1))
    best = logits.gather(1, tokens[:, None])
    # A few rows at a time, so that the exponentials never leave the cache.
    pieces = zip(logits.split(ROWS_AT_ONCE), best.split(ROWS_AT_ONCE), strict=True)
    totals = torch.cat([(rows - top).exp_().sum(1) for rows, top in pieces])
    return best[:, 0], tokens, totals.log_().add_(best[:, 0])
