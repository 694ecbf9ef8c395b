"""Rank 0. To its worker it is one runner, and it has the other ranks repeat each call."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from dllm_backend.errors import EngineDown, StartupError, report_death
from dllm_backend.kernels.collectives import Ranks
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.target import Precision
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import ModelInput
from dllm_backend.models.peft import Adapter
from dllm_backend.settings import Settings
from dllm_backend.workers.executor import StepOutput
from dllm_backend.workers.padded import PaddedExecutor
from dllm_backend.workers.plan import StepPlan
from dllm_backend.workers.ranks.followers import Followers
from dllm_backend.workers.ranks.shard import Launch, Shard

T = TypeVar("T")

FOLLOWER = "dllm_backend.workers.ranks.follower"
LAST_WORDS_S = 2  # a collective notices that a rank is gone before we hear why
HOST = torch.device("cpu")


class OnDevice(NamedTuple):
    """In a message, it stands for a tensor that follows by broadcast."""

    shape: torch.Size
    dtype: torch.dtype


class Leader(Shard):
    def __init__(
        self,
        checkpoint: Checkpoint,
        info: ModelInfo,
        settings: Settings,
        precision: Precision,
        death: Future[str],
    ) -> None:
        size, device = settings.tensor_parallel_size, precision.device
        info.check_ranks(size)
        if device.type == "cuda" and (cards := torch.cuda.device_count() - device.index) < size:
            raise StartupError(
                f"setting tensor_parallel_size is {size}, but torch finds {cards} CUDA devices "
                f"from {device} on"
            )
        checkpoint.weight_files()  # so that they are fetched once
        self._death, self._is_leading, ranks = death, False, Ranks(0, size)
        self._followers = Followers(FOLLOWER, size, death)
        death.add_done_callback(lambda _: ranks.close())
        self._stall_timeout = settings.stall_timeout
        self._all_threads = torch.get_num_threads()
        with self._in_step():
            threads = max(1, self._all_threads // size)
            launch = Launch(checkpoint, info, settings, precision, ranks.listen(), threads)
            self._followers.wait_for_start()
            self._followers.send(replace(launch, info=replace(info, images=None)))
            super().__init__(launch, ranks)
        self._is_leading = True
        if self.vocabulary.soft_embed:
            self.vocabulary = replace(self.vocabulary, soft_embed=partial(self._lead, Shard.mix))

    def forward(self, inputs: ModelInput) -> Tensor:
        if not self._is_leading:  # each rank measures a pass as it starts
            return super().forward(inputs)
        rows, images = inputs.context.rows, [(row, own.cpu()) for row, own in inputs.images]
        if self.buffer:
            return self._lead(Shard.padded_pass, rows, images, len(inputs.tokens), self.buffer.used)
        others = {own.name: getattr(inputs, own.name) for own in fields(inputs)}
        del others["context"]
        return self._lead(Shard.plain_pass, rows, others)

    def logits(self, inputs: ModelInput, hidden: Tensor, scored: Tensor) -> Tensor:
        if self._is_leading and len(scored):
            return self._lead(Shard.project, scored)
        return super().logits(inputs, hidden, scored)

    def load_weight(self, name: str, value: Matrix) -> None:
        self.weights.check(name, value)
        with self._in_time(), self._in_step():
            for rank in range(1, self.ranks.size):
                own = self.weights.slice(name, value, rank).to(HOST).clone()
                self._followers.send(("load_slice", (name, own)), rank)
            super().load_weight(name, value)

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        self._lead(Shard.write_adapter, slot, adapter)

    def sleep(self) -> None:
        with self._in_time():
            self._lead(Shard.sleep)

    def wake_weights(self) -> None:
        with self._in_time():
            self._lead(Shard.wake_weights)

    def wake(self) -> None:
        with self._in_time():
            self._lead(Shard.wake)

    def close(self) -> None:
        self.graphs.close()
        report_death(self._death, "the model has been closed")
        torch.set_num_threads(self._all_threads)

    def _lead(self, method: Callable[..., T], *arguments: Any) -> T:
        given = [own.contiguous() if isinstance(own, Tensor) else own for own in arguments]
        sent = [OnDevice(own.shape, own.dtype) if isinstance(own, Tensor) else own for own in given]
        with self._in_step():
            self._followers.send((method.__name__, sent))
            for own in given:
                if isinstance(own, Tensor):
                    self.ranks.broadcast_(own)
            return method(self, *given)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        """For work outside a pass, which the scheduler does not watch."""
        cause = f"a rank has not answered within stall_timeout, {self._stall_timeout:g} s"
        timer = threading.Timer(self._stall_timeout, report_death, (self._death, cause))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After any failure in here the ranks are out of step, so nothing can be retried."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, StartupError):
                wait([self._death], LAST_WORDS_S)
            failure = f"tensor-parallel rank 0 failed: {error!r}"
            report_death(self._death, str(error) if isinstance(error, StartupError) else failure)
            kind = EngineDown if self._is_leading else StartupError
            raise kind(self._death.result()) from error


class LeadingExecutor(PaddedExecutor):
    """It pads each step into the leader's buffer, and leaves the graphs to the ranks."""

    _runner: Leader

    def __init__(self, leader: Leader) -> None:
        super().__init__(leader, None, leader.buffer)

    def run(self, plan: StepPlan) -> StepOutput:
        captures = self._runner.graphs.captures
        output = super().run(plan)
        output.was_captured = self._runner.graphs.captures > captures
        return output
