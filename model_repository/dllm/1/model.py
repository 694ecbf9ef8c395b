"""The decoupled model.

Triton request -> bridge -> inbox -> scheduler <-> worker
Triton response <- bridge <- outbox <- scheduler
Triton cancellation -> bridge -> scheduler.abort
"""

from typing import Any

from dllm_backend import DllmScheduler, load
from dllm_backend.bridge import Bridge


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.bridge = Bridge(args)
        with self.bridge.starting() as settings:
            worker, build_request = load(settings)
            self.scheduler = DllmScheduler(worker, settings=settings)
            # Starts two threads: the scheduler's, and one that turns the outbox into responses
            # and cancellations into aborts.
            self.bridge.connect(self.scheduler, build_request)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            # Validates and tokenizes with `build_request`, so the scheduler gets a typed request.
            self.bridge.admit(request, deliver=self.scheduler.inbox.put)

    def is_ready(self) -> bool:
        return self.bridge.is_serving()

    def finalize(self) -> None:
        self.scheduler.stop()
        self.bridge.close()
