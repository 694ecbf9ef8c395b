"""The parts of a step that every algorithm shares: opening canvases, feeding them, and reporting.

In torch each is a dozen small operations or more. On a GPU each is one kernel, and so is the step
of the usual algorithm.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases, Parameters
from dllm_backend.algorithms.low_confidence import settle_confident
from dllm_backend.algorithms.scores import Proposal
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels
from dllm_backend.workers.records import Record, StoredCanvas, canvas_sizes, record_sizes


class CanvasShape(NamedTuple):
    sizes: StoredCanvas[int]
    fed_width: int  # the leading slots that have a row
    looks_ahead: bool
    slot_numbers: Tensor  # [width]


class Opened(NamedTuple):
    """n canvases, as a step finds them."""

    previous: Tensor  # [n, columns]: what the table holds
    current: Tensor  # the same, or the opening that replaces it
    stored: StoredCanvas[Tensor]  # the columns of that
    canvases: Canvases  # and as an algorithm sees it, with no state
    opens: Tensor  # bool [n, 1]
    is_running: Tensor  # bool [n, 1]: it has not finished
    next_step: Tensor  # [n, 1]
    # [n, 1]. A canvas that opens because the one before it has finished stands that much later.
    moved_by: Tensor | None
    positions: Tensor  # [n, width]
    rows: Tensor  # [n, width], of the pass


class CanvasKernel:
    """In plain torch, which says what each part does."""

    def open(self, shape: CanvasShape, record: Record[Tensor], table: Tensor) -> Opened:
        previous = table.index_select(0, record.read[:, 0])
        opens = previous[:, :1] >= record.opens_at
        current = record.opening.where(opens, previous)
        stored = StoredCanvas(*current.split_with_sizes(shape.sizes, 1))
        next_step, positions, moved_by = stored.step + 1, record.start + shape.slot_numbers, None
        if shape.looks_ahead:
            positions += (moved_by := opens * record.opens_at)
        return Opened(
            previous,
            current,
            stored,
            as_canvases(stored, next_step, {}),
            opens,
            is_running=stored.final == 0,
            next_step=next_step,
            moved_by=moved_by,
            positions=positions,
            rows=positions + record.row_offset,
        )

    def feed(self, shape: CanvasShape, opened: Opened, offered: Tensor, tokens: Tensor) -> Tensor:
        """Writes the canvases into the pass's tokens, and returns what each slot was fed.

        A finished canvas goes in as it is. Where one has just opened, the finished one goes into
        the rows before it.
        """
        stored, rows, width = opened.stored, opened.rows, shape.sizes.tokens
        if opened.moved_by is not None:
            finished = StoredCanvas(*opened.previous.split_with_sizes(shape.sizes, 1)).tokens
            # Other canvases get back what their rows hold. Their last slot may have no row.
            before = (rows - opened.moved_by).minimum(rows[:, shape.fed_width - 1, None])
            tokens[before] = finished.where(opened.moved_by > 0, tokens[before])
        fed = stored.seed.where(opened.canvases.pinned, offered)
        fed = fed.where(opened.is_running, stored.tokens)
        if shape.fed_width < width:
            tokens[rows[:, : shape.fed_width]] = fed[:, : shape.fed_width]
        else:
            tokens[rows] = fed
        return fed

    def settle_confident(
        self, opened: Opened, canvases: Canvases, proposal: Proposal, parameters: Parameters
    ) -> Canvases:
        return settle_confident(canvases, proposal, parameters)

    def report(
        self, opened: Opened, fed: Tensor, after: Canvases, proposal: Tensor, log_total: Tensor
    ) -> Tensor:
        """A Report of each canvas, up to its log-probabilities. The last three are [n, width]."""
        stored, after = opened.stored, end_last_steps(after, proposal)
        canvas = stored._replace(
            final=after.final.where(opened.is_running, stored.final),
            step=opened.next_step,
            tokens=after.tokens.where(opened.is_running, stored.tokens),
            open=after.open,
        )
        return torch.cat([*canvas, fed, log_total.sum(1, keepdim=True).isfinite()], 1)


class FusedCanvasKernel(CanvasKernel):
    def __init__(self) -> None:
        from dllm_backend.kernels.cuda import canvases

        self._in_triton = canvases

    def open(self, shape: CanvasShape, record: Record[Tensor], table: Tensor) -> Opened:
        count, width, new = len(record.read), shape.sizes.tokens, table.new_empty
        previous, current = new(count, table.shape[1]), new(count, table.shape[1])
        numbers, flags = new(2, count, 1), new(3, count, 1, dtype=torch.bool)
        places, slot_flags = new(2, count, width), new(2, count, width, dtype=torch.bool)
        columns = [record.opens_at, record.start, record.row_offset, record.read, record.opening]
        results = [previous, current, numbers, flags, places, slot_flags]
        self._in_triton.open_canvases(columns, table, results, shape.looks_ahead)
        stored = StoredCanvas(*current.split_with_sizes(shape.sizes, 1))
        (opens, is_last, is_running), (is_open, pinned) = flags, slot_flags
        return Opened(
            previous,
            current,
            stored,
            Canvases(stored.tokens, is_open, pinned, stored.step, is_last, stored.final, {}),
            opens,
            is_running=is_running,
            next_step=numbers[0],
            moved_by=numbers[1],
            positions=places[0],
            rows=places[1],
        )

    def feed(self, shape: CanvasShape, opened: Opened, offered: Tensor, tokens: Tensor) -> Tensor:
        fed, offered = torch.empty_like(opened.rows), offered.expand_as(opened.rows)
        offered = offered if offered.stride(1) == 1 else offered.contiguous()
        assert opened.moved_by is not None
        inputs = [opened.previous, opened.current, opened.moved_by, opened.rows, offered]
        self._in_triton.feed_canvases(inputs, fed, tokens, shape.fed_width)
        return fed

    def settle_confident(
        self, opened: Opened, canvases: Canvases, proposal: Proposal, parameters: Parameters
    ) -> Canvases:
        like = opened.rows, opened.canvases.open, opened.next_step
        tokens, is_open, final = results = [torch.empty_like(own) for own in like]
        inputs = [opened.current, canvases.open, *proposal]
        inputs += parameters["threshold"], parameters["sub_block_size"]
        self._in_triton.settle_confident(inputs, results)
        return replace(canvases, tokens=tokens, open=is_open, final=final)

    def report(
        self, opened: Opened, fed: Tensor, after: Canvases, proposal: Tensor, log_total: Tensor
    ) -> Tensor:
        (count, width), size = fed.shape, opened.current.shape[1]
        by_slot = (own.expand_as(fed) for own in (after.tokens, after.open))
        by_canvas = (own.expand_as(opened.next_step) for own in (after.final, after.is_last))
        inputs = [opened.current, fed, *by_slot, *by_canvas, proposal, log_total]
        reports = fed.new_empty(count, size + width + 1)
        self._in_triton.report_canvases([own.contiguous() for own in inputs], reports)
        return reports


class CanvasKernels(Operation[CanvasKernel]):
    kind = "canvases"
    is_in_forward_pass = is_tuned = False

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels, "of any width")

    def candidates(self, max_rows: int) -> list[Candidate[CanvasKernel]]:
        builders: dict[str, Callable[[], CanvasKernel]] = {PLAIN: CanvasKernel}
        if self.target.has_triton:
            builders = {"Triton": FusedCanvasKernel} | builders
        return [Candidate(*pair) for pair in builders.items()]

    def trials(self, max_rows: int) -> list[Trial[CanvasKernel]]:
        return [self._trial(4, 4, looks_ahead=True), self._trial(133, 132, looks_ahead=False)]

    def _trial(self, width: int, fed_width: int, *, looks_ahead: bool) -> Trial[CanvasKernel]:
        """Its canvases run on, or have finished, or open, in every combination."""
        count, sizes, device = 12, canvas_sizes(width), self.target.device
        shape = CanvasShape(sizes, fed_width, looks_ahead, torch.arange(width, device=device))
        number = torch.arange(count, device=device)[:, None]
        both = (self.noise(2 * count, sum(sizes), dtype=torch.float32).abs() * 1.5).long()
        table, openings = both.chunk(2)
        table[:, :1], openings[:, :1] = number % 2 * width, 0
        opens_at = torch.tensor([0, width, width + 1], device=device)[number % 3]
        layout = record_sizes(opening=sum(sizes))
        records = number.new_zeros(count, sum(layout))
        record = Record(*records.split_with_sizes(layout, 1))
        record.opens_at[:], record.start[:], record.read[:] = opens_at, 7 * number, number
        record.row_offset[:], record.opening[:] = (2 * width - 7) * number, openings
        offered, tokens = (self.noise(2, count, width, dtype=torch.float32).abs() * 99).long()
        # In few steps, so that some tie.
        confidence = self.noise(count, width, dtype=torch.float32).sigmoid().mul(8).floor() / 8
        numbers = torch.cat([number % 4 / 4 + 0.25, number // 4 * 1.5], 1).chunk(2, 1)
        parameters = dict(zip(("threshold", "sub_block_size"), numbers, strict=True))
        log_total = confidence / number

        def run(kernel: CanvasKernel) -> list[Tensor]:
            opened, rows = kernel.open(shape, record, table), number.new_zeros(2 * count * width)
            fed = kernel.feed(shape, opened, offered, rows)
            proposal = Proposal(tokens, confidence)
            after = kernel.settle_confident(opened, opened.canvases, proposal, parameters)
            reports = kernel.report(opened, fed, after, tokens, log_total)
            return [
                opened.opens,
                opened.is_running,
                opened.next_step,
                opened.positions,
                rows,
                reports,
            ]

        return Trial(run, lambda: run(CanvasKernel()))


def end_last_steps(canvases: Canvases, proposal: Tensor) -> Canvases:
    """A canvas that is out of steps takes its proposal wherever it is open, and finishes."""
    out_of_steps = canvases.is_last & (canvases.final == 0)
    return canvases.write(canvases.open & out_of_steps, proposal).finish(out_of_steps)


def as_canvases(
    stored: StoredCanvas[Tensor], next_step: Tensor, state: dict[str, Tensor]
) -> Canvases:
    return Canvases(
        tokens=stored.tokens,
        open=stored.open.bool(),
        pinned=stored.pinned.bool(),
        step=stored.step,
        is_last=next_step >= stored.max_steps,
        final=stored.final,
        state=state,
    )
