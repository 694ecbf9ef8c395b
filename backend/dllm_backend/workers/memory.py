"""A worker's capacity: its limits on a pass, and the memory plan that sizes its KV pool."""

import errno
import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch

from dllm_backend.algorithms.scores import LOGITS_AT_ONCE
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.kernels.target import Precision
from dllm_backend.models.family import ModelInfo
from dllm_backend.models.network import CachedLayer
from dllm_backend.settings import Settings

PAGE_TOKENS = 16
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 4096
logger = logging.getLogger(__name__)

# Of the memory that a step leaves. A CPU's is shared with everything else.
CPU_POOL_SHARE, GPU_POOL_SHARE = 0.5, 0.9
CUDA_CONTEXT_BYTES = 600 << 20  # which torch does not count. It is an estimate.
DECISION_TEMPORARIES = 6  # each of LOGITS_AT_ONCE floats at most
ACTIVATIONS_PER_ROW = 16  # in float32, as multiples of the hidden size
CGROUP_FILES = [  # a folder, its files for the limit and the usage, and the reclaimable counter
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def _check_approximate_cache(info: ModelInfo, settings: Settings) -> None:
    if info.layout.context != "full":
        raise StartupError(
            f"setting approximate_cache is {settings.approximate_cache!r}, which is for full "
            f"attention: {info.family.name} models have an exact cache"
        )
    if (sizes := info.family.sizes(info.config)) and not sizes.layers:
        raise StartupError("setting approximate_cache does not apply to masked language models")


def resolve_limits(info: ModelInfo, settings: Settings, device: torch.device) -> Capacity:
    """Its pool is the one that the settings name, or else the largest that could be used."""
    layouts, position_limit = info.family.layouts.values(), info.config.position_limit
    longest = settings.max_model_len or info.config.max_positions
    if longest > position_limit:
        raise StartupError(
            f"setting max_model_len is {longest}: the model's limit is {position_limit}, "
            "from the length and the RoPE scaling in config.json"
        )
    is_full = info.layout.context == "full"  # then a pass holds whole sequences, and no blocks
    if settings.approximate_cache != "none":
        _check_approximate_cache(info, settings)
    block = 1 if is_full else info.block_size
    min_rows = block + max(layout.lookback for layout in layouts)
    wanted_rows = (settings.max_model_len or min(longest, 4096)) if is_full else 2 * min_rows
    usual_rows = CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS
    batch_tokens = settings.max_batch_tokens or max(usual_rows, wanted_rows)
    prefill = settings.chunked_prefill_size or max(batch_tokens // 2, block)
    for name, value, least in (
        ("max_batch_tokens", batch_tokens, (is_full and settings.max_model_len) or min_rows),
        ("chunked_prefill_size", prefill, block),
        ("max_total_tokens", settings.max_total_tokens, block),
        ("max_model_len", settings.max_model_len, block),
    ):
        if value is not None and value < least:
            raise StartupError(f"setting {name} is {value}: it must be at least {least}")

    page_size, running = _page_size(info), settings.max_running_requests
    usable = longest * running
    if is_full:
        # Nothing is kept between passes, so the pool need only hold the two that may be in flight.
        longest = min(longest, batch_tokens)
        usable = min(longest * running, 2 * (batch_tokens + running * page_size))
    tokens = settings.max_total_tokens or usable
    return Capacity(
        num_pages=-(-tokens // page_size),
        page_size=page_size,
        max_model_len=min(longest, tokens),
        max_batch_tokens=batch_tokens,
        chunked_prefill_size=prefill,
        max_running_requests=running,
        overlap=device.type == "cuda" if settings.overlap is None else settings.overlap,
        mask_token_id=info.mask_token_id,
        has_one_width=info.family.has_one_width,
        max_adapters=info.adapters.per_pass if info.adapters else 0,
    )


def _page_size(info: ModelInfo) -> int:
    """On a grid a page holds whole blocks, so that a pass after a cached prefix starts on one."""
    block = info.block_size if info.layout.context == "grid" else 1
    return block * max(1, PAGE_TOKENS // block)


class SlidingLayers(NamedTuple):
    window: int = 0
    per_token: int = 0  # their part of the KV pool's bytes
    canvas_width: int = 0  # the usual one


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """In bytes."""

    device: torch.device
    free: int
    step: int  # the largest step's tensors
    per_token: int  # of the KV pool, if every layer keeps it
    sliding: SlidingLayers = SlidingLayers()  # noqa: RUF009

    @classmethod
    def of(
        cls,
        precision: Precision,
        free: int,
        step: int,
        layers: Sequence[CachedLayer],
        canvas_width: int,
        *,
        gathers: bool = False,
    ) -> Self:
        """torch's attention `gathers` one layer's keys and values, padded to twice their size."""
        sizes = [2 * own.kv_heads * own.size * precision.dtype.itemsize for own in layers]
        per_token = sum(sizes) + 2 * max(sizes, default=1) * (gathers or not sizes)
        sliding = SlidingLayers(
            window=max((own.window for own in layers), default=0),
            per_token=sum(size for size, own in zip(sizes, layers, strict=True) if own.window),
            canvas_width=canvas_width,
        )
        return cls(precision.device, free, step, per_token, sliding)

    def fit_pool(self, limits: Capacity, settings: Settings) -> Capacity:
        """`limits` with the pool that fits."""
        room = self.free - self.step
        sizes = f"{self.free >> 20} MiB are free, and a step needs {self.step >> 20} MiB"
        if settings.max_total_tokens is None:
            share = 1 if settings.gpu_memory_utilization else GPU_POOL_SHARE
            share = CPU_POOL_SHARE if self.device.type == "cpu" else share
            limits = limits.within(self._tokens_in(int(room * share), limits))
            if limits.num_pages < 1:
                raise StartupError(
                    f"no memory is left for the KV pool: {sizes}; "
                    "lower max_batch_tokens or max_running_requests"
                )
        elif settings.max_total_tokens > (fitting := self._tokens_in(room, limits)):
            raise StartupError(
                f"setting max_total_tokens is {settings.max_total_tokens}: free memory holds "
                f"{fitting} ({sizes})"
            )
        pool = self.bytes_for(limits.total_tokens, limits) >> 20
        logger.info("memory plan: %s; the KV pool gets %d MiB", sizes, pool)
        pages = -(-self._window_tokens(limits.total_tokens, limits) // limits.page_size)
        if pages < limits.num_pages:
            return replace(limits, window=self.sliding.window, num_window_pages=pages)
        return limits

    def _tokens_in(self, room: int, limits: Capacity) -> int:
        counts = range(1, limits.total_tokens + 1)
        return bisect_right(counts, room, key=lambda tokens: self.bytes_for(tokens, limits))

    def bytes_for(self, tokens: int, limits: Capacity) -> int:
        dropped = tokens - self._window_tokens(tokens, limits)
        return tokens * self.per_token - dropped * self.sliding.per_token

    def _window_tokens(self, tokens: int, limits: Capacity) -> int:
        """What the sliding layers keep, of a pool of this many tokens."""
        window, per_token, width = self.sliding
        if not window:
            return tokens
        running = min(limits.max_running_requests, -(-limits.max_canvas_rows // width))
        each = limits.window_pages_for(window + 3 * width) * limits.page_size
        usual = running * each + limits.chunked_prefill_size + limits.page_size
        widest = limits.window_pages_for(window + 2 * limits.max_batch_tokens) * limits.page_size
        # A large pool is shared evenly, so that many cached prefixes keep their last window.
        even = tokens * (self.per_token - per_token) // per_token
        return min(tokens, max(usual, widest, even))


def max_scored_rows(info: ModelInfo, limits: Capacity) -> int:
    """With canvases of the usual width. A step of wider ones that does not fit is retried."""
    return min(limits.max_running_requests * info.block_size, limits.max_batch_tokens)


def decision_bytes(info: ModelInfo, limits: Capacity) -> int:
    logits = max_scored_rows(info, limits) * info.config.vocab_size
    return 4 * DECISION_TEMPORARIES * min(LOGITS_AT_ONCE, logits)


def estimate_step(info: ModelInfo, limits: Capacity, logit_rows: int, soft_bytes: int = 0) -> int:
    """Where a step can't be measured, or would take too long."""
    activations = limits.max_batch_tokens * ACTIVATIONS_PER_ROW * info.config.hidden_size
    # A model that conditions on its last step holds a probability beside each logit.
    logits = logit_rows * info.config.vocab_size * (4 + soft_bytes)
    return 4 * activations + logits + decision_bytes(info, limits)


def measure_peak(device: torch.device, work: Callable[[], object]) -> int:
    """The most CUDA memory that the work adds."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def is_out_of_memory(error: BaseException) -> bool:
    # torch has no class of error for the CPU's allocator, nor cuBLAS for its own.
    is_named = any(name in str(error) for name in ("DefaultCPUAllocator", "STATUS_ALLOC_FAILED"))
    is_mapping = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_named or is_mapping


def reserved(device: torch.device) -> int:
    """By all of this process, which may hold a trainer too."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def usable_memory(device: torch.device, settings: Settings, of_others: int | None = None) -> int:
    """What is free, within the share of a card that this model may take in all.

    `of_others` is what `reserved` gave before it loaded. Without it, the model has nothing yet.
    """
    free = free_memory(device)
    if device.type != "cuda" or not (share := settings.gpu_memory_utilization):
        return free
    taken = CUDA_CONTEXT_BYTES + (0 if of_others is None else reserved(device) - of_others)
    return min(free, int(share * torch.cuda.mem_get_info(device)[1]) - taken)


def free_memory(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    lines = Path("/proc/meminfo").read_text("ascii").splitlines()
    free = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
    for folder, *files, reclaimable in CGROUP_FILES:
        try:
            paths = (cgroup / folder / file for file in (*files, "memory.stat"))
            limit, used, stat = (path.read_text("ascii") for path in paths)
            counters = dict(line.split() for line in stat.splitlines())
            free = min(free, int(limit) - int(used) + int(counters.get(reclaimable, 0)))
        except (OSError, ValueError):
            continue  # no such cgroup, or its limit is "max"
    return free
