"""Loads a checkpoint into a warm worker and the request builder that goes with it."""

import logging
import threading

from dllm_backend.algorithms.menu import AlgorithmMenu
from dllm_backend.batch import Worker
from dllm_backend.errors import StartupError
from dllm_backend.messages import IncomingMessage
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import describe
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.settings import BUNDLED_MODEL, Settings
from dllm_backend.text.builder import RequestBuilder
from dllm_backend.text.tokenizer import Tokenizer
from dllm_backend.workers.torch_worker import TorchWorker

logger = logging.getLogger(__name__)


def load(settings: Settings) -> tuple[Worker, RequestBuilder]:
    """Cheap checks come first, so that a mistake is reported before any weights are fetched."""
    logger.info("loading %s", settings.model or "the bundled model")
    trusted = settings.trust_remote_code
    checkpoint = Checkpoint.open(
        settings.model or str(BUNDLED_MODEL), settings.revision, with_code=trusted
    )
    info = describe(checkpoint, settings)
    family = info.family
    try:
        default = settings.algorithm or family.algorithm
        menu = AlgorithmMenu(family.name, family.canvas_kind, default, settings.algorithm_config)
    except ValueError as error:
        raise StartupError(str(error)) from None
    source = (
        Checkpoint.open(settings.tokenizer, with_code=trusted) if settings.tokenizer else checkpoint
    )
    tokenizer = Tokenizer(source, trust_remote_code=trusted)
    worker = TorchWorker(checkpoint, info, settings)
    build_request = RequestBuilder(info, worker.capacity, tokenizer, menu)
    _warm_up(worker, build_request)
    return worker, build_request


def _warm_up(worker: Worker, build_request: RequestBuilder) -> None:
    scheduler = DllmScheduler(worker, request_builder=build_request, result_adapter=lambda x: x)
    request = {"input_ids": [0], "sampling_parameters": {"max_tokens": 1}}
    scheduler.inbox.put(IncomingMessage("warm-up", "new_request", request))
    thread = threading.Thread(target=scheduler.start, daemon=True)
    thread.start()
    answer = scheduler.outbox.get()
    scheduler.stop()
    thread.join()
    if answer.type == "error":
        raise StartupError(f"the warm-up request failed: {answer.data}")
