"""Runs batches with plain torch, on a CPU or a CUDA device."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from dllm_backend.batch import Outcome, Segment
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention import PagedAttention, Rows
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers.denoising import CanvasGroup, group_canvases
from dllm_backend.workers.futures import FutureRing, StepCanvases
from dllm_backend.workers.memory import free_memory, plan_capacity
from dllm_backend.workers.rows import context_tokens, lay_out

logger = logging.getLogger(__name__)


class TorchWorker:
    """One thread does all tensor work, loading included: a second would bring a second OpenMP
    team to fight for the cores.
    """

    def __init__(self, checkpoint: Checkpoint, info: ModelInfo, settings: Settings) -> None:
        self.device = _choose_device(settings.device)
        self._ring = FutureRing()
        self._steps = itertools.count()
        self._thread = ThreadPoolExecutor(1, "dllm-worker")
        self._waiter = ThreadPoolExecutor(1, "dllm-readback")
        self._thread.submit(self._load, checkpoint, info, settings).result()

    def submit(self, batch: list[Segment]) -> Future[list[Outcome]]:
        if self.device.type == "cpu":
            return self._thread.submit(lambda: self._launch(batch)())
        # Another thread waits for the GPU, so that this one can launch the next step meanwhile.
        launched = self._thread.submit(self._launch, batch)
        return self._waiter.submit(lambda: launched.result()())

    @torch.inference_mode()
    def _load(self, checkpoint: Checkpoint, info: ModelInfo, settings: Settings) -> None:
        device = self.device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        auto = "bfloat16" if device.type == "cuda" else "float32"
        dtype: torch.dtype = getattr(torch, auto if settings.dtype == "auto" else settings.dtype)
        weights = Weights(checkpoint.weight_files(), device, dtype, info.family.renames)
        self._model = info.family.build(info.config, weights)
        weights.check_all_read()

        sizes = [2 * heads * size * dtype.itemsize for heads, size in self._model.kv_shapes]
        # Attention gathers one layer's keys and values, padded to at most twice their size.
        bytes_per_token = sum(sizes) + 2 * max(sizes, default=1)
        self.capacity = plan_capacity(info, settings, device, bytes_per_token, free_memory(device))
        slots = self.capacity.total_tokens
        self._pool = [
            torch.empty(slots, 2 * heads, size, device=device, dtype=dtype)
            for heads, size in self._model.kv_shapes
        ]
        logger.info("%s model on %s, KV pool of %d tokens", info.family.name, device, slots)

    @torch.inference_mode()
    def _launch(self, batch: list[Segment]) -> Callable[[], list[Outcome]]:
        """Queues a step's work on the device. Returns the call that reads its results."""
        device, results = self.device, StepCanvases(next(self._steps))
        rows = lay_out(batch, self.capacity.page_size)
        first_rows = np.cumsum(rows.counts) - rows.counts
        tokens = to_device(context_tokens(batch, rows), device)
        members, groups = group_canvases(batch), {}
        for key, indices in members.items():
            segments = [batch[index] for index in indices]
            groups[key] = group = CanvasGroup(segments, first_rows[indices], device)
            if any(segment.placeholder is not None for segment in segments):
                group.resolve(self._ring.get(results.step - 1), key)
            group.feed(tokens)

        attend = PagedAttention(rows, self._pool)
        hidden = self._model(tokens, to_device(rows.positions, device), attend)

        if groups:
            scored = [group.scored_rows for group in groups.values()]
            logits = self._model.head(hidden[to_device(np.concatenate(scored), device)]).float()
            for key, own in zip(groups, logits.split(list(map(len, scored))), strict=True):
                groups[key].step(own, self.capacity.mask_token_id)
                results.groups[key] = groups[key].canvases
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


def _pool_rows(hidden: Tensor, rows: Rows) -> Tensor:
    """[segments, 2, hidden] on the host: each segment's sum, and its last row."""
    last = hidden[to_device(np.cumsum(rows.counts) - 1, hidden.device)].float()
    sums = torch.zeros_like(last).index_add_(
        0, to_device(rows.segment, last.device), hidden.float()
    )
    return torch.stack([sums, last], 1).to("cpu", non_blocking=True)


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(
            f"setting device is {name!r}, but torch finds {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", index)
