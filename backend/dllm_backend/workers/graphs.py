"""CUDA graphs: the shapes that have one, and the inputs, at padded sizes, that they read."""

import bisect
import logging
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_backend.batch import MAX_DRAFTS_PER_PASS
from dllm_backend.kernels.attention import context as attention
from dllm_backend.kernels.recorder import Recorder, Work
from dllm_backend.kernels.transfer import staged
from dllm_backend.models.network import ImageRows, ModelInput, conditioning_inputs
from dllm_backend.workers.memory import is_out_of_memory
from dllm_backend.workers.plan import Group, StepPlan
from dllm_backend.workers.tables import CanvasTable
from dllm_backend.workers.torch_runner import TorchRunner
from dllm_client.protocol.limits import BIASED_TOKENS, LISTED_TOKENS

# Token, position, visible_until and window_end. Its slots in the pools follow, and any adapter's.
ROW_FIELDS = 4
# Beside its canvas, a record holds a few figures, lists of token ids, and a `logit_bias`.
LONGEST_RECORD = 64 + 4 * LISTED_TOKENS + 2 * BIASED_TOKENS
logger = logging.getLogger(__name__)

# A capture holds up every request for as long as a few eager steps, so a shape must recur first.
STEPS_BEFORE_CAPTURE, STEPS_BEFORE_RETRY = 16, 1024
MAX_GRAPHS, MAX_FAILURES, MAX_COUNTED_SHAPES = 512, 4, 4096


class GroupShape(NamedTuple):
    table: CanvasTable
    records: int  # with padding
    variant: tuple[int, ...] = ()


class Shape(NamedTuple):
    """All that two steps must share for one graph to serve both."""

    rows: int
    groups: tuple[GroupShape, ...] = ()  # those in the graph


def bucket_sizes(max_rows: int) -> list[int]:
    """Past the smallest sizes, padding adds at most a quarter to a pass."""
    sizes = [4]
    while sizes[-1] < max_rows:
        sizes.append(sizes[-1] + max(min(8, sizes[-1]), 1 << sizes[-1].bit_length() - 3))
    return [*sizes[:-1], max_rows]


class InputBuffer:
    """One upload holds, in order: the rows' fields, the tiles, the records and the pages.

    Each kind of layer has its own slots, tiles and pages. Where any of those starts, but for the
    second kind's pages, depends only on the step's Shape.
    """

    def __init__(self, runner: TorchRunner) -> None:
        capacity, device = runner.capacity, runner.device
        self._capacity, self._pool = capacity, runner.pool
        self._tilings, self._has_adapters = runner.tilings, runner.adapters is not None
        rows = capacity.max_batch_tokens
        self.sizes = bucket_sizes(rows)
        self._max_segments = capacity.max_running_requests + MAX_DRAFTS_PER_PASS
        self._tile_bounds = {size: self._bound_tiles(size) for size in self.sizes}
        # A draft lists its sequence's pages, and then a page for each of its rows at most.
        max_pages = -(-capacity.max_model_len // capacity.page_size) * self._max_segments + rows
        # Twice what the records can need, for those that pad them.
        self._record_room = 2 * (self._max_segments * LONGEST_RECORD + 4 * rows)
        length = self._records_at(rows) + self._record_room + max_pages * len(self._tilings)
        self.whole = torch.zeros(length, dtype=torch.long, device=device)
        self.used = 0  # by the last upload
        self._arrivals = attention.new_arrivals(device)
        self._extras = conditioning_inputs(self.whole[:rows], runner.vocabulary.conditioning_size)

    def padded(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]

    def shape_of(self, rows: int, groups: list[Group]) -> Shape:
        """With those groups in its graph, if there is room for their records."""
        counts, length = [], 0
        for group in groups:
            table, width = group.table, group.table.key.width
            count = self.padded(len(group.indices) * width) // width * group.copies
            counts.append(GroupShape(table, count, group.variant))
            length += count * table.records.shape[1]
        return Shape(self.padded(rows), tuple(counts) if length <= self._record_room else ())

    def upload(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> None:
        rows, count, size = plan.rows, len(plan.tokens), shape.rows
        at = self._records_at(size)
        pages_at = at + sum([n * table.records.shape[1] for table, n, _ in shape.groups])
        array = np.zeros(pages_at + len(rows.pages) * len(self._tilings), np.int64)

        bounds = self._tile_bounds[size]
        fields = array[: bounds[0]].reshape(-1, _even(size))
        fields[:ROW_FIELDS, :count] = (
            plan.tokens,
            rows.positions,
            rows.visible_until,
            rows.window_end,
        )
        if plan.adapter_slots is not None:
            fields[-1, :count] = plan.adapter_slots
        for index, tiling in enumerate(self._tilings):
            own, slots = rows.sliding() if tiling.window else rows, fields[ROW_FIELDS + index]
            slots[count:] = self._capacity.slots_of(tiling.window)  # the pool's scratch slot
            slots[:count] = own.slots(own.segment, own.positions)
            tiles = attention.cut_into_tiles(own, size, pages_at, tiling)
            tiles_at = bounds[index]
            array[tiles_at] = len(tiles)
            array[tiles_at + 1 : tiles_at + 1 + tiles.size] = tiles.ravel()
            array[pages_at : (pages_at := pages_at + len(own.pages))] = own.pages
        for group, (table, n, _) in zip(groups, shape.groups, strict=True):
            group.write_padded(array[at : (at := at + n * table.records.shape[1])].reshape(n, -1))

        self.used = len(array)
        self.whole[: len(array)].copy_(staged(array, self.whole.device), non_blocking=True)
        if self._extras:
            self._extras[0].zero_()

    def model_input(self, rows: attention.Rows, images: ImageRows, size: int) -> ModelInput:
        bounds = self._tile_bounds[size]
        fields = self.whole[: bounds[0]].view(-1, _even(size))[:, :size]
        tokens, positions, visible_until, window_end, *slots = fields.unbind()
        padded = [
            attention.PaddedRows(
                page_size=self._capacity.page_size,
                tiling=tiling,
                slots=slots[index],
                visible_until=visible_until,
                window_end=window_end,
                tiles=self.whole[bounds[index] : bounds[index + 1]],
                pages=self.whole,
                arrivals=self._arrivals,
            )
            for index, tiling in enumerate(self._tilings)
        ]
        context = attention.KVContext(rows, self._pool, padded[0], padded[-1])
        extras = (own[:size] for own in self._extras)
        inputs = ModelInput(tokens, positions, context, images, *extras)
        return replace(inputs, adapter_slots=slots[-1]) if self._has_adapters else inputs

    def parts(self, size: int, used: int) -> list[Tensor]:
        """All that a pass of this size reads."""
        return [self.whole[:used], *(own[:size] for own in self._extras)]

    def records(self, shape: Shape) -> list[Tensor]:
        at = self._records_at(shape.rows)
        return [
            self.whole[at : (at := at + n * table.records.shape[1])].view(n, -1)
            for table, n, _ in shape.groups
        ]

    def _records_at(self, size: int) -> int:
        return self._tile_bounds[size][-1]

    def _bound_tiles(self, size: int) -> list[int]:
        """Where each kind's tiles start, and where the last end."""
        counts = (attention.max_tiles(size, self._max_segments, own) for own in self._tilings)
        lengths = (_even(1 + attention.TILE_FIELDS * count) for count in counts)
        fields = ROW_FIELDS + len(self._tilings) + self._has_adapters
        return list(accumulate(lengths, initial=fields * _even(size)))


def _even(count: int) -> int:
    """Triton compiles a kernel again for an address that is no multiple of 16 bytes."""
    return count + count % 2


class Graphs:
    def __init__(self, recorder: Recorder | None) -> None:
        self.replays: dict[Shape, Work] = {}
        self.captures = 0  # tried so far
        self._recorder = recorder
        self._sightings: Counter[Shape] = Counter()
        self._failures = 0

    @property
    def can_capture(self) -> bool:
        return self._recorder is not None and self._failures < MAX_FAILURES

    def is_due(self, shape: Shape) -> bool:
        """Counts a step that had no graph. True once, when its shape has earned one."""
        if len(self._sightings) >= MAX_COUNTED_SHAPES:
            self._sightings.clear()
        self._sightings[shape] += 1
        return self._sightings[shape] == STEPS_BEFORE_CAPTURE and self.can_capture

    def capture(self, shape: Shape, work: Work) -> None:
        assert self._recorder
        self.captures += 1
        if self._recorder.num_graphs >= MAX_GRAPHS:
            # None can be destroyed alone. The shapes that are still in use will earn theirs again.
            logger.info("%d CUDA graphs have been captured, so they are dropped", MAX_GRAPHS)
            self.clear()
        try:
            self.replays[shape] = self._recorder.record(work)
        except Exception as error:
            # Memory may be free another time. Any other cause would only come again.
            is_lasting = not is_out_of_memory(error)
            self._failures += is_lasting
            self._sightings[shape] = STEPS_BEFORE_CAPTURE if is_lasting else -STEPS_BEFORE_RETRY
            logger.warning(
                "could not capture a CUDA graph of %d rows, so such steps run without one%s: %s",
                shape.rows,
                "" if self.can_capture else ", and no more will be tried",
                error,
            )

    def forget(self, table: CanvasTable) -> None:
        """The recorder keeps the table's graphs, but they are never replayed."""
        for held in (self.replays, self._sightings):
            for shape in [shape for shape in held if any(g.table is table for g in shape.groups)]:
                del held[shape]

    def clear(self) -> None:
        self.replays.clear()
        self._sightings.clear()
        if self._recorder:
            self._recorder.close()

    def close(self) -> None:
        """Later steps run without graphs."""
        self.clear()
        self._recorder = None
