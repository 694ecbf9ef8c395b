"""The executor for a GPU: it pads each step to one of a few shapes, and replays its graph."""

import logging
import time
from functools import partial

import torch
from torch import Tensor

from dllm_backend.kernels.operation import TOLERANCES, describe_difference
from dllm_backend.kernels.recorder import Recorder
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.network import ModelInput
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.executor import Executor, StepOutput, decide, join, run_step
from dllm_backend.workers.graphs import Graphs, GroupShape, InputBuffer, Shape
from dllm_backend.workers.plan import Group, StepPlan
from dllm_backend.workers.tables import CanvasTable
from dllm_backend.workers.torch_runner import TorchRunner

logger = logging.getLogger(__name__)

PROGRESS_S = 10


class PaddedExecutor(Executor):
    """A graph holds the feeding, the forward pass, the head and the decision.

    Groups that it can't hold are fed before it and decided after it. So are all groups, around a
    graph of the forward pass alone, until their shape has a graph of its own.
    """

    pays_by_the_row = False
    _runner: TorchRunner

    def __init__(
        self, runner: TorchRunner, recorder: Recorder | None, buffer: InputBuffer | None = None
    ) -> None:
        self.graphs = Graphs(recorder)
        self._runner = runner
        self._warm_up: StepPlan | None = None  # the first step, until the usual shapes are captured
        self._is_warm = False
        self._buffer = buffer or InputBuffer(runner)
        pool = runner.pool[0]
        self._hidden = pool.new_zeros(
            runner.capacity.max_batch_tokens, runner.vocabulary.hidden_size
        )

    def run(self, plan: StepPlan) -> StepOutput:
        captures = self.graphs.captures
        inside = _capturable(plan)
        shape = self._buffer.shape_of(len(plan.tokens), inside)
        forward_only = Shape(shape.rows)
        if not self._is_warm:
            self._warm_up = self._warm_up or plan
        elif not self._has_graph(plan, shape, inside) and self._has_graph(plan, forward_only, []):
            shape = forward_only
        inside = inside if shape.groups else []
        self._buffer.upload(plan, shape, inside)

        outside = [group for group in plan.groups if group not in inside]
        steps = [group.start(to_device(group.records, self._runner.device)) for group in outside]
        for step in steps:
            step.feed(self._buffer.model_input(plan.rows, plan.images, shape.rows))
        replay = None if plan.images else self.graphs.replays.get(shape)  # no graph holds images
        reports = [*(replay() if replay else self._step(plan, shape, inside))]
        if steps:
            reports += self._decide(
                self._buffer.model_input(plan.rows, plan.images, shape.rows), steps
            )
        by_group = dict(zip(inside + outside, reports, strict=True))
        in_order = [by_group[group] for group in plan.groups]
        return StepOutput(in_order, self._hidden, was_captured=self.graphs.captures > captures)

    def forget(self, table: CanvasTable) -> None:
        self.graphs.forget(table)

    def drop_graphs(self) -> None:
        self.graphs.clear()

    def close(self) -> None:
        self.graphs.close()

    def capture_usual_shapes(self) -> None:
        """On the warm-up's inputs, whose pages and table slot nobody holds now."""
        plan, self._warm_up, self._is_warm = self._warm_up, None, True
        assert plan
        groups = _capturable(plan)[:1]
        shapes = [shape for shape in self._usual_shapes(plan, groups) if self._can_capture(shape)]
        report_at = 0.0
        for number, shape in enumerate(shapes):
            if not self.graphs.can_capture:
                break
            if time.monotonic() > report_at:
                logger.info("capturing CUDA graphs: %d of %d", number + 1, len(shapes))
                report_at = time.monotonic() + PROGRESS_S
            self._capture(plan, shape, groups)
        if captured := [shape for shape in shapes if shape in self.graphs.replays]:
            self._check_replay(plan, min(captured, key=lambda s: (not s.groups, s.rows)), groups)

    def _step(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> list[Tensor]:
        """What a graph holds. All that differs between two steps of one shape is in the buffer."""
        inputs, records = (
            self._buffer.model_input(plan.rows, plan.images, shape.rows),
            self._buffer.records(shape),
        )
        steps = [group.start(own) for group, own in zip(groups, records, strict=True)]
        output = run_step(self._runner, inputs, steps, fixed_shape=True)
        assert output.hidden is not None
        self._hidden[: shape.rows] = output.hidden
        return output.reports

    def _decide(self, inputs: ModelInput, steps: list[Denoising]) -> list[Tensor]:
        scored = [step.choose_rows(fixed_shape=True) for step in steps]
        return decide(steps, scored, self._runner.logits(inputs, self._hidden, join(scored)))

    def _has_graph(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> bool:
        if shape in self.graphs.replays:
            return True
        # A prompt's rows could be any number, so such shapes are many, and each is rare.
        is_worth_it = not plan.images and not (shape.groups and plan.has_prompt_rows)
        if is_worth_it and self.graphs.is_due(shape) and self._can_capture(shape):
            self._capture(plan, shape, groups)
        return shape in self.graphs.replays

    def _can_capture(self, shape: Shape) -> bool:
        return self._runner.kernels.can_capture(shape.rows, with_decision=bool(shape.groups))

    def _capture(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> None:
        """On the step's own inputs, so that it writes no page that the step would not."""
        groups = groups if shape.groups else []
        self._buffer.upload(plan, shape, groups)
        self.graphs.capture(shape, partial(self._step, plan, shape, groups))

    def _usual_shapes(self, plan: StepPlan, groups: list[Group]) -> list[Shape]:
        """The largest come first, so that the others reuse its memory."""
        sizes = [size for size in self._buffer.sizes if size >= len(plan.tokens)]
        shapes = {Shape(size) for size in sizes}
        for group in groups:
            table, width = group.table, group.table.key.width
            block_rows = group.batch[0].sample.attention.block_rows
            running = range(1, table.max_sequences + 1)
            for count in {self._buffer.padded(n * width) // width for n in running}:
                # A canvas has one block of rows, or two when it commits or looks ahead.
                largest = self._buffer.padded(min(sizes[-1], 2 * count * block_rows))
                fitting = [size for size in sizes if count * width <= size <= largest]
                own = GroupShape(table, count, group.variant)
                shapes |= {Shape(size, (own,)) for size in fitting if block_rows}
        return sorted(shapes, key=lambda s: (s.rows, [g.records for g in s.groups]), reverse=True)

    def _check_replay(self, plan: StepPlan, shape: Shape, groups: list[Group]) -> None:
        """Graphs are a fast path too, so one is held against the same step run without it."""
        groups, results = groups if shape.groups else [], []
        for step in (self.graphs.replays[shape], partial(self._step, plan, shape, groups)):
            self._buffer.upload(plan, shape, groups)
            self._hidden.fill_(torch.nan)
            reports = [report.clone() for report in step()]
            results.append([self._hidden[: len(plan.tokens)].clone(), *reports])
        (replayed, *_), (eager, *_) = results
        # A library may round differently in a graph, and then a near-tie may decide the reports.
        pairs = zip(*results, strict=True) if torch.equal(replayed, eager) else [(replayed, eager)]
        for result, expected in pairs:
            if difference := describe_difference(result, expected, TOLERANCES[eager.dtype]):
                self.graphs.close()
                self._runner.kernels.fall_back(
                    f"steps will run without CUDA graphs, since a replay differs {difference}"
                )
                return


def _capturable(plan: StepPlan) -> list[Group]:
    """In a fixed order, so that the order of arrival makes no new shapes."""
    return sorted((group for group in plan.groups if group.table.can_be_captured), key=_order)


def _order(group: Group) -> tuple[int, ...]:
    return id(group.table), *group.variant
