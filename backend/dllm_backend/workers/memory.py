"""The memory plan: what is free once the weights are in goes to a step, and then to the KV pool."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from dllm_backend.algorithms.scores import LOGITS_AT_ONCE
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.models.family import ModelInfo
from dllm_backend.settings import Settings

logger = logging.getLogger(__name__)

# Of the memory that a step leaves. A CPU's is shared with everything else.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.5, 0.9
DECISION_TEMPORARIES = 6  # each of LOGITS_AT_ONCE floats at most
ACTIVATIONS_PER_ROW = 16  # in float32, as multiples of the hidden size
CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
]


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """In bytes."""

    device: torch.device
    free: int
    step: int  # the largest step's tensors
    per_token: int  # of the KV pool

    def fit_pool(self, limits: Capacity, settings: Settings) -> Capacity:
        """`limits` with the pool that fits."""
        room = self.free - self.step
        sizes = f"{self.free >> 20} MiB are free, and a step needs {self.step >> 20} MiB"
        if settings.max_total_tokens is None:
            share = CPU_POOL_SHARE if self.device.type == "cpu" else GPU_POOL_SHARE
            limits = limits.within(int(room * share) // self.per_token)
            if limits.num_pages < 1:
                raise StartupError(
                    f"no memory is left for the KV pool: {sizes}; "
                    "lower max_batch_tokens or max_running_requests"
                )
        elif settings.max_total_tokens * self.per_token > room:
            raise StartupError(
                f"setting max_total_tokens is {settings.max_total_tokens}: free memory holds "
                f"{max(0, room) // self.per_token} ({sizes})"
            )
        pool = limits.total_tokens * self.per_token >> 20
        logger.info("memory plan: %s; the KV pool gets %d MiB", sizes, pool)
        return limits


def max_scored_rows(info: ModelInfo, limits: Capacity) -> int:
    """With canvases of the usual width. A step of wider ones that does not fit is retried."""
    return min(limits.max_running_requests * info.block_size, limits.max_batch_tokens)


def decision_bytes(info: ModelInfo, limits: Capacity) -> int:
    logits = max_scored_rows(info, limits) * info.config.vocab_size
    return 4 * DECISION_TEMPORARIES * min(LOGITS_AT_ONCE, logits)


def estimate_step(info: ModelInfo, limits: Capacity, logit_rows: int) -> int:
    """Where a step can't be measured, or would take too long."""
    activations = limits.max_batch_tokens * ACTIVATIONS_PER_ROW * info.config.hidden_size
    return 4 * (activations + logit_rows * info.config.vocab_size) + decision_bytes(info, limits)


def measure_peak(device: torch.device, work: Callable[[], object]) -> int:
    """The most CUDA memory that the work adds."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def is_out_of_memory(error: BaseException) -> bool:
    # torch has no class of error for the CPU's allocator, nor cuBLAS for its own.
    is_named = any(name in str(error) for name in ("DefaultCPUAllocator", "STATUS_ALLOC_FAILED"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_named


def free_memory(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    lines = Path("/proc/meminfo").read_text("ascii").splitlines()
    free = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
    for *files, reclaimable in CGROUP_FILES:
        try:
            limit, used, stat = ((cgroup / file).read_text("ascii") for file in files)
            counters = dict(line.split() for line in stat.splitlines())
            free = min(free, int(limit) - int(used) + int(counters.get(reclaimable, 0)))
        except (OSError, ValueError):
            continue  # no such cgroup, or its limit is "max"
    return free
