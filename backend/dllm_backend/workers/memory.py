"""Resolves the settings that depend on the model and the machine, the KV pool's size above all."""

import contextlib
import ctypes
from pathlib import Path

import torch

from dllm_backend.algorithms.scores import LOGITS_AT_ONCE
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.models.family import ModelInfo
from dllm_backend.settings import Settings

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
PAGE_TOKENS = 16
# Of the memory that is free once the weights are in. A CPU's is shared with everything else.
POOL_SHARE = {"cpu": 0.5, "cuda": 0.9}
BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
CGROUP_FILES = [
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
]


def plan_capacity(
    info: ModelInfo, settings: Settings, device: torch.device, bytes_per_token: int, free: int
) -> Capacity:
    kind = "cpu" if device.type == "cpu" else "cuda"
    layouts, most_positions = info.family.layouts.values(), info.config.max_positions
    longest = settings.max_model_len or most_positions
    if longest > most_positions:
        raise StartupError(
            f"setting max_model_len is {longest}: the model's limit is {most_positions}"
        )
    is_full = info.layout.context == "full"  # then a pass holds whole sequences, and no blocks
    block = 1 if is_full else info.block_size
    least_rows = block + max(layout.lookback for layout in layouts)
    wanted_rows = (settings.max_model_len or min(longest, 4096)) if is_full else 2 * least_rows
    batch_tokens = settings.max_batch_tokens or max(BATCH_TOKENS[kind], wanted_rows)
    prefill = settings.chunked_prefill_size or max(batch_tokens // 2, block)
    for name, value, least in (
        ("max_batch_tokens", batch_tokens, (is_full and settings.max_model_len) or least_rows),
        ("chunked_prefill_size", prefill, block),
        ("max_total_tokens", settings.max_total_tokens, block),
        ("max_model_len", settings.max_model_len, block),
    ):
        if value is not None and value < least:
            raise StartupError(f"setting {name} is {value}: it must be at least {least}")
    if is_full:
        longest = min(longest, batch_tokens)
    page_size = _page_size(info)

    tokens = settings.max_total_tokens
    if tokens is None:
        # A pass holds the logits, one temporary of their size, and sampling's pieces.
        logits_peak = 4 * (2 * batch_tokens * info.config.vocab_size + 6 * LOGITS_AT_ONCE)
        fitting = int((free - logits_peak) * POOL_SHARE[kind]) // bytes_per_token
        if fitting < max(page_size, least_rows):
            raise StartupError(
                f"no memory is left for the KV pool: {free >> 20} MiB are free, and a pass needs "
                f"{logits_peak >> 20} MiB; lower max_batch_tokens, or set max_total_tokens"
            )
        tokens = min(fitting, longest * settings.max_running_requests)
    elif tokens * bytes_per_token > free:
        raise StartupError(
            f"setting max_total_tokens is {tokens}: free memory holds {free // bytes_per_token}"
        )
    return Capacity(
        num_pages=-(-tokens // page_size),
        page_size=page_size,
        max_model_len=min(longest, tokens),
        max_batch_tokens=batch_tokens,
        chunked_prefill_size=prefill,
        overlap=device.type == "cuda" if settings.overlap is None else settings.overlap,
        mask_token_id=info.mask_token_id,
        has_one_width=info.family.has_one_width,
    )


def _page_size(info: ModelInfo) -> int:
    """On a grid a page holds whole blocks, so that a pass after a cached prefix starts on one."""
    block = info.block_size if info.layout.context == "grid" else 1
    return block * max(1, PAGE_TOKENS // block)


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


def keep_temporaries_mapped() -> None:
    """glibc hands large blocks back at once, so each pass would fault its tensors in anew."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 64 << 20)
