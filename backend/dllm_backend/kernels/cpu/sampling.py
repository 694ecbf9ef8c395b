"""Calls into sampling.c."""

from ctypes import CDLL

import torch
from torch import Tensor

from dllm_backend.kernels.cpu.library import constant


def sample(
    c: CDLL, logits: Tensor, mask_logit: Tensor, sampling: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rows, size = logits.shape
    threads = torch.get_num_threads()
    assert mask_logit.shape == keys.shape == (rows,) and sampling.shape == (rows, 5)
    assert logits.dtype is mask_logit.dtype is sampling.dtype is torch.float32
    assert keys.dtype is torch.int32
    scratch = logits.new_empty(threads, size + constant(c, "lanes"))
    inputs = logits, mask_logit, sampling, keys, scratch
    draw = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows), logits.new_empty(rows)
    c.sample(*(tensor.data_ptr() for tensor in (*inputs, *draw)), rows, size, threads)
    return draw
