"""The executor for a GPU: it pads each step to one of a few shapes, and replays its graph."""

import logging
from functools import partial

import torch
from torch import Tensor

from dllm_backend.kernels.tiles import MOST_SPLIT_TILES
from dllm_backend.kernels.transfer import to_device
from dllm_backend.kernels.triton.attention import TiledAttention
from dllm_backend.models.network import ImageRows, Pass
from dllm_backend.workers.buffers import InputBuffer
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.drafts.denoising import start_denoising
from dllm_backend.workers.executor import StepOutput, decide, join
from dllm_backend.workers.graphs import Graphs, GroupShape, Recorder, Shape
from dllm_backend.workers.plan import Group, StepPlan
from dllm_backend.workers.tables import CanvasTable
from dllm_backend.workers.torch_runner import TorchRunner

logger = logging.getLogger(__name__)

MOST_HEADS = 1024


class PaddedExecutor:
    """A graph holds the feeding, the forward pass, the head and the decision.

    Groups that it can't hold are fed before it and decided after it. So are all groups, around a
    graph of the forward pass alone, until their shape has a graph of its own.
    """

    pays_by_the_row = False

    def __init__(self, runner: TorchRunner, recorder: Recorder | None) -> None:
        self.graphs = Graphs(recorder)
        self._runner, self._is_first_step = runner, True
        self._buffer = InputBuffer(runner.capacity, runner.vocabulary, runner.device)
        pool = runner.pool[0]
        self._hidden = pool.new_zeros(
            runner.capacity.max_batch_tokens, runner.vocabulary.hidden_size
        )
        self._arrivals = pool.new_zeros(MOST_SPLIT_TILES * MOST_HEADS, dtype=torch.int32)

    def run(self, plan: StepPlan) -> StepOutput:
        # In a fixed order, so that the order of arrival makes no new shapes.
        inside = sorted((g for g in plan.groups if g.table.can_be_captured), key=_order)
        if self._is_first_step:
            self._is_first_step = False
            self._capture_usual_shapes(plan, inside)
        shape = self._buffer.shape_of(len(plan.tokens), inside)
        if not self._has_graph(plan, shape, inside) and self._has_graph(
            plan, Shape(shape.rows), []
        ):
            shape = Shape(shape.rows)
        inside = inside if shape.groups else []
        self._buffer.upload(plan, shape, inside)

        outside = [group for group in plan.groups if group not in inside]
        steps = [start_denoising(g, to_device(g.records, self._runner.device)) for g in outside]
        for step in steps:
            step.feed(self._buffer.model_input(shape.rows))
        replay = None if plan.images else self.graphs.replays.get(shape)  # no graph holds images
        reports = replay() if replay else self._step(shape, inside, plan.images)
        reports = reports + self._decide(steps)
        by_group = dict(zip(inside + outside, reports, strict=True))
        return StepOutput([by_group[group] for group in plan.groups], self._hidden)

    def forget(self, table: CanvasTable) -> None:
        self.graphs.forget(table)

    def _step(self, shape: Shape, groups: list[Group], images: ImageRows = ()) -> list[Tensor]:
        """What a graph holds. All that differs between two steps of one shape is in the buffer."""
        runner, buffer, size = self._runner, self._buffer, shape.rows
        inputs, (_, positions, slots, *key_ranges) = buffer.model_input(size), buffer.fields(size)
        steps = list(map(start_denoising, groups, buffer.records(shape)))
        for step in steps:
            step.feed(inputs)
        visible_until, window_end = key_ranges
        attend = TiledAttention(
            runner.pool,
            runner.capacity.page_size,
            slots,
            visible_until,
            window_end,
            buffer.tiles(size),
            buffer.whole,
            self._arrivals,
        )
        self._hidden[:size] = runner.network(
            Pass(inputs.tokens, positions, attend, inputs.in_canvas, inputs.conditioning, images)
        )
        return self._decide(steps)

    def _decide(self, steps: list[Denoising]) -> list[Tensor]:
        if not steps:
            return []
        scored = [step.choose_rows(fixed_shape=True) for step in steps]
        return decide(steps, scored, self._runner.logits(self._hidden, join(scored)))

    def _has_graph(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> bool:
        if shape not in self.graphs.replays and self.graphs.is_due(shape):
            self._capture(plan, shape, groups)
        return shape in self.graphs.replays

    def _capture(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> None:
        """On the step's own inputs, so that it writes no page that the step would not."""
        groups = groups if shape.groups else []
        self._buffer.upload(plan, shape, groups)
        self.graphs.capture(shape, partial(self._step, shape, groups))

    def _capture_usual_shapes(self, plan: StepPlan, groups: list[Group]) -> None:
        """The first step is the engine's warm-up, so its table is the one most requests use."""
        sizes = [size for size in self._buffer.sizes if size >= len(plan.tokens)]
        shapes = {Shape(size) for size in sizes}
        for group in groups[:1]:
            table, width = group.table, group.table.key.width
            block_rows = group.batch[0].sample.attention.block_rows
            for count in {
                self._buffer.padded(n * width) // width for n in range(1, table.seats + 1)
            }:
                # A canvas has one block of rows, or two when it commits or looks ahead.
                most = self._buffer.padded(min(sizes[-1], 2 * count * block_rows))
                fitting = [size for size in sizes if count * width <= size <= most]
                own = GroupShape(table, count, group.drafts, group.guesses)
                shapes |= {Shape(size, (own,)) for size in fitting if block_rows}
        if self.graphs.can_capture:
            logger.info("capturing %d CUDA graphs", len(shapes))
        # The largest first, so that the others reuse its memory.
        for shape in sorted(
            shapes, key=lambda s: (s.rows, [g.records for g in s.groups]), reverse=True
        ):
            if self.graphs.can_capture:
                self._capture(plan, shape, groups[:1])


def _order(group: Group) -> tuple[int, int, int]:
    return id(group.table), group.drafts, group.guesses
