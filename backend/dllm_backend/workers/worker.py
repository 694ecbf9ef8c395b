"""Runs the scheduler's batches: feed the canvases, run the model, step the algorithms."""

import itertools
import traceback
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dllm_backend.batch import Outcome, Segment
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention import Rows
from dllm_backend.kernels.transfer import to_device
from dllm_backend.workers.denoising import CanvasGroup, group_canvases
from dllm_backend.workers.futures import FutureRing, StepCanvases
from dllm_backend.workers.rows import known_tokens, lay_out
from dllm_backend.workers.runner import Feed, Runner, report_death


class ThreadedWorker:
    """One thread does all tensor work, loading included: a second would bring a second OpenMP
    team to fight for the cores.
    """

    def __init__(self, load_runner: Callable[[Future[str]], Runner]) -> None:
        self._ring = FutureRing()
        self._steps = itertools.count()
        self._thread = ThreadPoolExecutor(1, "dllm-worker")
        self._waiter = ThreadPoolExecutor(1, "dllm-readback")
        self.death: Future[str] = Future()
        loading = self._thread.submit(load_runner, self.death)
        awaited: list[Future[Any]] = [loading, self.death]
        if loading not in wait(awaited, return_when=FIRST_COMPLETED).done:
            raise StartupError(self.death.result())
        self.runner = loading.result()
        self.capacity = self.runner.capacity

    def submit(self, batch: list[Segment]) -> Future[list[Outcome]]:
        if self.runner.device.type == "cpu":
            future = self._thread.submit(lambda: self.launch(batch)())
        else:
            # Another thread waits for the GPU, so that this one can launch the next step meanwhile.
            launched = self._thread.submit(self.launch, batch)
            future = self._waiter.submit(lambda: launched.result()())
        future.add_done_callback(self._note_failure)
        return future

    @torch.inference_mode()
    def launch(self, batch: list[Segment]) -> Callable[[], list[Outcome]]:
        """Queues a step's work on the device. Returns the call that reads its results."""
        runner, device = self.runner, self.runner.device
        results = StepCanvases(next(self._steps))
        rows = lay_out(batch, self.capacity.page_size)
        feed = Feed.around(to_device(known_tokens(batch, rows), device), runner.vocabulary)
        members, groups = group_canvases(batch), {}
        for key, indices in members.items():
            segments = [batch[index] for index in indices]
            group = CanvasGroup(segments, rows.first_rows[indices], runner.vocabulary, device)
            if any(segment.placeholder is not None for segment in segments):
                group.resolve(self._ring.get(results.step - 1), key)
            group.feed(feed)
            groups[key] = group

        scored = [group.scored_rows for group in groups.values()]
        logits, hidden = runner.run(rows, feed, np.concatenate([np.empty(0, np.int64), *scored]))

        start = 0
        for key, group in groups.items():
            group.step(logits[start : (start := start + len(group.scored_rows))])
            results.groups[key] = group.canvases
            results.rows |= {index: row for row, index in enumerate(members[key])}
        self._ring.put(results)
        pooled = _pool_rows(hidden, rows) if any(segment.pooled for segment in batch) else None
        landed = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

        def read() -> list[Outcome]:
            if landed:
                landed.synchronize()
            outcomes: dict[int, Outcome] = {}
            for key, group in groups.items():
                outcomes.update(zip(members[key], group.outcomes(), strict=True))
            for index, segment in enumerate(batch):
                if segment.pooled and pooled is not None:
                    own = pooled[index].numpy()
                    outcomes[index] = Outcome(pooled=own, finite=bool(np.isfinite(own).all()))
            return [outcomes.get(index) or Outcome() for index in range(len(batch))]

        return read

    def _note_failure(self, future: Future[list[Outcome]]) -> None:
        if error := future.exception():
            # Its frames hold the pass's tensors in a cycle, and a retry needs that memory.
            traceback.clear_frames(error.__traceback__)
        # Unlike running out of memory, an error in a kernel ruins the CUDA context for good.
        if isinstance(error, torch.AcceleratorError):
            report_death(self.death, f"the GPU has failed: {error}")


def _pool_rows(hidden: Tensor | None, rows: Rows) -> Tensor:
    """[segments, 2, hidden] on the host: each segment's sum, and its last row."""
    assert hidden is not None
    last = hidden[to_device(np.cumsum(rows.counts) - 1, hidden.device)].float()
    sums = torch.zeros_like(last)
    sums.index_add_(0, to_device(rows.segment, last.device), hidden.float())
    return torch.stack([sums, last], 1).to("cpu", non_blocking=True)
