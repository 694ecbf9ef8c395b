"""A step's small work on its canvases, one to a program. `workers/canvas_kernels.py` has the rest.

Requests choose the widths, so nothing here is compiled for a width, a stride or an alignment.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = tl.constexpr(128)
FINAL, STEP, TOKENS = (tl.constexpr(column) for column in range(3))  # of a stored canvas


def unspecialized(kernel: Callable[..., None]) -> Any:
    return triton.jit(kernel, do_not_specialize=list(inspect.signature(kernel).parameters))


@triton.jit
def _columns(width: int) -> tuple[int, int, int, int, int]:
    """Where a stored canvas has `open`, `max_steps`, `pinned` and `seed`, and then its size."""
    return 2 + width, 2 + 2 * width, 3 + 2 * width, 3 + 3 * width, 3 + 4 * width


@unspecialized
def open_kernel(
    opens_at: tl.tensor,  # these five are columns of the records
    start: tl.tensor,
    row_offset: tl.tensor,
    read: tl.tensor,
    opening: tl.tensor,
    table: tl.tensor,
    previous: tl.tensor,
    current: tl.tensor,
    numbers: tl.tensor,  # [2, n]: the next step, and how far it has moved
    flags: tl.tensor,  # [3, n]: it opens, this step is its last, it is running
    places: tl.tensor,  # [2, n, width]: positions and rows
    slot_flags: tl.tensor,  # [2, n, width]: open and pinned
    stride: int,
    width: int,
    looks_ahead: int,
) -> None:
    canvas, count = tl.program_id(0), tl.num_programs(0)
    open_at, max_steps_at, pinned_at, _, size = _columns(width)
    record = canvas * stride
    stored = table + tl.load(read + record) * size
    opens = tl.load(stored + FINAL) >= tl.load(opens_at + record)
    own = tl.where(opens, opening + record, stored)
    for first in range(0, size, TILE):
        column = first + tl.arange(0, TILE)
        place, exists = canvas * size + column, column < size
        tl.store(previous + place, tl.load(stored + column, exists), exists)
        tl.store(current + place, tl.load(own + column, exists), exists)
    next_step = tl.load(own + STEP) + 1
    moved_by = tl.where(opens, tl.load(opens_at + record), 0) * looks_ahead
    tl.store(numbers + canvas, next_step)
    tl.store(numbers + count + canvas, moved_by)
    tl.store(flags + canvas, opens)
    tl.store(flags + count + canvas, next_step >= tl.load(own + max_steps_at))
    tl.store(flags + 2 * count + canvas, tl.load(own + FINAL) == 0)
    for first in range(0, width, TILE):
        slot = first + tl.arange(0, TILE)
        place, exists = canvas * width + slot, slot < width
        position, second = tl.load(start + record) + moved_by + slot, count * width + place
        tl.store(places + place, position, exists)
        tl.store(places + second, position + tl.load(row_offset + record), exists)
        tl.store(slot_flags + place, tl.load(own + open_at + slot, exists) != 0, exists)
        tl.store(slot_flags + second, tl.load(own + pinned_at + slot, exists) != 0, exists)


@torch.library.custom_op("dllm::open_canvases", mutates_args=["results"])
def open_canvases(
    record: list[Tensor], table: Tensor, results: list[Tensor], looks_ahead: bool
) -> None:
    _, count, width = results[-1].shape
    open_kernel[(count,)](*record, table, *results, record[0].stride(0), width, int(looks_ahead))


@unspecialized
def feed_kernel(
    previous: tl.tensor,
    current: tl.tensor,
    moved_by: tl.tensor,
    rows: tl.tensor,
    offered: tl.tensor,  # by the algorithm, `stride` apart
    fed: tl.tensor,
    tokens: tl.tensor,  # the pass's
    stride: int,
    width: int,
    fed_width: int,
) -> None:
    canvas = tl.program_id(0)
    _, _, pinned_at, seed_at, size = _columns(width)
    own, moved = current + canvas * size, tl.load(moved_by + canvas)
    for first in range(0, width, TILE):
        slot = first + tl.arange(0, TILE)
        exists = slot < width
        token = tl.load(offered + canvas * stride + slot, exists)
        is_pinned = tl.load(own + pinned_at + slot, exists) != 0
        token = tl.where(is_pinned, tl.load(own + seed_at + slot, exists), token)
        token = tl.where(tl.load(own + FINAL) == 0, token, tl.load(own + TOKENS + slot, exists))
        tl.store(fed + canvas * width + slot, token, exists)
        row = tl.load(rows + canvas * width + slot, exists)
        tl.store(tokens + row, token, slot < fed_width)
        finished = tl.load(previous + canvas * size + TOKENS + slot, exists)
        tl.store(tokens + row - moved, finished, exists & (moved > 0))


@torch.library.custom_op("dllm::feed_canvases", mutates_args=["fed", "tokens"])
def feed_canvases(inputs: list[Tensor], fed: Tensor, tokens: Tensor, fed_width: int) -> None:
    count, width = fed.shape
    feed_kernel[(count,)](*inputs, fed, tokens, inputs[-1].stride(0), width, fed_width)


@unspecialized
def confident_kernel(
    current: tl.tensor,
    is_open: tl.tensor,
    proposal: tl.tensor,
    confidence: tl.tensor,
    threshold: tl.tensor,  # these two are `stride` apart
    sub_block: tl.tensor,
    tokens: tl.tensor,
    stays_open: tl.tensor,
    final: tl.tensor,
    stride: int,
    width: int,
) -> None:
    canvas = tl.program_id(0)
    at, own = canvas * width, current + canvas * _columns(width)[4]
    leftmost = width
    for first in range(0, width, TILE):
        slot = first + tl.arange(0, TILE)
        found = tl.where(tl.load(is_open + at + slot, slot < width, False), slot, width)
        leftmost = tl.minimum(leftmost, tl.min(found, 0))
    part = tl.load(sub_block + canvas * stride).to(tl.int32)
    end = tl.minimum(tl.where(part > 0, (leftmost // tl.maximum(part, 1) + 1) * part, width), width)
    top, best = -1.0, leftmost
    for first in range(0, end, TILE):
        slot = first + tl.arange(0, TILE)
        is_due = tl.load(is_open + at + slot, slot < end, False)
        sureness = tl.load(confidence + at + slot, is_due, -1.0)
        own_top = tl.max(sureness, 0)
        best = tl.where(own_top > top, tl.min(tl.where(sureness == own_top, slot, width), 0), best)
        top = tl.maximum(top, own_top)
    left = 0
    for first in range(0, width, TILE):
        slot = first + tl.arange(0, TILE)
        exists = slot < width
        was_open = tl.load(is_open + at + slot, exists, False)
        is_sure = tl.load(confidence + at + slot, exists) > tl.load(threshold + canvas * stride)
        settles = was_open & (slot < end) & (is_sure | (slot == best))
        before = tl.load(own + TOKENS + slot, exists)
        tl.store(
            tokens + at + slot,
            tl.where(settles, tl.load(proposal + at + slot, exists), before),
            exists,
        )
        tl.store(stays_open + at + slot, was_open & ~settles, exists)
        left += tl.sum((was_open & ~settles).to(tl.int32), 0)
    tl.store(final + canvas, tl.where(left == 0, width, tl.load(own + FINAL)))


@torch.library.custom_op("dllm::settle_confident", mutates_args=["results"])
def settle_confident(inputs: list[Tensor], results: list[Tensor]) -> None:
    count, width = results[0].shape
    assert inputs[-1].stride(0) == inputs[-2].stride(0)
    confident_kernel[(count,)](*inputs, *results, inputs[-1].stride(0), width)


@unspecialized
def report_kernel(
    current: tl.tensor,
    fed: tl.tensor,
    tokens: tl.tensor,  # these three are the algorithm's results
    is_open: tl.tensor,
    final: tl.tensor,
    is_last: tl.tensor,
    proposal: tl.tensor,
    log_total: tl.tensor,
    reports: tl.tensor,
    width: int,
) -> None:
    canvas = tl.program_id(0)
    open_at, max_steps_at, _, _, size = _columns(width)
    own, report = current + canvas * size, reports + canvas * (size + width + 1)
    was_final, is_final = tl.load(own + FINAL), tl.load(final + canvas)
    is_out_of_steps = tl.load(is_last + canvas) & (is_final == 0)
    is_final = tl.where(is_out_of_steps, width, is_final)
    tl.store(report + FINAL, tl.where(was_final == 0, is_final, was_final))
    tl.store(report + STEP, tl.load(own + STEP) + 1)
    for first in range(max_steps_at, size, TILE):  # no step changes these
        column = first + tl.arange(0, TILE)
        tl.store(report + column, tl.load(own + column, column < size), column < size)
    total = 0.0
    for first in range(0, width, TILE):
        slot = first + tl.arange(0, TILE)
        place, exists = canvas * width + slot, slot < width
        stays_open, token = tl.load(is_open + place, exists, False), tl.load(tokens + place, exists)
        token = tl.where(stays_open & is_out_of_steps, tl.load(proposal + place, exists), token)
        token = tl.where(was_final == 0, token, tl.load(own + TOKENS + slot, exists))
        tl.store(report + TOKENS + slot, token, exists)
        tl.store(report + open_at + slot, stays_open & ~is_out_of_steps, exists)
        tl.store(report + size + slot, tl.load(fed + place, exists), exists)
        total += tl.sum(tl.load(log_total + place, exists, 0.0), 0)
    tl.store(report + size + width, tl.abs(total) < float("inf"))


@torch.library.custom_op("dllm::report_canvases", mutates_args=["reports"])
def report_canvases(inputs: list[Tensor], reports: Tensor) -> None:
    assert all(own.is_contiguous() for own in inputs)
    count, width = inputs[1].shape
    report_kernel[(count,)](*inputs, reports, width)
