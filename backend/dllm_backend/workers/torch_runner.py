"""Our own networks: every family and feature, on a CPU or a CUDA device."""

from functools import partial

import torch
from torch import Tensor

from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention.context import (
    KVContext,
    PaddedRows,
    Rows,
    num_slots,
    pad_rows,
    sample_rows,
)
from dllm_backend.kernels.operation import PLAIN
from dllm_backend.kernels.target import Precision, is_gpu
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import ModelInput, conditioning_inputs
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers import memory, tables
from dllm_backend.workers.memory import resolve_limits
from dllm_backend.workers.runner import make_kernels, make_vocabulary
from dllm_backend.workers.tower import Tower


class TorchRunner:
    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, info: ModelInfo, settings: Settings, precision: Precision
    ) -> None:
        self.device = device = precision.device
        if precision.quantization == "fp8" and not is_gpu(device):
            raise StartupError("setting quantization is 'fp8', which needs a GPU; use int8 or int4")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        limits = resolve_limits(info, settings, device)
        self.kernels = make_kernels(checkpoint, settings, precision, limits)
        self.kernels.build(partial(self._load, checkpoint, info))
        network = self.network
        if settings.approximate_cache != "none" and not network.kv_shapes:
            raise StartupError("setting approximate_cache does not apply to masked language models")

        sizes = [2 * heads * size * precision.dtype.itemsize for heads, size in network.kv_shapes]
        # torch's attention gathers one layer's keys and values, padded to twice their size.
        gathers = any((c.kind, c.name) == ("attention", PLAIN) for c in self.kernels.choices)
        per_token = sum(sizes) + 2 * max(sizes, default=1) * (gathers or not sizes)
        step = self._step_bytes(info, limits, settings)
        step += tables.planned_bytes(limits, self.vocabulary)
        plan = memory.MemoryPlan(device, memory.free_memory(device), step, per_token)
        self.capacity = plan.fit_pool(limits, settings)
        slots = self.capacity.total_tokens + 1  # the last is scratch, which padding rows write
        self.pool = [
            torch.empty(slots, 2 * heads, size, device=device, dtype=precision.dtype)
            for heads, size in network.kv_shapes
        ]

    def _load(self, checkpoint: Checkpoint, info: ModelInfo) -> None:
        weights = Weights(StoredTensors(checkpoint), self.kernels, info.family.renames)
        tower = Tower.load(info.images, weights) if info.images else None
        network = info.family.build(info.config, weights)
        self.vocabulary = make_vocabulary(info, self.kernels, network.soft_embed)
        weights.stored.check_all_read()
        self.weights, self.tower, self.network = weights, tower, network

    def run(self, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.network(inputs)
        return self.logits(hidden, scored), hidden

    def logits(self, hidden: Tensor, scored: Tensor) -> Tensor:
        if not len(scored):
            return hidden.new_empty(0, self.vocabulary.size, dtype=torch.float32)
        return self.network.head(hidden.index_select(0, scored)).float()

    def _step_bytes(self, info: ModelInfo, limits: Capacity, settings: Settings) -> int:
        scored = memory.max_scored_rows(info, limits)
        if self.device.type != "cuda":
            return memory.estimate_step(info, limits, scored)
        peak = memory.measure_peak(self.device, lambda: self.run_largest_pass(limits, scored))
        # Graphs keep memory of their own, which the steps that run outside them can't use.
        return (peak + memory.decision_bytes(info, limits)) * (2 if settings.cuda_graphs else 1)

    def run_largest_pass(self, limits: Capacity, scored: int) -> Tensor:
        """For its memory alone. Layers of one shape share a pool that holds only this pass."""
        count, longest, target = limits.max_batch_tokens, limits.max_model_len, self.kernels.target
        ends = [min(longest, count - first) for first in range(0, count, longest)]
        rows = sample_rows([0] * len(ends), ends, block=longest, page_size=limits.page_size)
        empty = partial(torch.empty, num_slots(rows), device=self.device, dtype=target.dtype)
        pools = {(heads, size): empty(2 * heads, size) for heads, size in {*self.network.kv_shapes}}
        pool = [pools[shape] for shape in self.network.kv_shapes]
        numbers = torch.arange(count, device=self.device)
        padded = pad_rows(rows, 0, self.device)
        inputs = self.inputs_for(numbers % self.vocabulary.size, rows, pool, padded)
        return self.run(inputs, numbers[:scored])[0]

    def inputs_for(
        self, tokens: Tensor, rows: Rows, pool: list[Tensor], padded: PaddedRows | None = None
    ) -> ModelInput:
        """For a pass that has no canvases."""
        positions, context = to_device(rows.positions, self.device), KVContext(rows, pool, padded)
        extras = conditioning_inputs(tokens, self.vocabulary.conditioning_size)
        return ModelInput(tokens, positions, context, (), *extras)
