"""Each row's best logit and its softmax denominator, without making the softmax."""

from torch import Tensor

from dllm_backend.kernels.c import rowwise
from dllm_backend.kernels.choice import c_kernels, uses_triton


def summarize(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [rows, vocab] -> the maximum, its first index, and the logsumexp, each [rows]."""
    if uses_triton(logits.device):
        from dllm_backend.kernels.triton.confidence import summarize_in_one_pass

        best, tokens, log_total = summarize_in_one_pass(logits)
        return best, tokens, log_total
    if c := c_kernels(logits):
        return rowwise.summarize(c, logits)
    best, tokens = logits.max(1)
    return best, tokens, logits.logsumexp(1)
