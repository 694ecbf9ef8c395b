"""An executor puts a step's work on the device. This one does so an operation at a time."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.attention.context import KVContext
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.network import ModelInput, conditioning_inputs
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.plan import StepPlan
from dllm_backend.workers.runner import Runner
from dllm_backend.workers.tables import CanvasTable


@dataclass(slots=True)
class StepOutput:
    """On the device. The next step may write over it."""

    reports: list[Tensor]  # one per group
    hidden: Tensor | None  # [at least the rows, hidden], if the runner has it
    was_captured: bool = False  # a graph was captured first, which took time


class Executor:
    """For a CPU, and for runners whose forward pass we can't capture. It keeps no graphs."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # Then unused rows are worth looking for, and looking costs no wait.
        self.pays_by_the_row = runner.device.type == "cpu"

    def run(self, plan: StepPlan) -> StepOutput:
        runner = self._runner
        arrays = [plan.tokens, plan.rows.positions, *(g.records.ravel() for g in plan.groups)]
        upload = to_device(np.concatenate(arrays), runner.device)
        tokens, positions, *records = upload.split_with_sizes(list(map(len, arrays)))
        context = KVContext(plan.rows, runner.pool)
        extras = conditioning_inputs(tokens, runner.vocabulary.conditioning_size)
        slots = plan.adapter_slots
        inputs = ModelInput(tokens, positions, context, plan.images, *extras)
        if slots is not None:
            inputs = replace(inputs, adapter_slots=to_device(slots, runner.device))
        steps = [
            group.start(own.view(group.records.shape))
            for group, own in zip(plan.groups, records, strict=True)
        ]
        return run_step(runner, inputs, steps, fixed_shape=not self.pays_by_the_row)

    def forget(self, table: CanvasTable) -> None:
        """Drops whatever refers to a table that is gone."""

    def capture_usual_shapes(self) -> None:
        """Called once, after the warm-up request, whose table most requests will share."""

    def drop_graphs(self) -> None:
        """Before memory that they read moves. Shapes then earn theirs again."""

    def close(self) -> None:
        """Frees its graphs."""


def run_step(
    runner: Runner, inputs: ModelInput, steps: list[Denoising], *, fixed_shape: bool
) -> StepOutput:
    """The device's whole share of a step: feeding, the forward pass, the head and the decision."""
    for step in steps:
        step.feed(inputs)
    scored = [step.choose_rows(fixed_shape=fixed_shape) for step in steps]
    logits, hidden = runner.run(inputs, join(scored or [inputs.tokens[:0]]))
    return StepOutput(decide(steps, scored, logits), hidden)


def decide(steps: list[Denoising], scored: list[Tensor], logits: Tensor) -> list[Tensor]:
    parts = logits.split_with_sizes(list(map(len, scored))) if len(steps) != 1 else [logits]
    return [step.decide(part) for step, part in zip(steps, parts, strict=True)]


def join(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, less the copy for a step with one group, as most are."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
