"""Calls into rowwise.c, which sees only addresses. So each layout is checked here."""

from ctypes import CDLL

import torch
from torch import Tensor


def rms_norm(c: CDLL, weight: Tensor, eps: float, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    assert x.is_contiguous()
    c.rms_norm(x.data_ptr(), out.data_ptr(), _gains(weight, x), *x.shape, x.itemsize, eps)
    return out


def rotate_(
    c: CDLL, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, eps: float
) -> None:
    shape = x.shape
    stride, *within = x.stride()
    angles, pairs = cos.shape
    assert within == [shape[2], 1] and angles == shape[0] and 2 * pairs <= shape[2]
    tables = cos.data_ptr(), sin.data_ptr(), None if weight is None else _gains(weight, x)
    c.rotate(x.data_ptr(), stride, *tables, *shape, pairs, x.itemsize, eps)


def silu_gated(c: CDLL, gate_and_up: Tensor) -> Tensor:
    x = gate_and_up.contiguous()
    rows, both = x.shape
    out = x.new_empty(rows, both // 2)
    c.silu_gated(x.data_ptr(), out.data_ptr(), rows, both // 2, x.itemsize)
    return out


def _gains(weight: Tensor, x: Tensor) -> int:
    assert weight.shape == x.shape[1:] and weight.is_contiguous() and weight.dtype is x.dtype
    return weight.data_ptr()
