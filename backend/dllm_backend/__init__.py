"""A scheduler and workers for diffusion language models.

The names below are the public interface. Submodules are not, and may change.
"""

from typing import TYPE_CHECKING

from dllm_backend.collector import collector_paused as _collector_paused
from dllm_backend.engine.async_llm import AsyncLLM
from dllm_backend.engine.llm import LLM
from dllm_backend.errors import RequestError, StartupError
from dllm_backend.request import IncomingMessage, OutgoingMessage
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.settings import Settings

if TYPE_CHECKING:
    from dllm_backend.inputs.builder import RequestBuilder
    from dllm_backend.workers.worker import ThreadedWorker

__all__ = [
    "LLM",
    "AsyncLLM",
    "DllmScheduler",
    "IncomingMessage",
    "OutgoingMessage",
    "RequestError",
    "Settings",
    "StartupError",
    "load",
]


def load(settings: Settings | None = None) -> "tuple[ThreadedWorker, RequestBuilder]":
    """Returns a warm worker, and the `request_builder` to give the scheduler with it."""
    with _collector_paused():
        from dllm_backend.engine import loading

    return loading.load(settings or Settings())
