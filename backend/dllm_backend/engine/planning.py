"""`dllm-triton plan`: whether and how a model fits, before its weights are fetched."""

import json
from collections.abc import Iterator
from dataclasses import replace

import torch

from dllm_backend.engine.describe import naming_missing_keys
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.errors import StartupError
from dllm_backend.models.adapters import USUAL_RANK, AdapterRoom
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family, ModelInfo
from dllm_backend.models.identify import find_block_size, find_family
from dllm_backend.settings import Settings
from dllm_backend.workers import memory
from dllm_backend.workers.device import choose_precision
from dllm_backend.workers.forecast import Forecast, Forecaster

USUAL_LENGTH = 4096
NO_WAY = "No quantization and no number of ranks would make it fit"
TOLERANCE = 0.1  # of a forecast, so that no model is refused which would have loaded


def plan(
    checkpoint: Checkpoint,
    settings: Settings,
    device_memory: int | None,
    length: int | None,
    as_json: bool,
) -> str:
    """With `device_memory` it plans for a GPU, unless the settings name the CPU."""
    with naming_missing_keys(checkpoint):
        families = PluginCatalog(settings.plugins).find(Family).values()
        family = find_family(checkpoint, families, settings.family)
        config = family.read_config(checkpoint.read_json("config.json"))
        sizes = family.sizes(config)
    if not sizes or settings.worker != "torch":
        raise StartupError("only the torch worker's families that know their sizes can be planned")
    block_size = find_block_size(checkpoint, family, settings.block_size)
    info = ModelInfo(family, config, block_size, None, frozenset(), {})
    if settings.lora_settings:
        rank = settings.max_lora_rank or USUAL_RANK
        info = replace(info, adapters=AdapterRoom(settings.adapters_per_pass, rank))
    info.check_ranks(settings.tensor_parallel_size)
    if device_memory is None:
        device = choose_precision(settings).device
        room = memory.usable_memory(device, settings)
    elif settings.device == "cpu":
        device, room = torch.device("cpu"), device_memory
    else:
        device, share = torch.device("cuda"), settings.gpu_memory_utilization or 1
        room = int(device_memory * share) - memory.CUDA_CONTEXT_BYTES
    forecaster = Forecaster(checkpoint, info, sizes, device, room)
    longest = memory.resolve_limits(info, settings, device).max_model_len
    if (length := length or min(USUAL_LENGTH, longest)) > longest:
        raise StartupError(f"--length is {length}, and these settings allow {longest} tokens")
    forecast = forecaster.forecast(settings)
    requests, tokens = forecast.requests_of(length), _tokens(forecast)
    ways_out = [] if requests else list(forecaster.ways_out(settings, length))
    if not as_json:
        return "\n".join(_lines(forecast, settings, length, ways_out))
    figures = {
        "fits": requests > 0,
        "weight_bytes": forecast.weights,
        "step_bytes": forecast.plan.step,
        "kv_bytes_per_token": forecast.plan.per_token,
        "kv_pool_bytes": _pool_bytes(forecast),
        "max_total_tokens": tokens,
        "length": length,
        "requests": requests,
        "would_fit_with": ways_out,
    }
    return json.dumps(figures)


def refuse_if_too_large(
    checkpoint: Checkpoint, info: ModelInfo, settings: Settings, device: torch.device
) -> None:
    """If its weights alone would not fit. The plan after loading has the last word on the rest."""
    if settings.worker != "torch" or not (sizes := info.family.sizes(info.config)):
        return
    room = memory.usable_memory(device, settings)
    forecaster = Forecaster(checkpoint, info, sizes, device, room)
    forecast = forecaster.forecast(settings)
    copies = settings.tensor_parallel_size if device.type == "cpu" else 1
    if (needed := copies * forecast.weights) * (1 - TOLERANCE) > room:
        ways_out = " or ".join(forecaster.ways_out(settings, info.block_size))
        raise StartupError(
            f"{checkpoint.name} does not fit: its weights need {_gb(needed)}, and "
            f"{device} has {_gb(room)} for it. "
            + (f"It would with {ways_out}" if ways_out else NO_WAY)
        )


def _lines(
    forecast: Forecast, settings: Settings, length: int, ways_out: list[str]
) -> Iterator[str]:
    ranks, requests = settings.tensor_parallel_size, forecast.requests_of(length)
    each = f" on each of {ranks} ranks" * (ranks > 1)
    yield f"Memory     {_gb(forecast.plan.free + forecast.weights):>9}  usable{each}"
    yield f"Weights    {_gb(forecast.weights):>9}"
    yield f"A step     {_gb(forecast.plan.step):>9}  at its largest"
    yield f"KV cache   {_gb(_pool_bytes(forecast)):>9}  for {_tokens(forecast):,} tokens"
    if requests:
        yield f"It fits, with room for {requests} x {length:,} tokens at once."
        if forecast.is_full:
            yield "Under full attention, max_batch_tokens limits that number."
    else:
        yield f"It does not fit, with a request of {length:,} tokens."
        yield from [f"It would with {own}" for own in ways_out] or [f"{NO_WAY}."]


def _tokens(forecast: Forecast) -> int:
    return forecast.capacity.total_tokens if forecast.capacity else 0


def _pool_bytes(forecast: Forecast) -> int:
    return forecast.plan.bytes_for(_tokens(forecast), forecast.capacity) if forecast.capacity else 0


def _gb(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
