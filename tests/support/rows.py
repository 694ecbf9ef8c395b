"""An awkward pass, for each attention kernel's test."""

from dllm_backend.kernels.attention.context import sample_rows


def straddling_rows():
    return sample_rows(starts=[0, 131, 7, 60], ends=[37, 135, 8, 90], block=12, page_size=15)
