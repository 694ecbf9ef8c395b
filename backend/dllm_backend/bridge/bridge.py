"""Joins a scheduler to Triton: requests become messages, and messages become responses."""

import gc
import json
import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.inputs import Wishes, read_request
from dllm_backend.bridge.metrics import Metrics
from dllm_backend.bridge.outputs import Renderer
from dllm_backend.bridge.responder import Responder
from dllm_backend.bridge.stub import prepare_process
from dllm_backend.control import CONTROL_PARAMETER, Control
from dllm_backend.errors import (
    InvalidRequest,
    RequestError,
    StartupError,
    Unavailable,
    internal_error,
)
from dllm_backend.messages import IncomingMessage
from dllm_backend.request import Request
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.settings import Settings, load_settings

if TYPE_CHECKING:
    from dllm_backend.text.builder import RequestBuilder

logger = logging.getLogger(__name__)


class Bridge:
    def __init__(self, args: dict[str, str]) -> None:
        prepare_process()
        self._args = args
        self._config = json.loads(args["model_config"])
        folder = self._config.get("parameters", {}).get(CONTROL_PARAMETER, {}).get("string_value")
        self._control = Control(Path(folder) if folder else None)
        self._serving = self._draining = False

    @contextmanager
    def starting(self) -> Iterator[Settings]:
        """Gives the settings, and reports the cause if the start fails."""
        try:
            instances = sum(
                group["count"] * max(1, len(group.get("gpus", ())))
                for group in self._config["instance_group"]
            )
            if instances != 1:
                raise StartupError(
                    f"instance_group asks for {instances} instances, but one scheduler batches "
                    "all requests; scale with replicas"
                )
            folder = Path(self._args["model_repository"], self._args["model_version"])
            self._settings = load_settings(folder / "model.json")
            yield self._settings
        except StartupError as error:
            self._control.failed.send(str(error))
            raise

    def connect(self, scheduler: DllmScheduler, build_request: "RequestBuilder") -> None:
        self._scheduler, self._build_request = scheduler, build_request
        self._metrics = Metrics(
            scheduler.stats, self._args["model_name"], self._args["model_version"]
        )
        self._responder = Responder(scheduler.outbox, scheduler.abort, self._keep_house)
        self._thread = threading.Thread(target=self._run, name="dllm-scheduler", daemon=True)
        gc.freeze()  # a full collection would walk all of torch and transformers, mid-stream
        self._serving = True
        self._thread.start()
        self._responder.start()

    def to_message(self, request: Any) -> IncomingMessage:
        """Validates and tokenizes here, off the scheduler's thread. Never raises: that would end
        every request of the same `execute` call. A refusal travels as the message's data.
        """
        arrival, wishes = time.monotonic(), Wishes()
        data: Request | RequestError
        try:
            fields, wishes = read_request(request)
            data = self._build_request(fields)
            timeout = min(data.timeout_s or math.inf, request.timeout() / 1e6 or math.inf)
            data = replace(data, arrival=arrival, timeout_s=timeout)
        except (ValueError, InvalidRequest) as error:
            data = InvalidRequest(str(error))
        except Exception:
            logger.exception("could not read a request")
            data = internal_error("reading the request")
        render = Renderer(wishes, self._build_request.tokenizer.decode)
        return IncomingMessage(self._responder.adopt(request, render), "new_request", data)

    @staticmethod
    def unpack(data: Request | RequestError) -> Request:
        if isinstance(data, RequestError):
            raise data
        return data

    def is_serving(self) -> bool:
        return self._serving and self._responder.is_alive()

    def close(self) -> None:
        self._thread.join()
        self._responder.close()
        self._metrics.close()

    def _run(self) -> None:
        try:
            self._scheduler.start()
        except BaseException as error:
            logger.exception("the scheduler has failed")
            self._serving = False
            self._control.failed.send(f"the scheduler has failed: {error!r}")

    def _keep_house(self) -> None:
        self._metrics.report()
        if not self._serving:
            self._responder.fail_all(Unavailable("engine_down", "the scheduler has failed"))
        if not self._draining and self._control.drain.is_sent():
            self._draining = True
            self._scheduler.drain(self._settings.shutdown_grace)
        if self._draining and not self._responder.open_requests:
            self._control.drained.send()
