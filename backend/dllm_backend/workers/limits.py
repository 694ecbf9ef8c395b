"""Resolves the settings that depend on the model and the device, all but the KV pool's size."""

import torch

from dllm_backend.batch import Capacity
from dllm_backend.errors import StartupError
from dllm_backend.models.family import ModelInfo
from dllm_backend.settings import Settings

PAGE_TOKENS = 16
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 4096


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
    if settings.approximate_cache != "none" and not is_full:
        raise StartupError(
            f"setting approximate_cache is {settings.approximate_cache!r}, which is for full "
            f"attention: {info.family.name} models have an exact cache"
        )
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
    )


def _page_size(info: ModelInfo) -> int:
    """On a grid a page holds whole blocks, so that a pass after a cached prefix starts on one."""
    block = info.block_size if info.layout.context == "grid" else 1
    return block * max(1, PAGE_TOKENS // block)
