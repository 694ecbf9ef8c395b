"""Joins a scheduler to Triton: requests become messages, and messages become responses."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dllm_backend.bridge.allocator import keep_temporaries_mapped
from dllm_backend.bridge.intake import Deliver, Intake
from dllm_backend.bridge.metrics import Metrics
from dllm_backend.bridge.quirks import UnloadWatch, prepare_process
from dllm_backend.bridge.responder import Responder
from dllm_backend.collector import calm_collector
from dllm_backend.control import Control
from dllm_backend.engine.engine import Engine
from dllm_backend.errors import StartupError
from dllm_backend.logs import start_logging
from dllm_backend.repository import DEFAULT_NAME, load_model_settings
from dllm_backend.scheduler.loop import DllmScheduler, as_built
from dllm_backend.settings import Settings
from dllm_backend.wire.outputs import is_heavy

if TYPE_CHECKING:
    from dllm_backend.inputs.builder import RequestBuilder


class Bridge:
    def __init__(self, args: dict[str, str]) -> None:
        prepare_process()
        self._args = args
        self._config = json.loads(args["model_config"])
        self._control = Control.of_this_process()
        self._draining = False
        self._unloading = UnloadWatch(args["model_name"], int(args["model_version"]))

    @contextmanager
    def starting(self) -> Iterator[Settings]:
        """Gives the settings, and reports the cause if the start fails."""
        try:
            groups = self._config["instance_group"]
            instances = sum(own["count"] * max(1, len(own.get("gpus", ()))) for own in groups)
            if instances != 1:
                raise StartupError(
                    f"instance_group asks for {instances} instances, but one scheduler batches "
                    "all requests; scale with replicas"
                )
            folder = Path(self._args["model_repository"], self._args["model_version"])
            self._settings = settings = load_model_settings(folder / "model.json")
            settings._origins |= json.loads(self._control.shared.origins.text() or "{}")
            start_logging(settings.log_level, requests=settings.log_requests)
            keep_temporaries_mapped(settings.device)
            yield settings
        except StartupError as error:
            name = self._args["model_name"]
            self._control.failed.send(str(error) if name == DEFAULT_NAME else f"{name}: {error}")
            raise

    def connect(self, scheduler: DllmScheduler, build_request: "RequestBuilder") -> None:
        from dllm_backend.engine.admin import Admin  # which needs torch

        name, version = self._args["model_name"], self._args["model_version"]
        admin = Admin(scheduler, build_request)
        self._scheduler = scheduler
        self._metrics = Metrics(scheduler.stats, name, version)
        self._engine = engine = Engine(scheduler, self._control.failed.send)
        self._responder = Responder(engine.router, self._abort, self._keep_house, is_heavy)
        self._intake = Intake(
            self._responder, scheduler.outbox, build_request, self._settings, name, admin
        )
        if not build_request.tokenizer.template.exists:
            self._control.cannot_chat.send(name)
        build_request.prepare()
        calm_collector()
        self._control.heartbeat.renew()
        engine.start(self._responder.sweep)

    def admit(self, request: Any, deliver: Deliver) -> None:
        """Validates and tokenizes, off the scheduler's thread, and delivers one message."""
        self._unloading.note_in_service()
        self._intake.admit(request, deliver)

    unpack = staticmethod(as_built)  # repositories that 0.1 exported use it as `request_builder`

    def is_serving(self) -> bool:
        self._unloading.note_in_service()
        return not self._engine.has_failed and self._engine.router.thread.is_alive()

    def close(self) -> None:
        self._intake.cancel_lookups()
        self._engine.close()
        self._intake.close()
        self._responder.close()
        self._intake.flush_spans()
        self._metrics.close()
        self._control.close()

    def _abort(self, request_id: str) -> None:
        self._intake.cancel_lookups(request_id)
        self._scheduler.abort(request_id)

    def _keep_house(self) -> None:
        self._control.heartbeat.renew()
        self._metrics.report()
        grace_s = self._settings.shutdown_grace
        if not self._draining and self._control.shared.drain.is_sent():
            self._draining = True
            self._scheduler.drain(grace_s)
        if not self._responder.open_requests:
            if self._draining:
                self._control.drained.send()
        elif not self._draining and self._unloading.has_lasted(grace_s):
            self._scheduler.end_open_requests()
