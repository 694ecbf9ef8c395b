"""Each row's best logit and its softmax denominator, without making the softmax."""

import torch
from torch import Tensor

from dllm_backend.kernels.choice import uses_triton


def summarize(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """float32 [rows, vocab] -> the maximum, its first index, and the logsumexp, each [rows]."""
    if uses_triton(logits.device):
        from dllm_backend.kernels.triton.confidence import summarize_in_one_pass

        best, tokens, log_total = summarize_in_one_pass(logits)
        return best, tokens, log_total
    # numpy's argmax is vectorized, and several times quicker than torch's.
    tokens = torch.from_numpy(logits.numpy().argmax(1))
    best = logits.gather(1, tokens[:, None])
    return best[:, 0], tokens, (logits - best).exp_().sum(1).log_().add_(best[:, 0])
