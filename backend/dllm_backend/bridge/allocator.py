"""Tunes glibc's allocator. That changes the whole process, so only a server does it."""

import ctypes

from dllm_backend.collector import collector_paused

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_temporaries_mapped(device: str) -> None:
    """It hands large blocks back at once, so a CPU would fault each new tensor in again."""
    with collector_paused():
        import torch

    if device == "cpu" or not torch.cuda.is_available():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 64 << 20)
