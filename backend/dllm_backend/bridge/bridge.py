"""Joins a scheduler to Triton: requests become messages, and messages become responses."""

import json
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.intake import Deliver, Intake, MessageData
from dllm_backend.bridge.metrics import Metrics
from dllm_backend.bridge.outputs import is_heavy
from dllm_backend.bridge.responder import Responder
from dllm_backend.bridge.stub import is_being_unloaded, prepare_process
from dllm_backend.control import CONTROL_PARAMETER, Control
from dllm_backend.errors import (
    RequestError,
    StartupError,
    Unavailable,
)
from dllm_backend.request import PendingRequest, Request
from dllm_backend.scheduler.collector import calm_collector
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.requests import refuse_all
from dllm_backend.settings import Settings, load_settings

if TYPE_CHECKING:
    from dllm_backend.text.builder import RequestBuilder

logger = logging.getLogger(__name__)

UNLOAD_CHECK_S = 0.5


class Bridge:
    def __init__(self, args: dict[str, str]) -> None:
        prepare_process()
        self._args = args
        self._config = json.loads(args["model_config"])
        folder = self._config.get("parameters", {}).get(CONTROL_PARAMETER, {}).get("string_value")
        self._control = Control(Path(folder) if folder else None)
        self._serving = self._draining = False
        self._next_unload_check = 0.0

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
        self._scheduler = scheduler
        self._metrics = Metrics(
            scheduler.stats, self._args["model_name"], self._args["model_version"]
        )
        self._responder = Responder(scheduler.outbox, scheduler.abort, self._keep_house, is_heavy)
        self._intake = Intake(self._responder, build_request, self._settings)
        self._thread = threading.Thread(target=self._run, name="dllm-scheduler", daemon=True)
        build_request.prepare()
        calm_collector()
        self._serving = True
        self._thread.start()
        self._responder.start()

    def admit(self, request: Any, deliver: Deliver) -> None:
        """Validates and tokenizes, off the scheduler's thread, and delivers one message."""
        self._intake.admit(request, deliver)

    @staticmethod
    def unpack(data: MessageData) -> Request | PendingRequest:
        if isinstance(data, RequestError):
            raise data
        return data

    def is_serving(self) -> bool:
        return self._serving and self._responder.is_alive()

    def close(self) -> None:
        self._thread.join()
        self._intake.close()
        self._responder.close()
        self._metrics.close()

    def _run(self) -> None:
        try:
            self._scheduler.start()
        except BaseException as error:
            logger.exception("the scheduler has failed")
            self._serving = False
            self._control.failed.send(f"the scheduler has failed: {error}")

    def _keep_house(self) -> None:
        self._control.heartbeat.renew()
        self._metrics.report()
        if not self._serving:  # its thread has ended, so nothing else reads the inbox
            scheduler, error = (
                self._scheduler,
                Unavailable("engine_down", "the scheduler has failed"),
            )
            refuse_all(scheduler.inbox, scheduler.outbox, scheduler.stats, error)
        if not self._draining and (self._control.drain.is_sent() or self._is_unloading()):
            self._draining = True
            self._scheduler.drain(self._settings.shutdown_grace)
        if self._draining and not self._responder.open_requests:
            self._control.drained.send()

    def _is_unloading(self) -> bool:
        """Triton calls `finalize` only after the last request, so until then we have to ask."""
        if not self._responder.open_requests or time.monotonic() < self._next_unload_check:
            return False
        self._next_unload_check = time.monotonic() + UNLOAD_CHECK_S
        return is_being_unloaded(self._args["model_name"], int(self._args["model_version"]))
