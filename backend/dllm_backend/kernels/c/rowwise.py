"""Calls into rowwise.c, which sees only addresses. So each layout is checked here."""

from ctypes import CDLL

import torch
from torch import Tensor


def rms_norm(c: CDLL, weight: Tensor, eps: float, x: Tensor, out: Tensor | None = None) -> Tensor:
    """x: [rows, *weight.shape]; weight: [size] or [heads, size], contiguous."""
    out = torch.empty_like(x) if out is None else out
    shape, (stride, *within), (out_stride, *out_within) = x.shape, x.stride(), out.stride()
    assert shape[1:] == weight.shape and within == out_within == list(weight.stride())
    sizes = shape[0], weight.numel() // shape[-1], shape[-1]
    c.rms_norm(x.data_ptr(), stride, out.data_ptr(), out_stride, weight.data_ptr(), *sizes, eps)
    return out


def rotate_(c: CDLL, x: Tensor, cos: Tensor, signed_sin: Tensor) -> None:
    """x: [rows, heads, size]; cos and signed_sin: [rows, 1, rotary size], contiguous."""
    (rows, heads, size), (stride, *within), (angles, _, turned) = x.shape, x.stride(), cos.shape
    assert within == [size, 1] and angles == rows and turned <= size
    c.rotate(
        x.data_ptr(), stride, cos.data_ptr(), signed_sin.data_ptr(), rows, heads, size, turned // 2
    )


def silu_gated(c: CDLL, gate_and_up: Tensor) -> Tensor:
    x, (rows, both) = gate_and_up.contiguous(), gate_and_up.shape
    out = x.new_empty(rows, both // 2)
    c.silu_gated(x.data_ptr(), out.data_ptr(), rows, both // 2)
    return out


def divide_by_peak(c: CDLL, x: Tensor, least: float) -> tuple[Tensor, Tensor]:
    x, (rows, size) = x.contiguous(), x.shape
    out, peaks = torch.empty_like(x), x.new_empty(rows, 1)
    c.divide_by_peak(x.data_ptr(), out.data_ptr(), peaks.data_ptr(), rows, size, least)
    return out, peaks


def summarize(c: CDLL, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x, (rows, size) = logits.contiguous(), logits.shape
    results = x.new_empty(rows), x.new_empty(rows, dtype=torch.long), x.new_empty(rows)
    c.summarize(x.data_ptr(), *(result.data_ptr() for result in results), rows, size)
    return results
