"""Real servers on loopback, for tests to talk to."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from dllm_backend.launch.tritonserver import find_tritonserver
from load.server import free_ports, is_listening

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("dllm-triton")
# httpx's own timeout, 5 s, is too short for a busy machine. Each call makes a new connection.
WEB = httpx.Client(
    timeout=120,
    verify=False,
    limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
)
_stopping = []  # servers that were asked to stop, and that nobody has waited for


def dead_proxy():
    """Variables that name a proxy on a closed local port, for every host."""
    address = f"http://127.0.0.1:{free_ports(1)[0]}"
    return {"http_proxy": address, "https_proxy": address, "no_proxy": "", "NO_PROXY": ""}


def eventually(condition, seconds=10, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_cli(*arguments, **options):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def wait_for_stopped_servers():
    """Fails if one of them hangs."""
    with contextlib.ExitStack() as stack:
        while _stopping:
            stack.callback(_stopping.pop().wait)


class Server:
    """`dllm-triton serve`, or with `repository` a plain tritonserver."""

    def __init__(
        self,
        *arguments,
        repository=None,
        command=(COMMAND, "serve"),
        env=None,
        cwd=None,
        openai=False,
    ):
        endpoints = ["http", "grpc", "metrics"] + ["openai"] * openai
        self.ports = dict(zip(endpoints, free_ports(len(endpoints)), strict=True))
        self.openai = f"http://127.0.0.1:{self.ports.get('openai')}/v1"
        self.http = f"http://127.0.0.1:{self.ports['http']}"
        self.grpc = f"grpc://127.0.0.1:{self.ports['grpc']}"
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        environment = dict(os.environ)
        env = {"PYTHONPATH": f"{ROOT / 'tests'}{os.pathsep}{ROOT}"} | (env or {})  # for plugins
        if repository:
            triton = find_tritonserver(Path(self._scratch.name))
            command, environment = triton.command, triton.environment
            command += [f"--model-repository={repository}"]
            command += [f"--{endpoint}-address=127.0.0.1" for endpoint in self.ports]
        ports = [f"--{endpoint}-port={port}" for endpoint, port in self.ports.items()]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *ports, *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=environment | env,
                cwd=cwd,
            )

    def __enter__(self):
        try:
            eventually(lambda: self.process.poll() is not None or self._has_started(), 180, 0.1)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        """tritonserver idles for 3 s before it exits, which the next test need not wait for."""
        self._ask_to_stop()
        _stopping.append(self)

    def stop(self):
        self._ask_to_stop()
        return self.wait()

    def _ask_to_stop(self):
        self.process.send_signal(signal.SIGTERM)

    def wait(self):
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def is_ready(self):
        try:
            if "openai" in self.ports:
                return WEB.get(self.openai.replace("/v1", "/health")).is_success
            return WEB.get(f"{self.http}/v2/health/ready").is_success
        except httpx.HTTPError:
            return False

    def _has_started(self):
        """Triton opens its metrics port last, when it already says that it is ready."""
        return self.is_ready() and is_listening(self.ports["metrics"])

    def post(self, route="generate", model="dllm", **body):
        return WEB.post(f"{self.http}/v2/models/{model}/{route}", json=body)

    def infer(self, text):
        """Unlike /generate in Triton 2.51, this route gives each error its own status."""
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [text]}
        return self.post("infer", "dllm_sync", inputs=[tensor])

    def metrics(self):
        return WEB.get(f"http://127.0.0.1:{self.ports['metrics']}/metrics").text

    def metric(self, name, label=""):
        (value,) = re.findall(rf"^dllm_{name}{{.*{label}.*}} (\S+)$", self.metrics(), re.M)
        return float(value)

    def wait_until_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_tokens_in_use")
        time.sleep(0.3)  # the figures may be a quarter of a second old
        eventually(lambda: not any(map(self.metric, gauges)))
