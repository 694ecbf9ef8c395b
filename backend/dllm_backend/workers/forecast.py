"""The memory plan that loading would make, foreseen from a checkpoint's config alone."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import torch

from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import INT4_GROUP
from dllm_backend.kernels.target import Precision
from dllm_backend.models.checkpoint import WEIGHT_INDEX, Checkpoint
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import Sizes
from dllm_backend.models.quantized.schemes import read_schemes
from dllm_backend.settings import Settings
from dllm_backend.workers import memory, tables
from dllm_backend.workers.device import precision_on

BYTES_PER_WEIGHT = {"int8": 1, "fp8": 1, "int4": 0.5 + 2 / INT4_GROUP}
FEW_ROWS = 1024  # of a pass, whose logits can take more memory than all else in a step
MAX_RANKS = 8  # of one machine


@dataclass(frozen=True)
class Forecast:
    """For one device, in bytes."""

    weights: int
    plan: memory.MemoryPlan
    capacity: Capacity | None  # None if nothing fits
    is_full: bool  # then a pass holds whole sequences

    def requests_of(self, length: int) -> int:
        """How many can run at once."""
        if not (own := self.capacity) or length > own.max_model_len:
            return 0
        tokens = min(own.total_tokens, own.max_batch_tokens) if self.is_full else own.total_tokens
        return min(tokens // length, own.max_running_requests)


@dataclass(frozen=True)
class Forecaster:
    checkpoint: Checkpoint
    info: ModelInfo
    sizes: Sizes
    device: torch.device
    room: int  # on each card, or in all of a CPU's memory

    def forecast(self, settings: Settings) -> Forecast:
        info, ranks = self.info, settings.tensor_parallel_size
        precision = precision_on(self.device, settings)
        limits = memory.resolve_limits(info, settings, self.device)
        weights = self._weight_bytes(precision, settings)
        free = (self.room // ranks if self.device.type == "cpu" else self.room) - weights
        layers = [own._replace(kv_heads=-(-own.kv_heads // ranks)) for own in self.sizes.layers]
        step = self._step_bytes(limits, settings, precision)
        plan = memory.MemoryPlan.of(precision, free, step, layers, info.block_size)
        capacity = None
        with contextlib.suppress(StartupError):
            capacity = plan.fit_pool(limits, settings)
        return Forecast(weights, plan, capacity, info.layout.context == "full")

    def ways_out(self, settings: Settings, length: int) -> Iterator[str]:
        """Flags with which a request of this length would fit: a format each, and more ranks."""
        is_gpu, ranks = self.device.type == "cuda", settings.tensor_parallel_size
        can_round = self.sizes.matrices and not read_schemes(self.checkpoint)
        rounded = ["fp8" if is_gpu else "int8", "int4"] if can_round else []
        formats = [*dict.fromkeys([settings.quantization, *rounded])]
        counts = [n for n in self.info.config.rank_counts if is_gpu and ranks < n <= MAX_RANKS]

        def fitting(quantization: str, count: int) -> Iterator[str]:
            for rows in (settings.max_batch_tokens, FEW_ROWS):
                changes = {
                    "tensor_parallel_size": count,
                    "quantization": quantization,
                    "max_batch_tokens": rows,
                }
                with contextlib.suppress(StartupError):  # so few rows may not be allowed
                    if self.forecast(settings.model_copy(update=changes)).requests_of(length):
                        new = {k: v for k, v in changes.items() if v != getattr(settings, k)}
                        yield " ".join(f"--{k.replace('_', '-')} {v}" for k, v in new.items())

        for own in formats:
            yield from islice(fitting(own, ranks), 1)
        yield from islice((way for own in formats for n in counts for way in fitting(own, n)), 1)

    def _weight_bytes(self, precision: Precision, settings: Settings) -> int:
        sizes, config, is_cpu = self.sizes, self.info.config, self.device.type == "cpu"
        raw, computed = self.checkpoint.read_json("config.json"), precision.dtype.itemsize
        stored = 4 if (raw.get("dtype") or raw.get("torch_dtype")) == "float32" else 2
        plain = min(stored, computed) if is_cpu else computed
        table = 0 if sizes.is_tied is None else config.vocab_size * config.hidden_size
        is_head_rounded = precision.quantization != "none" and computed == 4
        per_entry = 1 if is_head_rounded else plain
        per_entry *= 1 + (sizes.has_soft_embedding and is_cpu)  # a GPU reads it in place
        per_entry += stored if is_head_rounded or not sizes.is_tied else 0  # for lookups
        matrices = sizes.matrices * BYTES_PER_WEIGHT.get(precision.quantization, plain)
        tower = self.info.family.tower_size(raw)
        if schemes := read_schemes(self.checkpoint):
            # The files' size tells best, since any layers may have been left unquantized.
            index = self.checkpoint.read_json(WEIGHT_INDEX, optional=True).get("metadata") or {}
            unquantized = stored * (table * (2 - bool(sizes.is_tied)) + sizes.others + tower)
            least = sizes.matrices * min(own.bytes_per_weight for own in schemes.targets.values())
            matrices = max(least, index.get("total_size", 0) - unquantized)
        whole = computed * (sizes.others + tower * bool(settings.max_images))
        if (room := self.info.adapters) and room.layers is None:
            slots = room.per_pass * (1 + bool(self.info.family.context_modules))
            whole += slots * room.rank * sizes.adapted * (4 if is_cpu else computed)
        return int((matrices + table * per_entry) / settings.tensor_parallel_size + whole)

    def _step_bytes(self, limits: Capacity, settings: Settings, precision: Precision) -> int:
        config, is_soft = self.info.config, self.sizes.has_soft_embedding
        scored, soft_bytes = memory.max_scored_rows(self.info, limits), precision.dtype.itemsize
        soft_bytes = is_soft * (4 if self.device.type == "cpu" else soft_bytes)
        step = memory.estimate_step(self.info, limits, scored, soft_bytes)
        vocabulary = Vocabulary(config.vocab_size, None, hidden_size=config.hidden_size)
        vocabulary = replace(vocabulary, soft_embed=torch.clone) if is_soft else vocabulary
        copies = 2 if self.device.type == "cuda" and settings.cuda_graphs else 1
        return copies * step + tables.planned_bytes(limits, vocabulary)
