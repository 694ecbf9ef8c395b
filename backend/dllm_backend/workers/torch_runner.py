"""Our own networks, in plain torch: every family and feature, on a CPU or a CUDA device."""

import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.errors import StartupError
from dllm_backend.kernels.attention import Attend, BucketedAttention, Rows
from dllm_backend.kernels.c.attention import PagedAttention
from dllm_backend.kernels.choice import c_kernels, require_toolchain, uses_triton
from dllm_backend.kernels.linear import Precision
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import Pass
from dllm_backend.models.weights import Weights
from dllm_backend.settings import Settings
from dllm_backend.workers.memory import free_memory, keep_temporaries_mapped, plan_capacity
from dllm_backend.workers.runner import Feed


class TorchRunner:
    @torch.inference_mode()
    def __init__(
        self, checkpoint: Checkpoint, info: ModelInfo, settings: Settings, precision: Precision
    ) -> None:
        self.device = device = precision.device
        on_cpu = device.type == "cpu" and precision.dtype == torch.float32
        if precision.quantization not in ("none", "int8" if on_cpu else "none"):
            raise StartupError(
                f"setting quantization is {precision.quantization!r}: "
                "the torch worker has only int8, on a CPU in float32"
            )
        if device.type == "cuda":
            torch.cuda.set_device(device)
            require_toolchain()
        weights = Weights(checkpoint.weight_files(), precision, info.family.renames)
        self.network = network = info.family.build(info.config, weights)
        weights.check_all_read()
        keep_temporaries_mapped()
        self.vocabulary = Vocabulary(
            info.config.vocab_size, info.mask_token_id, network.soft_embed, info.config.hidden_size
        )

        sizes = [2 * heads * size * precision.dtype.itemsize for heads, size in network.kv_shapes]
        # Bucketed attention gathers one layer's keys and values, padded to twice their size.
        bytes_per_token = sum(sizes) + 2 * max(sizes, default=1)
        self.capacity = plan_capacity(info, settings, device, bytes_per_token, free_memory(device))
        slots = self.capacity.total_tokens + 1  # padding rows write to the last
        self.pool = [
            torch.empty(slots, 2 * heads, size, device=device, dtype=precision.dtype)
            for heads, size in network.kv_shapes
        ]
        self._forward = self._forward_as_it_comes
        if uses_triton(device) and self.pool:
            from dllm_backend.workers.graphs import FixedShapeForward  # imports triton

            self._forward = FixedShapeForward(
                network, self.pool, self.capacity, self.vocabulary, settings
            )

    def run(self, rows: Rows, feed: Feed, scored: Indices) -> tuple[Tensor, Tensor]:
        hidden = self._forward(rows, feed)
        if not len(scored):
            return hidden.new_empty(0, self.vocabulary.size, dtype=torch.float32), hidden
        wanted = hidden.index_select(0, to_device(scored, self.device))
        return self.network.head(wanted).float(), hidden

    def _forward_as_it_comes(self, rows: Rows, feed: Feed) -> Tensor:
        positions = to_device(rows.positions, self.device)
        attend: Attend
        if self.pool and (c := c_kernels(self.pool[0])):
            attend = PagedAttention(c, rows, self.pool)
        else:
            attend = BucketedAttention(rows, self.pool, self.device)
        return self.network(Pass(feed.tokens, positions, attend, feed.in_canvas, feed.conditioning))
