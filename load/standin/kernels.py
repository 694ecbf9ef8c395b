"""What each Triton kernel does, in plain torch, from the same arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.algorithms.low_confidence import settle_confident
from dllm_backend.algorithms.scores import Proposal
from dllm_backend.kernels.attention.context import TILE_FIELDS
from dllm_backend.kernels.attention.layer import plain_rotate_, with_values
from dllm_backend.kernels.cuda import (
    attention,
    canvases,
    experts,
    linear,
    matmul,
    residual,
    routing,
    rowwise,
    sampling,
    tempering,
    weights,
)
from dllm_backend.kernels.linear.quantized import Code, QuantizedWeight
from dllm_backend.kernels.mixture.router import RoutingRule, group_by_expert, plain_choose
from dllm_backend.kernels.residual import BranchScales, plain_add_parts, plain_join, plain_sandwich
from dllm_backend.kernels.rowwise import RowKernel, plain_gated, plain_rms_norm
from dllm_backend.kernels.sampling import plain_noise_keys, plain_sample
from dllm_backend.kernels.tempering import plain_softcap_, plain_temper
from dllm_backend.workers.canvas_kernels import CanvasKernel, CanvasShape, Opened
from dllm_backend.workers.records import Record, canvas_sizes


def _attend(
    q: Tensor,
    pool: Tensor,
    tiles: Tensor,
    pages: Tensor,
    visible_until: Tensor,
    window_end: Tensor,
    arrivals: Tensor,
    out: Tensor,
    scale: float,
    window: int,
    page_size: int,
    tile: list[int],
) -> None:
    listed = tiles[1 : 1 + TILE_FIELDS * int(tiles[0])].view(-1, TILE_FIELDS)
    for first, count, first_page, _, _, start, end, distance in listed[listed[:, 3] == 0].tolist():
        rows = slice(first, first + count)
        since = max(0, int(window_end[rows].min()) - window) if window else 0
        keys = torch.arange(since, max(since, int(visible_until[rows].max())))
        sees = keys < visible_until[rows, None]
        if window:
            sees &= keys >= window_end[rows, None] - window
        keys += distance * ((start <= keys) & (keys < end))
        slots = pages[first_page + keys // page_size] * page_size + keys % page_size
        k, v = pool[slots].transpose(0, 1).chunk(2)
        own = q[rows].transpose(0, 1)
        mixed = F.scaled_dot_product_attention(own, k, v, sees, scale=scale, enable_gqa=True)
        out[rows] = mixed.transpose(0, 1)


def _rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    out.copy_(F.rms_norm(x, x.shape[1:], weight, eps))


def _gated(activation: str, gate_and_up: Tensor, out: Tensor) -> None:
    out.copy_(plain_gated(activation, gate_and_up))


def _rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    eps: float,
    values: str,
    pool: Tensor,
    slots: Tensor,
) -> None:
    stored = pool.shape[1]
    whole = with_values(x, stored // 2, values, eps)
    plain_rotate_(whole[:, : -stored // 2], cos, sin, weight, eps)
    pool[slots] = whole[:, -stored:]
    x[:, : whole.shape[1] - stored] = whole[:, :-stored].clone()


def _dequantize(*operands: Any, like: Tensor) -> Tensor:
    codes, scales, zeros, row_scales, (bits, mantissa_bits, group) = operands
    if scales is None:
        return cast(Tensor, codes)
    code = Code(bits, mantissa_bits)
    inputs = like.shape[1]
    weight = QuantizedWeight(code, inputs, group, codes, scales, row_scales, zeros)
    return weight.dequantize().to(like.dtype)


def _linear(x: Tensor, *arguments: Any) -> None:
    *operands, bias, gain, eps, out, gate, adds, tile = arguments
    normed = x if gain is None else F.rms_norm(x, x.shape[1:], gain, eps)
    _matmul(normed, *operands, bias, None, out, gate, adds, tile)


def _matmul(x: Tensor, *arguments: Any) -> None:
    *operands, bias, _, out, gate, adds, _ = arguments
    result = F.linear(x.to(out.dtype), _dequantize(*operands, like=x).to(out.dtype), bias)
    result = plain_gated(gate, result) if gate else result
    out.copy_(result + out if adds else result)


def _experts(x: Tensor, steps: Tensor | None, *arguments: Any) -> None:
    *operands, counts, routes, shares, out, gate, _ = arguments
    x = x if steps is None else (x.float() * steps).to(out.dtype)
    stack = _dequantize(*operands, like=x)
    for weight, count, listed in zip(stack, counts.tolist(), routes.long(), strict=True):
        own = listed[:count]
        result = F.linear(x[own // (len(out) // len(x))], weight)
        result = plain_gated(gate, result) if gate else result
        out[own] = result if shares is None else result.mul_(shares.view(-1, 1)[own])


def _router_logits(x: Tensor, weight: Tensor, logits: Tensor, *_: object) -> None:
    logits.zero_()[:, 0] = F.linear(x.float(), weight)


def _choose(logits: Tensor, bias: Tensor, scales: Tensor, positions: Tensor, *rest: Any) -> None:
    results, scale, figures = rest
    own = routing.Rule(*figures)
    rule = RoutingRule(
        own.top_k,
        "sigmoid" if own.is_sigmoid else "softmax",
        normalizes=bool(own.normalizes),
        scale=scale,
        expert_scales=scales,
        bias=bias,
        groups=own.groups,
        kept_groups=own.kept_groups,
        block=own.block,
        capacity=own.capacity,
    )
    chosen, shares = plain_choose(logits.sum(1), rule, positions)
    _copy_all(results, [chosen, shares, *group_by_expert(chosen, own.experts)])


def _norms(gains: list[Tensor], eps: float) -> list[RowKernel]:
    return [partial(plain_rms_norm, gain, eps) for gain in gains]


def _sandwich(gains: list[Tensor], eps: float, x: Tensor, y: Tensor, outs: list[Tensor]) -> None:
    _copy_all(outs, plain_sandwich(_norms(gains, eps), x, y))


def _join(gains: list[Tensor], eps: float, scales: list[Tensor], *tensors: Tensor) -> None:
    plain_join(_norms(gains, eps), BranchScales(*scales), *tensors)


def _temper(
    logits: Tensor, best: Tensor, temperatures: Tensor, keys: Tensor, *outs: Tensor
) -> None:
    _copy_all(outs, plain_temper(logits, best, temperatures, keys))


def _shape(width: int, fed_width: int = 0, looks_ahead: bool = True) -> CanvasShape:
    return CanvasShape(canvas_sizes(width), fed_width, looks_ahead, torch.arange(width))


def _opened(current: Tensor, width: int) -> Opened:
    """Of canvases that go on from here."""
    blank = Record(*[current[:, :1] * 0] * len(Record._fields))
    record = blank._replace(read=torch.arange(len(current))[:, None], opening=current)
    return CanvasKernel().open(_shape(width), record, current)


def _open(columns: list[Tensor], table: Tensor, results: list[Tensor], looks_ahead: bool) -> None:
    names = "opens_at", "start", "row_offset", "read", "opening"
    record = Record(**dict.fromkeys(Record._fields, table) | dict(zip(names, columns, strict=True)))
    own = CanvasKernel().open(_shape(results[-1].shape[2], 0, looks_ahead), record, table)
    stacks = (
        [own.next_step, 0 * own.next_step if own.moved_by is None else own.moved_by],
        [own.opens, own.canvases.is_last, own.is_running],
        [own.positions, own.rows],
        [own.canvases.open, own.canvases.pinned],
    )
    _copy_all(results, [own.previous, own.current, *map(torch.stack, stacks)])


def _feed(inputs: list[Tensor], fed: Tensor, tokens: Tensor, fed_width: int) -> None:
    (previous, current, moved_by, rows, offered), width = inputs, fed.shape[1]
    opened = _opened(current, width)._replace(previous=previous, moved_by=moved_by, rows=rows)
    fed.copy_(CanvasKernel().feed(_shape(width, fed_width), opened, offered, tokens))


def _settle_confident(inputs: list[Tensor], results: list[Tensor]) -> None:
    current, is_open, tokens, confidence, threshold, sub_block = inputs
    before = replace(_opened(current, tokens.shape[1]).canvases, open=is_open)
    parameters = {"threshold": threshold, "sub_block_size": sub_block}
    after = settle_confident(before, Proposal(tokens, confidence), parameters)
    _copy_all(results, [after.tokens, after.open, after.final])


def _report(inputs: list[Tensor], reports: Tensor) -> None:
    current, fed, tokens, is_open, final, is_last, proposal, log_total = inputs
    opened = _opened(current, fed.shape[1])
    after = replace(opened.canvases, tokens=tokens, open=is_open, final=final, is_last=is_last)
    reports.copy_(CanvasKernel().report(opened, fed, after, proposal, log_total))


def _copy_all(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _dequantize_into(*arguments: Any) -> None:
    *operands, out = arguments
    out.copy_(_dequantize(*operands, like=out))


def _round_to_fp8(x: Tensor, codes: Tensor, steps: Tensor) -> None:
    steps.copy_(x.float().abs().amax(1, keepdim=True).clamp_(min=1e-12) / 448)
    codes.copy_(x / steps)


PLAIN: dict[Any, Callable[..., Any]] = {
    attention.paged_attention: _attend,
    canvases.feed_canvases: _feed,
    canvases.open_canvases: _open,
    canvases.report_canvases: _report,
    canvases.settle_confident: _settle_confident,
    linear.fused_linear: _linear,
    matmul.matmul: _matmul,
    experts.experts_matmul: _experts,
    residual.add_parts_: plain_add_parts,
    residual.join_branches_: _join,
    residual.sandwich_: _sandwich,
    routing.choose: _choose,
    routing.router_logits: _router_logits,
    tempering.softcap_: plain_softcap_,
    tempering.temper_into: _temper,
    rowwise.rms_norm: _rms_norm,
    rowwise.rotate_: _rotate,
    rowwise.round_to_fp8: _round_to_fp8,
    rowwise.gated: _gated,
    sampling.noise_keys: plain_noise_keys,
    sampling.sample: lambda *inputs: tuple(plain_sample(*inputs)),
    weights.dequantize: _dequantize_into,
}
