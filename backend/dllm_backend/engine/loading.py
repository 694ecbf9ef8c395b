"""Loads a checkpoint into a warm worker and the request builder that goes with it."""

import logging
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dllm_backend.algorithms.base import Algorithm, traits_of
from dllm_backend.algorithms.registry import AlgorithmRegistry
from dllm_backend.batch import Worker
from dllm_backend.collector import collector_paused
from dllm_backend.engine.adapters import FirstAdapters
from dllm_backend.engine.describe import (
    describe,
    find_images,
    naming_missing_keys,
    summary,
    tokenizer_source,
)
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.engine.engine import Engine
from dllm_backend.engine.planning import refuse_if_too_large
from dllm_backend.errors import InvalidRequest, RequestError, StartupError
from dllm_backend.images.encoder import ImageEncoder
from dllm_backend.inputs.adapters import AdapterRegistry
from dllm_backend.inputs.builder import RequestBuilder
from dllm_backend.inputs.decisions import DecisionPrompts
from dllm_backend.inputs.generation import ParameterReader
from dllm_backend.inputs.prompts import InputProcessor, PromptReader
from dllm_backend.kernels.target import Precision
from dllm_backend.logits_processors.base import LogitsProcessor
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family, ImageProcessor, ModelInfo
from dllm_backend.models.fingerprint import ModelIdentity
from dllm_backend.models.identify import setting_name
from dllm_backend.models.peft import Adapter, base_of, is_adapter
from dllm_backend.request import Output
from dllm_backend.settings import BUNDLED_MODELS, Settings
from dllm_backend.workers.device import choose_precision
from dllm_backend.workers.ranks.leader import Leader
from dllm_backend.workers.runner import Runner
from dllm_backend.workers.torch_runner import TorchRunner
from dllm_backend.workers.worker import ThreadedWorker

logger = logging.getLogger(__name__)


def load_runner(
    checkpoint: Checkpoint,
    info: ModelInfo,
    settings: Settings,
    precision: Precision,
    death: Future[str],
) -> Runner:
    if settings.worker == "torch" and settings.tensor_parallel_size > 1:
        return Leader(checkpoint, info, settings, precision, death)
    if settings.worker == "torch":
        return TorchRunner(checkpoint, info, settings, precision)
    from dllm_backend.workers.sglang.runner import SglangRunner

    return SglangRunner(checkpoint, info, settings, precision, death)


def load(settings: Settings) -> tuple[ThreadedWorker, RequestBuilder]:
    """Cheap checks come first, so that a mistake is reported before any weights are fetched."""
    logger.info("loading %s", settings.model or "the bundled model")
    checkpoint, adapter = open_model(settings)
    own_files = settings
    if adapter and not settings.tokenizer and (adapter.folder / "tokenizer.json").is_file():
        own_files = settings.model_copy(update={"tokenizer": str(adapter.folder)})
    catalog = PluginCatalog(settings.plugins)
    with collector_paused():  # transformers imports most of itself only now
        info, tokenizer = describe(checkpoint, own_files, catalog.find(Family).values())
        image_processors = catalog.find(ImageProcessor).values()
        images = find_images(checkpoint, info, tokenizer, settings, image_processors)
    if not isinstance(images, str):
        info = replace(info, images=images)
    decisions = DecisionPrompts(checkpoint, info, tokenizer) if info.family.decides else None
    adapters = FirstAdapters.read(adapter, checkpoint, info.family, settings)
    info = replace(info, adapters=adapters.room)
    try:
        algorithms = AlgorithmRegistry(
            catalog.find(Algorithm),
            info.family.name,
            info.family.layouts,
            info.algorithm_defaults,
            settings.algorithm or info.family.algorithm,
            settings.algorithm_config,
        )
    except ValueError as error:
        raise StartupError(str(error)) from None
    precision = choose_precision(settings)
    try:
        with naming_missing_keys(checkpoint):
            refuse_if_too_large(checkpoint, info, settings, precision.device)
            worker = ThreadedWorker(
                partial(load_runner, checkpoint, info, settings, precision), settings
            )
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{checkpoint.name} does not fit the device's memory") from error
    if adapters.room and isinstance(runner := worker.runner, TorchRunner):
        worker.run_alone(partial(adapters.fit, runner))
    capacity = worker.capacity
    encoder: ImageEncoder | str = (
        images if isinstance(images, str) else "the checkpoint has no tower"
    )
    if info.images and worker.has_tower:
        encoder = ImageEncoder(info.images, worker.run_tower)
    processors = catalog.find(InputProcessor)
    reader = PromptReader(info, capacity, tokenizer, processors, encoder, settings.max_images)
    identity = _identity(checkpoint, info, own_files, algorithms.default, precision, adapters.own)
    kinds = catalog.find(LogitsProcessor).values()
    parameters = ParameterReader(algorithms, kinds, capacity.max_model_len)
    registry = AdapterRegistry(adapters.named, adapters.own)
    build_request = RequestBuilder(
        info, capacity, reader, parameters, settings, identity, registry, decisions
    )
    _warm_up(worker, build_request, algorithms, settings)
    no_images = encoder if isinstance(encoder, str) else None
    kernels = worker.runner.kernels
    text = summary(settings, info, tokenizer, algorithms.default, kernels, capacity, no_images)
    logger.info("%s", text)
    return worker, build_request


def open_model(settings: Settings) -> tuple[Checkpoint, Checkpoint | None]:
    """The weights, and the adapter if the setting `model` names one."""
    name, with_code = BUNDLED_MODELS.get(settings.model, settings.model), settings.trust_remote_code
    named = Checkpoint.open(str(name), settings.revision, with_code=with_code)
    return (base_of(named, with_code=with_code), named) if is_adapter(named) else (named, None)


def answer(
    worker: Worker,
    build: RequestBuilder,
    requests: list[dict[str, Any]],
    settings: Settings | None = None,
) -> list[Output]:
    """Runs requests that don't stream, on a scheduler of their own. Raises the first error."""
    with Engine.local(worker, settings) as engine:
        return engine.answer(map(build.build, requests))


def _identity(
    checkpoint: Checkpoint,
    info: ModelInfo,
    settings: Settings,
    algorithm: Algorithm,
    precision: Precision,
    adapter: Adapter | None,
) -> ModelIdentity:
    files = checkpoint.config_files() + tokenizer_source(checkpoint, settings).tokenizer_files()
    if settings.chat_template:
        files.append(Path(settings.chat_template).expanduser())
    changing_answers = {
        "family": setting_name(info.family.name),
        "block_size": info.block_size,
        "mask_token_id": info.mask_token_id,
        "algorithm": algorithm.name,
        "dtype": str(precision.dtype),
        "algorithm_config": settings.algorithm_config,
        "approximate_cache": settings.approximate_cache,
        "max_model_len": settings.max_model_len,
        "quantization": settings.quantization,
    }
    if adapter:
        changing_answers["adapter"] = adapter.key.hex()
    name = settings.served_model_name or settings.model or "bundled:toy"
    return ModelIdentity(name, checkpoint.weight_files().paths, files, changing_answers)


def _warm_up(
    worker: ThreadedWorker, build: RequestBuilder, algorithms: AlgorithmRegistry, settings: Settings
) -> None:
    denoises = traits_of(type(algorithms.default)).denoises
    parameters = {
        "max_tokens": 1,
        "diffusion_max_steps": 2 if denoises else None,
        "draft_states": settings.draft_states,
    }
    request = {"input_ids": [0], "sampling_parameters": parameters}
    try:
        # The other settings are about callers, such as how long one may wait.
        answer(worker, build, [request], Settings(stall_timeout=settings.stall_timeout))
    except InvalidRequest as error:
        raise StartupError(f"the settings allow no request: {error}") from None
    except RequestError as error:
        raise StartupError(f"the warm-up request failed: {error}") from None
    worker.capture_graphs()
