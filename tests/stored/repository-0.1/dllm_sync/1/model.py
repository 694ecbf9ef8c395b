"""For callers of infer(), which Triton refuses for decoupled models: forwards, and answers once."""

from typing import Any

from dllm_backend.bridge import Forwarder


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.forwarder = Forwarder(args)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self.forwarder.forward(request)

    def finalize(self) -> None:
        self.forwarder.close()
