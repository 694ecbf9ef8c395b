"""Sampling whose noise is a function of a key, so that nothing else in a batch can change it."""

from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Keys = TypeVar("Keys", Tensor, NDArray[np.int32])


def scramble(x: Keys) -> Keys:
    """A bijection on int32 in which every input bit reaches every output bit (lowbias32)."""
    x = x ^ ((x >> 16) & 0xFFFF)
    x *= 0x7FEB352D
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x846CA68B - (1 << 32)
    x ^= (x >> 16) & 0xFFFF
    return x


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """int32 [rows] -> float32 [rows, vocab]."""
    tokens = scramble(torch.arange(vocab_size, dtype=torch.int32, device=keys.device))
    bits = scramble(keys[:, None] ^ tokens).bitwise_and_(0x7FFFFFFF)
    # Small uniforms make the large draws, and it is near 0 that float32 is finest.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def truncate(logits: Tensor, top_k: Tensor, top_p: Tensor, keep: int) -> Tensor:
    """Top-k, then top-p. `keep` is the largest k of the rows; the parameters are [rows, 1]."""
    best = logits.topk(keep).values
    best.masked_fill_(best < best.gather(1, top_k - 1), -torch.inf)
    probabilities = best.softmax(-1)
    mass_before = probabilities.cumsum(-1) - probabilities
    dropped = ((mass_before >= top_p) & (top_p < 1)) | best.isneginf()
    least = best.masked_fill_(dropped, torch.inf).amin(-1, keepdim=True)
    return logits.masked_fill(logits < least, -torch.inf)


def random_tokens(keys: Tensor, vocab_size: int) -> Tensor:
    """int32 keys -> uniform tokens, unrelated to the Gumbel noise of the same keys."""
    return (scramble(~keys) & 0x7FFFFFFF).long() % vocab_size
