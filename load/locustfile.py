"""Locust users for each way in. `make load` runs them against a server of its own.

locust -f load/locustfile.py --host http://127.0.0.1:8000 --grpc-url grpc://127.0.0.1:8001
"""

import json
import logging
import random
import time
from collections.abc import Generator
from typing import Any

import grpc.experimental.gevent
from locust import User, constant, events, task
from locust.env import Environment

# This must run before any channel exists. Without it, one user's stream blocks all the others.
grpc.experimental.gevent.init_gevent()

import httpx  # noqa: E402

from dllm_client import Client, Completion, DllmError  # noqa: E402
from dllm_client.protocol.keys import key_from_environment  # noqa: E402

logging.getLogger("httpx").setLevel(logging.WARNING)  # or each call is a line of the log

SYSTEM = [{"role": "system", "content": f"You are careful helper {letter}."} for letter in "ABC"]
FIRST_TOKEN = "time to first token"


def add_arguments(parser: Any) -> None:
    parser.add_argument("--grpc-url", default="grpc://127.0.0.1:8001")
    parser.add_argument("--parameters", default="{}", help="Sampling parameters, as JSON.")
    parser.add_argument("--long-prompt-words", type=int, default=300)
    parser.add_argument("--max-failure-ratio", type=float, default=0.0)
    parser.add_argument("--max-first-token-p95-ms", type=float, default=10_000)


def apply_thresholds(environment: Environment, **_: object) -> None:
    options = environment.parsed_options
    entries = list(environment.stats.entries.values())
    assert options
    calls = [entry for entry in entries if entry.method != "figure"]
    count = sum(e.num_requests for e in calls)
    failures = sum(e.num_failures for e in calls)
    first_token = environment.stats.get(FIRST_TOKEN, "figure").get_response_time_percentile(0.95)
    is_good = count and failures / count <= options.max_failure_ratio
    environment.process_exit_code = int(not is_good or first_token > options.max_first_token_p95_ms)


events.init_command_line_parser.add_listener(add_arguments)
events.quitting.add_listener(apply_thresholds)


def question() -> dict[str, str]:
    return {"role": "user", "content": f"spell {random.randrange(10**9)}"}


class Caller(User):
    abstract = True
    wait_time = constant(0)

    def on_start(self) -> None:
        self.options = self.environment.parsed_options
        self.parameters = {"max_tokens": 64} | json.loads(self.options.parameters)

    def record(self, kind: str, name: str, value: float, error: Exception | None = None) -> None:
        events.request.fire(
            request_type=kind, name=name, response_time=value, response_length=0, exception=error
        )

    def note_figure(self, name: str, value: float) -> None:
        """A figure is no request, so it gets its own row and stays out of the totals."""
        self.environment.stats.get(name, "figure").log(value, 0)


class Streamer(Caller):
    abstract = True
    transport: str

    def on_start(self) -> None:
        super().on_start()
        self.dllm = Client(self.options.grpc_url if self.transport == "grpc" else self.host or "")

    def on_stop(self) -> None:
        self.dllm.close()

    @task(6)
    def chat(self) -> None:
        """Three turns, each of which extends the prefix of the one before."""
        messages = [random.choice(SYSTEM)]
        for _ in range(3):
            messages.append(question())
            text = self.follow("chat", self.dllm.stream(messages, **self.parameters))
            messages.append({"role": "assistant", "content": text})

    @task(1)
    def long_prompt(self) -> None:
        words = random.choices(["one", "two", "three", "four"], k=self.options.long_prompt_words)
        messages = [{"role": "system", "content": " ".join(words)}, question()]
        self.follow("long prompt", self.dllm.stream(messages, **self.parameters))

    @task(2)
    def read_only(self) -> None:
        parameters = self.parameters | {"diffusion_read_only": True, "diffusion_max_steps": 1}
        self.follow("read-only", self.dllm.stream([question()], logprobs=2, **parameters))

    @task(1)
    def hang_up(self) -> None:
        parameters = self.parameters | {"max_tokens": 512, "ignore_eos": True}
        self.follow("hang-up", self.dllm.stream([question()], **parameters), blocks=1)

    def follow(self, name: str, stream: Generator[Completion], blocks: int | None = None) -> str:
        started = last = time.perf_counter()
        text = ""
        tokens = 0
        failure = None
        try:
            for block, chunk in enumerate(stream, 1):
                figure = FIRST_TOKEN if block == 1 else "time between blocks"
                self.note_figure(figure, 1000 * (time.perf_counter() - last))
                text += chunk.text
                tokens += len(chunk.token_ids)
                last = time.perf_counter()
                if block == blocks:
                    break
            self.note_figure("tokens/s", tokens / (last - started))
        except DllmError as error:
            failure = error
        finally:
            stream.close()
        self.record(self.transport, name, 1000 * (time.perf_counter() - started), failure)
        return text


class GrpcUser(Streamer):
    transport = "grpc"


class HttpStreamUser(Streamer):
    transport = "http"


class SyncUser(Caller):
    def on_start(self) -> None:
        super().on_start()
        key = key_from_environment()
        headers = {"x-api-key": key} if key else {}
        self.web = httpx.Client(base_url=self.host or "", headers=headers, timeout=600)

    def on_stop(self) -> None:
        self.web.close()

    @task
    def infer(self) -> None:
        values = {"messages": [question()], "sampling_parameters": self.parameters}
        inputs = [
            {"name": name, "datatype": "BYTES", "shape": [1], "data": [json.dumps(value)]}
            for name, value in values.items()
        ]
        started = time.perf_counter()
        failure = None
        try:
            self.web.post("/v2/models/dllm_sync/infer", json={"inputs": inputs}).raise_for_status()
        except httpx.HTTPError as error:
            failure = error
        self.record("sync", "infer", 1000 * (time.perf_counter() - started), failure)
