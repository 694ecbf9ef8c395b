"""One rank's slice of the model, and what all ranks do together with theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dllm_backend.kernels import recorder
from dllm_backend.kernels.attention.context import KVContext, Rows
from dllm_backend.kernels.collectives import Ranks
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.operation import TOLERANCES, describe_difference
from dllm_backend.kernels.target import Precision
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import ImageRows, ModelInput
from dllm_backend.settings import Settings
from dllm_backend.workers.graphs import Graphs, InputBuffer, Shape
from dllm_backend.workers.torch_runner import TorchRunner


@dataclass(frozen=True)
class Launch:
    checkpoint: Checkpoint
    info: ModelInfo
    settings: Settings
    precision: Precision  # of rank 0. The others take the cards after its own.
    port: int
    threads: int  # of each rank


class Shard(TorchRunner):
    """Each method but `load_slice` must be called on every rank, with the same arguments.

    A graph holds only the forward pass, so that it has the same shape on every rank.
    """

    def __init__(self, launch: Launch, ranks: Ranks) -> None:
        info, precision = launch.info, launch.precision
        if precision.device.type == "cuda":
            device = torch.device("cuda", precision.device.index + ranks.rank)
            precision = replace(precision, device=device)
        torch.set_num_threads(launch.threads)
        ranks.connect(launch.port, precision.device)
        super().__init__(launch.checkpoint, info, launch.settings, precision, ranks)
        self.buffer = InputBuffer(self) if self.kernels.target.is_gpu else None
        has_graphs = self.buffer and launch.settings.cuda_graphs
        self.graphs = Graphs(recorder.recorder_for(self.device) if has_graphs else None)
        self._last: tuple[ModelInput, Tensor]  # the last pass's inputs and hidden states

    def plain_pass(self, rows: Rows, fields: dict[str, Any]) -> Tensor:
        """`fields` are a ModelInput's others."""
        inputs = ModelInput(context=KVContext(rows, self.pool), **fields)
        self._last = inputs, TorchRunner.forward(self, inputs)
        return self._last[1]

    def padded_pass(self, rows: Rows, images: ImageRows, size: int, used: int) -> Tensor:
        """Its inputs are in rank 0's buffer."""
        assert self.buffer
        for part in self.buffer.parts(size, used):
            self.ranks.broadcast_(part)
        inputs, shape = self.buffer.model_input(rows, images, size), Shape(size)

        def work() -> list[Tensor]:
            assert self.buffer
            return [TorchRunner.forward(self, self.buffer.model_input(rows, images, size))]

        if not images and shape not in self.graphs.replays and self.graphs.is_due(shape):
            self._capture(shape, work, len(rows.positions))
        (hidden,) = work() if images else self.graphs.replays.get(shape, work)()
        self._last = inputs, hidden
        return hidden

    def project(self, scored: Tensor) -> Tensor:
        return TorchRunner.logits(self, *self._last, scored)

    def mix(self, probabilities: Tensor) -> Tensor:
        assert self.network.soft_embed
        return self.network.soft_embed(probabilities)

    def load_slice(self, name: str, value: Matrix) -> None:
        self.weights.load_slice(name, value)

    def sleep(self) -> None:
        self.graphs.clear()
        super().sleep()
        self.ranks.agree(True)  # so that it returns once all memory is free

    def _capture(self, shape: Shape, work: recorder.Work, count: int) -> None:
        """Unless every rank gets a graph that gives what the pass does, none uses one."""
        graphs, agree = self.graphs, self.ranks.agree
        if not agree(self.kernels.can_capture(shape.rows, with_decision=False)):
            return
        in_earnest: list[Exception] = []

        def watched() -> Sequence[Tensor]:
            try:
                return work()
            except Exception as error:
                if self.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                    in_earnest.append(error)
                raise

        graphs.capture(shape, watched)
        for error in in_earnest:  # in the run before the capture, where the others wait for ours
            raise error
        if agree(shape in graphs.replays):
            replayed, eager = (run()[0][:count].clone() for run in (graphs.replays[shape], work))
            if agree(not describe_difference(replayed, eager, TOLERANCES[eager.dtype])):
                return
        graphs.close()
        self.kernels.fall_back("passes will run without CUDA graphs, since one failed on a rank")
