"""One awkward pass, for each attention kernel's test."""

import numpy as np

from dllm_backend.kernels.attention import Rows


def straddling_rows():
    """Four segments over 36 shuffled pages of 15 tokens, in blocks of 12."""
    starts, ends = np.array([0, 131, 7, 60]), np.array([37, 135, 8, 90])
    segment = np.repeat(np.arange(4), ends - starts)
    positions = np.concatenate(list(map(np.arange, starts, ends)))
    until = np.minimum((positions // 12 + 1) * 12, ends[segment])
    pages = np.random.default_rng(0).permutation(36).reshape(4, 9)
    return Rows(ends - starts, ends, pages, 15, segment, positions, until, positions + 1)
