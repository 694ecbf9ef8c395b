"""Resolves the settings that depend on the model and the machine, the KV pool's size above all."""

from pathlib import Path

import psutil
import torch

from dllm_backend.algorithms.scores import SAMPLED_LOGITS_AT_ONCE
from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.models.family import ModelInfo
from dllm_backend.settings import Settings

PAGE_SIZE = 16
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
    least_rows = info.block_size + info.family.layout.shift
    batch_tokens = settings.max_batch_tokens or max(BATCH_TOKENS[device.type], 2 * least_rows)
    prefill = settings.chunked_prefill_size or max(batch_tokens // 2, info.block_size)
    for name, value, least in (
        ("max_batch_tokens", batch_tokens, least_rows),
        ("chunked_prefill_size", prefill, info.block_size),
        ("max_total_tokens", settings.max_total_tokens, info.block_size),
        ("max_model_len", settings.max_model_len, info.block_size),
    ):
        if value is not None and value < least:
            raise StartupError(f"setting {name} is {value}: one block needs {least}")
    longest = settings.max_model_len or info.config.max_positions
    if longest > info.config.max_positions:
        raise StartupError(
            f"setting max_model_len is {longest}: the model's limit is {info.config.max_positions}"
        )

    tokens = settings.max_total_tokens
    if tokens is None:
        # A pass holds the logits, one temporary of their size, and sampling's pieces.
        logits_peak = 4 * (2 * batch_tokens * info.config.vocab_size + 8 * SAMPLED_LOGITS_AT_ONCE)
        fitting = int((free - logits_peak) * POOL_SHARE[device.type]) // bytes_per_token
        if fitting < max(PAGE_SIZE, least_rows):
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
        num_pages=-(-tokens // PAGE_SIZE),
        page_size=PAGE_SIZE,
        max_model_len=min(longest, tokens),
        max_batch_tokens=batch_tokens,
        chunked_prefill_size=prefill,
        overlap=device.type == "cuda" if settings.overlap is None else settings.overlap,
        mask_token_id=info.mask_token_id,
    )


def free_memory(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    for *files, reclaimable in CGROUP_FILES:
        try:
            limit, used, stat = ((cgroup / file).read_text("ascii") for file in files)
            counters = dict(line.split() for line in stat.splitlines())
            free = min(free, int(limit) - int(used) + int(counters.get(reclaimable, 0)))
        except (OSError, ValueError):
            continue  # no such cgroup, or its limit is "max"
    return free
