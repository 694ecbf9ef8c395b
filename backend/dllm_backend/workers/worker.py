"""Runs the scheduler's batches on a thread of its own, and reports how they ended."""

import contextlib
import gc
import queue
import time
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from dllm_backend.batch import PassResults, Segment
from dllm_backend.errors import OutOfMemory, StartupError, report_death
from dllm_backend.kernels import recorder
from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.cpu.memory import scratch
from dllm_backend.kernels.target import is_gpu
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.family import Piece
from dllm_backend.settings import Settings
from dllm_backend.workers.adapters import AdapterCache
from dllm_backend.workers.canvas_kernels import CanvasKernels
from dllm_backend.workers.drafts import plan_with_drafts
from dllm_backend.workers.executor import Executor, join
from dllm_backend.workers.memory import is_out_of_memory
from dllm_backend.workers.padded import PaddedExecutor
from dllm_backend.workers.plan import drop_unused_lookahead, plan_step
from dllm_backend.workers.ranks.leader import Leader, LeadingExecutor
from dllm_backend.workers.runner import Runner
from dllm_backend.workers.tables import CanvasTables
from dllm_backend.workers.torch_runner import TorchRunner

_drafts_of = attrgetter("drafts")
Reader = Callable[[], PassResults]  # waits for the device
T = TypeVar("T")

NEXT_STEP_S = 0.01  # how long the scheduler may take to follow one step with the next


class ThreadedWorker:
    """One thread does all tensor work, loading included: a second would bring a second OpenMP
    team to fight for the cores.
    """

    def __init__(self, load_runner: Callable[[Future[str]], Runner], settings: Settings) -> None:
        self.death: Future[str] = Future()
        self._thread = WorkerThread()
        self._waiter = ThreadPoolExecutor(1, "dllm-readback")
        self._released: list[int] = []  # since the last batch; only the scheduler's thread has it
        self._has_failed = False  # the last batch did; only the worker's thread has it
        loading = self._thread.submit(self._load, load_runner, settings)
        awaited: list[Future[Any]] = [loading, self.death]
        if loading not in wait(awaited, return_when=FIRST_COMPLETED).done:
            raise StartupError(self.death.result())
        loading.result()
        if self.runner.device.type == "cuda":  # or waiting would make a context on GPU 0
            self._waiter.submit(torch.cuda.set_device, self.runner.device).result()

    def submit(self, batch: list[Segment], *, follows: bool) -> Future[PassResults]:
        released, self._released = self._released, []
        if self.runner.device.type == "cpu":
            future = self._thread.submit(lambda: self.launch(batch, released, follows)())
        else:
            # Another thread waits for the GPU, so that this one can launch the next step meanwhile.
            launched = self._thread.submit(self.launch, batch, released, follows)
            future = self._waiter.submit(lambda: launched.result()())
        future.add_done_callback(self._note_failure)
        return future

    def release(self, sequence_id: int) -> None:
        self._released.append(sequence_id)

    @property
    def kernel_fallbacks(self) -> int:
        return self.runner.kernels.fallbacks

    def capture_graphs(self) -> None:
        """After the warm-up. It is no part of a pass, so no `stall_timeout` cuts it short."""
        self._thread.submit(torch.inference_mode()(self.executor.capture_usual_shapes)).result()

    def run_alone(self, job: Callable[[], T]) -> T:
        """Waits for a job on the worker's thread, which runs inside no pass and no tower."""
        return self._thread.run_long(torch.inference_mode()(job))

    def close(self) -> Future[None]:
        """Frees the graphs now. The collector might do so during another worker's capture."""
        return self._thread.submit(self.executor.close)

    def free(self) -> Future[None]:
        """Gives back the weights and the KV pool, whoever still holds this object."""

        def let_go() -> None:
            self.executor.close()
            if isinstance(self.runner, Leader):
                self.runner.close()
            del self.runner, self.executor, self.tables, self._adapters
            scratch.release()
            gc.collect()  # a model's layers and their kernels refer to each other
            torch.cuda.empty_cache()

        return self._thread.submit(let_go)

    @property
    def has_tower(self) -> bool:
        return isinstance(self.runner, TorchRunner) and self.runner.tower is not None

    def run_tower(self, piece: Piece, gives_up: Callable[[], bool]) -> Tensor:
        """Waits for its rows. Steps get half of the thread's time meanwhile."""
        assert isinstance(self.runner, TorchRunner) and self.runner.tower
        tower = self.runner.tower
        return self._thread.run_long(lambda: tower.run(piece, self._thread.pause, gives_up))

    @torch.inference_mode()
    def launch(self, batch: list[Segment], released: list[int], follows: bool) -> Reader:
        """Queues a step's work on the device. Returns the call that reads its results."""
        for sequence_id in released:
            self.tables.release(sequence_id)
        if follows and self._has_failed:
            raise RuntimeError("the step before this one has failed")
        self._has_failed = True
        try:
            read = self._launch(batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)
            raise OutOfMemory(str(error)) from None
        self._has_failed = False
        return read

    @torch.inference_mode()
    def _load(self, load_runner: Callable[[Future[str]], Runner], settings: Settings) -> None:
        self.runner = runner = load_runner(self.death)
        self.capacity = runner.capacity
        self.executor = _choose_executor(runner, settings)
        self._adapters = None
        if isinstance(runner, TorchRunner) and runner.adapters:
            self._adapters = AdapterCache(runner.adapters, runner.write_adapter)
        kernel = CanvasKernels(runner.kernels).kernel(1)
        self.tables = CanvasTables(
            runner.capacity, runner.vocabulary, runner.device, kernel, on_drop=self.executor.forget
        )

    def _launch(self, batch: list[Segment]) -> Reader:
        if self.capacity.overlap and self.executor.pays_by_the_row:
            batch = drop_unused_lookahead(batch, self.tables)
        make_plan = plan_with_drafts if any(map(_drafts_of, batch)) else plan_step
        plan = make_plan(batch, self.tables, self.capacity.page_size)
        if self._adapters:
            plan.adapter_slots = self._adapters.slots_for(plan)
        output = self.executor.run(plan)
        was_captured = output.was_captured
        lengths = [report.shape[0] for report in output.reports]
        reports = _to_host(join(output.reports)) if lengths else None
        pooled_segments = [index for index, s in enumerate(batch) if s.generation is None]
        pooled = _to_host(_pool_rows(output.hidden, plan.rows)) if pooled_segments else None
        is_cuda = self.runner.device.type == "cuda"
        landed = torch.cuda.current_stream().record_event() if is_cuda else None
        for group in plan.groups:
            group.swap_rows()

        def read() -> PassResults:
            if landed:
                landed.synchronize()
            results = PassResults({}, {}, [], is_timed=not was_captured)
            if reports is not None:
                array, at = reports.numpy(), 0
                for group, length in zip(plan.groups, lengths, strict=True):
                    group.read(array[at : (at := at + length)], results)
            if pooled is not None:
                results.pooled = {index: pooled[index].numpy() for index in pooled_segments}
                results.not_finite += [i for i in pooled_segments if not pooled[i].isfinite().all()]
            return results

        return read

    def _note_failure(self, future: Future[PassResults]) -> None:
        if error := future.exception():
            # Its frames hold the pass's tensors in a cycle, and a retry needs that memory.
            traceback.clear_frames(error.__traceback__)
        # Unlike running out of memory, an error in a kernel ruins the CUDA context for good.
        if isinstance(error, torch.AcceleratorError):
            report_death(self.death, f"the GPU has failed: {error}")


def _choose_executor(runner: Runner, settings: Settings) -> Executor:
    if isinstance(runner, Leader) and runner.buffer:
        return LeadingExecutor(runner)
    if isinstance(runner, TorchRunner) and runner.pool and is_gpu(runner.device):
        graphs = recorder.recorder_for(runner.device) if settings.cuda_graphs else None
        return PaddedExecutor(runner, graphs)
    return Executor(runner)


def _to_host(values: Tensor) -> Tensor:
    return values.to("cpu", non_blocking=True, copy=True)


def _pool_rows(hidden: Tensor | None, rows: Rows) -> Tensor:
    """[segments, 2, hidden]: each segment's sum, and its last row."""
    assert hidden is not None
    last = hidden[to_device(rows.first_rows + rows.counts - 1, hidden.device)].float()
    sums = torch.zeros_like(last)
    sums.index_add_(0, to_device(rows.segment, last.device), hidden[: len(rows.segment)].float())
    return torch.stack([sums, last], 1)


class WorkerThread:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "dllm-worker")
        self._steps: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._owed_s = self._resumed_at = 0.0

    def submit(self, step: Callable[..., T], *arguments: object) -> Future[T]:
        future: Future[T] = Future()
        self._steps.put((future, partial(step, *arguments)))
        self._pool.submit(self._run_step, 0)  # which finds nothing, if a pause has run it
        return future

    def run_long(self, job: Callable[[], T]) -> T:
        """Waits for a job that calls `pause` often."""

        def run() -> T:
            self._resumed_at = time.monotonic()
            return job()

        return self._pool.submit(run).result()

    def pause(self) -> None:
        """Gives waiting steps as much time as the long job has had."""
        started, wait = time.monotonic(), 0.0
        until = started + self._owed_s + (started - self._resumed_at)
        while time.monotonic() < until and self._run_step(wait):
            wait = NEXT_STEP_S
        self._resumed_at = time.monotonic()
        self._owed_s = min(0.0, until - self._resumed_at)  # a long step is paid back

    def _run_step(self, wait: float) -> bool:
        with contextlib.suppress(queue.Empty):
            _settle(*self._steps.get(timeout=wait))
            return True
        return False


def _settle(future: Future[T], step: Callable[[], T]) -> None:
    try:
        future.set_result(step())
    except BaseException as error:
        future.set_exception(error)
        del future  # or the error's traceback would close a cycle
