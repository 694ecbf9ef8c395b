"""The systems that run in processes of their own."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from dllm_client import Client
from load.bench.workload import Answer, Streaming
from load.server import COMMAND, family, free_ports, resident_bytes, running, serve

SGLANG_BIN = Path(__file__).parents[2] / ".venv-sglang/bin"


class Paused(Streaming):
    """It is suspended between its runs, because an idle server may still spin on a core."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self.peak_bytes = 0
        self._set_running(False)

    def run(self, prompts: list[list[int]], length: int) -> list[Answer]:
        self._set_running(True)
        try:
            return super().run(prompts, length)
        finally:
            self.peak_bytes = max(self.peak_bytes, resident_bytes(self._process))
            self._set_running(False)

    def close(self) -> None:
        self._set_running(True)

    def _set_running(self, is_running: bool) -> None:
        for member in family(self._process):
            (member.resume if is_running else member.suspend)()


class Ours(Paused):
    def __init__(
        self, stack: contextlib.ExitStack, model: Path, *flags: str, command: Path = COMMAND
    ) -> None:
        command = SGLANG_BIN / COMMAND.name if "--worker=sglang" in flags else command
        self.server = stack.enter_context(serve("--model", model, *flags, command=command))
        self._client = stack.enter_context(Client(self.server.grpc))
        super().__init__(self.server.process)
        stack.callback(self.close)

    def stream(self, prompt: list[int], length: int) -> Iterator[tuple[list[int], int]]:
        for chunk in self._client.stream(prompt, max_tokens=length, ignore_eos=True):
            yield chunk.token_ids, chunk.stats.passes if chunk.stats else 0


class Sglang(Paused):
    def __init__(self, stack: contextlib.ExitStack, model: Path, *flags: str) -> None:
        (port,) = free_ports(1)
        self._url = f"http://127.0.0.1:{port}"
        options = {
            "model-path": model,
            "host": "127.0.0.1",
            "port": port,
            "device": "cpu",
            "dtype": "float32",
            "attention-backend": "torch_native",
            "grammar-backend": "none",
            "dllm-algorithm": "LowConfidence",
            "max-total-tokens": 8192,
            "max-running-requests": 32,
            "watchdog-timeout": 36000,
        }
        command = [SGLANG_BIN / "python", "-m", "load.bench.sglang_server", *flags]
        command += [
            "--skip-server-warmup",
            *(f"--{name}={value}" for name, value in options.items()),
        ]
        super().__init__(stack.enter_context(running(command, f"{self._url}/v1/models")))
        self._web = stack.enter_context(httpx.Client(timeout=None))
        stack.callback(self.close)

    def stream(self, prompt: list[int], length: int) -> Iterator[tuple[list[int], int]]:
        parameters = {"max_new_tokens": length, "ignore_eos": True, "temperature": 0}
        body = {"input_ids": prompt, "sampling_params": parameters, "stream": True}
        seen = 0
        with self._web.stream("POST", f"{self._url}/generate", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    tokens = json.loads(line[6:])["output_ids"]
                    if len(tokens) > seen:
                        yield tokens[seen:], 0
                    seen = len(tokens)
