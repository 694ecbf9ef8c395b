"""Our own networks, in plain torch: every family and feature, on a CPU or a CUDA device."""

import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention import Attention, BucketedAttention, Rows
from dllm_backend.kernels.c.attention import PagedAttention
from dllm_backend.kernels.choice import c_kernels, require_toolchain, uses_triton
from dllm_backend.kernels.linear import Precision
from dllm_backend.kernels.transfer import to_device
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import Pass
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers import memory
from dllm_backend.workers.limits import resolve_limits
from dllm_backend.workers.runner import ModelInput
from dllm_backend.workers.tower import Tower


class TorchRunner:
    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, info: ModelInfo, settings: Settings, precision: Precision
    ) -> None:
        self.device = device = precision.device
        if precision.quantization == "fp8" and not uses_triton(device):
            raise StartupError("setting quantization is 'fp8', which needs a GPU; use int8 or int4")
        if device.type == "cuda":
            torch.cuda.set_device(device)
            require_toolchain()
        limits = resolve_limits(info, settings, device)
        weights = Weights(StoredTensors(checkpoint), precision, info.family.renames)
        self.tower = info.images and Tower.load(info.images, weights.stored, precision)
        self.network = network = info.family.build(info.config, weights)
        weights.stored.check_all_read()
        if settings.approximate_cache != "none" and not network.kv_shapes:
            raise StartupError("setting approximate_cache does not apply to masked language models")
        memory.keep_temporaries_mapped()
        self.vocabulary = Vocabulary(
            info.config.vocab_size, info.mask_token_id, network.soft_embed, info.config.hidden_size
        )

        sizes = [2 * heads * size * precision.dtype.itemsize for heads, size in network.kv_shapes]
        # Bucketed attention gathers one layer's keys and values, padded to twice their size.
        per_token = sum(sizes) + 2 * max(sizes, default=1) * (device.type == "cpu" or not sizes)
        step = self._step_bytes(info, limits, settings)
        plan = memory.MemoryPlan(device, memory.free_memory(device), step, per_token)
        self.capacity = plan.fit_pool(limits, settings)
        slots = self.capacity.total_tokens + 1  # the last is scratch, which padding rows write
        self.pool = [
            torch.empty(slots, 2 * heads, size, device=device, dtype=precision.dtype)
            for heads, size in network.kv_shapes
        ]

    def run(self, rows: Rows, inputs: ModelInput, scored: Tensor) -> tuple[Tensor, Tensor]:
        attend: Attention
        if self.pool and (c := c_kernels(self.pool[0])):
            attend = PagedAttention(c, rows, self.pool)
        else:
            attend = BucketedAttention(rows, self.pool, self.device)
        hidden = self._forward(inputs, to_device(rows.positions, self.device), attend)
        return self.logits(hidden, scored), hidden

    def logits(self, hidden: Tensor, scored: Tensor) -> Tensor:
        if not len(scored):
            return hidden.new_empty(0, self.vocabulary.size, dtype=torch.float32)
        return self.network.head(hidden.index_select(0, scored)).float()

    def _forward(self, inputs: ModelInput, positions: Tensor, attend: Attention) -> Tensor:
        extras = inputs.in_canvas, inputs.conditioning, inputs.images
        return self.network(Pass(inputs.tokens, positions, attend, *extras))

    def _step_bytes(self, info: ModelInfo, limits: Capacity, settings: Settings) -> int:
        scored = memory.most_scored_rows(info, limits)
        if self.device.type != "cuda":
            return memory.estimate_step(info, limits, scored)
        peak = memory.measure_peak(self.device, lambda: self.run_largest_pass(limits, scored))
        # Graphs keep memory of their own, which the steps that run outside them can't use.
        return (peak + memory.decision_bytes(info, limits)) * (2 if settings.cuda_graphs else 1)

    def run_largest_pass(self, limits: Capacity, scored: int) -> Tensor:
        """For its memory alone. It needs no pool."""
        rows = torch.arange(limits.max_batch_tokens, device=self.device)
        inputs = ModelInput.around(rows % self.vocabulary.size, self.vocabulary)
        hidden = self._forward(inputs, rows % limits.max_model_len, _NoAttention())
        return self.logits(hidden, rows[:scored])


class _NoAttention(Attention):
    def __call__(self, layer: int, q: Tensor, kv: Tensor, scale: float, window: int = 0) -> Tensor:
        return q.flatten(1).clone(memory_format=torch.contiguous_format)
