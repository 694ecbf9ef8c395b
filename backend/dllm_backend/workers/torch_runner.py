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
from dllm_backend.kernels.attention.layer import Heads
from dllm_backend.kernels.collectives import ALONE, Ranks
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.operation import PLAIN
from dllm_backend.kernels.target import Precision, is_gpu
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.adapters import AdapterSlots
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import CachedLayer, ModelInput, conditioning_inputs
from dllm_backend.models.peft import Adapter
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers import memory, tables
from dllm_backend.workers.memory import resolve_limits
from dllm_backend.workers.runner import make_kernels, make_vocabulary
from dllm_backend.workers.sleep import Sleeper
from dllm_backend.workers.tower import Tower


class TorchRunner:
    @torch.inference_mode()
    def __init__(
        self,
        checkpoint: Checkpoint,
        info: ModelInfo,
        settings: Settings,
        precision: Precision,
        ranks: Ranks = ALONE,
    ) -> None:
        self.device = device = precision.device
        self.ranks, self._sleeper = ranks, Sleeper()
        if precision.quantization == "fp8" and not is_gpu(device):
            raise StartupError("setting quantization is 'fp8', which needs a GPU; use int8 or int4")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.cuda.empty_cache()
        self._of_others = memory.reserved(device)
        limits = resolve_limits(info, settings, device)
        self.kernels = make_kernels(checkpoint, settings, precision, limits, ranks)
        self.kernels.build(partial(self._load, checkpoint, info))
        network = self.network
        # One for the layers that see everything, and then one for any that slide.
        by_window = {own.window: own.tiling(self.kernels.target) for own in network.heads}
        self.tilings = [by_window[window] for window in sorted(by_window)]

        step = self._step_bytes(info, limits, settings)
        step += tables.planned_bytes(limits, self.vocabulary)
        self.capacity = self._plan_memory(info, settings, step).fit_pool(limits, settings)
        # The last slot is scratch, which padding rows write.
        self.pool = [
            self._new_pool(self.capacity.slots_of(own.window) + 1, own) for own in network.heads
        ]

    def _plan_memory(self, info: ModelInfo, settings: Settings, step: int) -> memory.MemoryPlan:
        layers = [CachedLayer(own.kv_heads, own.size, own.window) for own in self.network.heads]
        gathers = any((c.kind, c.name) == ("attention", PLAIN) for c in self.kernels.choices)
        # All ranks need the same pool. On a CPU they also share one memory.
        ranks, precision = self.ranks, self.kernels.target
        step, gathers = ranks.most(step), not ranks.agree(not gathers)
        free = memory.usable_memory(self.device, settings, self._of_others)
        free = ranks.least(free // ranks.size if self.device.type == "cpu" else free)
        return memory.MemoryPlan.of(precision, free, step, layers, info.block_size, gathers=gathers)

    def _new_pool(self, slots: int, heads: Heads) -> Tensor:
        shape = slots, 2 * heads.kv_heads, heads.size
        return torch.empty(shape, device=self.device, dtype=self.kernels.target.dtype)

    def _load(self, checkpoint: Checkpoint, info: ModelInfo) -> None:
        family, room = info.family, info.adapters
        self.adapters = AdapterSlots(self.kernels, room, family.context_modules) if room else None
        weights = Weights(StoredTensors(checkpoint), self.kernels, family.renames, self.adapters)
        tower = Tower.load(info.images, weights) if info.images else None
        network = family.build(info.config, weights)
        self.vocabulary = make_vocabulary(info, self.kernels, network.soft_embed)
        weights.stored.check_all_read()
        self.weights, self.tower, self.network = weights, tower, network

    def run(self, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.forward(inputs)
        return self.logits(inputs, hidden, scored), hidden

    def forward(self, inputs: ModelInput) -> Tensor:
        if self.adapters:
            self.adapters.select(inputs, self.network.rows_in_layers(inputs))
        return self.network(inputs)

    def logits(self, inputs: ModelInput, hidden: Tensor, scored: Tensor) -> Tensor:
        if not len(scored):
            return hidden.new_empty(0, self.vocabulary.size, dtype=torch.float32)
        if self.adapters:
            self.adapters.select(inputs, scored)
        return self.network.head(hidden.index_select(0, scored)).float()

    def load_weight(self, name: str, value: Matrix) -> None:
        self.weights.load(name, value)

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        assert self.adapters
        self.adapters.write(slot, adapter)

    def sleep(self) -> None:
        factors = self.adapters.factors if self.adapters else []
        weights = self.weights.tensors + [x for own in factors for x in (own.down, own.up)]
        self._sleeper.sleep(self.pool, weights if self.kernels.target.is_gpu else [])

    def wake_weights(self) -> None:
        self._sleeper.wake_weights()

    def wake(self) -> None:
        self._sleeper.wake()

    def _step_bytes(self, info: ModelInfo, limits: Capacity, settings: Settings) -> int:
        scored = memory.max_scored_rows(info, limits)
        soft = scored * self.vocabulary.size * bool(self.vocabulary.soft_embed)
        if self.device.type != "cuda":
            return memory.estimate_step(info, limits, scored, 4 * bool(soft))
        peak = memory.measure_peak(self.device, lambda: self.run_largest_pass(limits, scored))
        peak += soft * self.kernels.target.dtype.itemsize
        # Graphs keep memory of their own, which the steps that run outside them can't use.
        return (peak + memory.decision_bytes(info, limits)) * (2 if settings.cuda_graphs else 1)

    def run_largest_pass(self, limits: Capacity, scored: int) -> Tensor:
        """For its memory alone."""
        count, longest = limits.max_batch_tokens, limits.max_model_len
        ends = [min(longest, count - first) for first in range(0, count, longest)]
        rows = sample_rows([0] * len(ends), ends, block=longest, page_size=limits.page_size)
        numbers = torch.arange(count, device=self.device)
        padded = [pad_rows(rows, 0, tiling, self.device) for tiling in self.tilings]
        inputs = self.inputs_for(numbers % self.vocabulary.size, rows, self.pool_for(rows), *padded)
        return self.run(inputs, numbers[:scored])[0]

    def pool_for(self, rows: Rows) -> list[Tensor]:
        """For a pass that has no context before its own rows. Layers of one shape share it."""
        shapes = {(own.kv_heads, own.size): own for own in self.network.heads}
        pools = {shape: self._new_pool(num_slots(rows), own) for shape, own in shapes.items()}
        return [pools[own.kv_heads, own.size] for own in self.network.heads]

    def inputs_for(
        self, tokens: Tensor, rows: Rows, pool: list[Tensor], *padded: PaddedRows
    ) -> ModelInput:
        """For a pass that has no canvases."""
        positions, context = to_device(rows.positions, self.device), KVContext(rows, pool, *padded)
        extras = conditioning_inputs(tokens, self.vocabulary.conditioning_size)
        return ModelInput(tokens, positions, context, (), *extras)
