"""Watches a running tritonserver and its models, and drains them."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection

import httpx
import psutil

from dllm_backend.control import Control, Controls
from dllm_backend.errors import StartupError
from dllm_backend.launch.endpoints import Addresses
from dllm_backend.launch.tritonserver import TritonProcess
from dllm_backend.settings import Settings

# After the last response, Triton waits for idle connections, which clients may keep for ever.
EXIT_PATIENCE_S = 4.0
WATCH_POLL_S = 0.25
# A model that sends no heartbeat for `stall_timeout`, clamped to this range, counts as stuck.
MIN_SILENCE_S, MAX_SILENCE_S = 5.0, 60.0


class Supervisor:
    def __init__(self, triton: TritonProcess, controls: Controls, signals: list[int]) -> None:
        self._triton = triton
        self._controls = controls
        self._signals = signals
        # By process id: its last heartbeat, and the seconds since that changed.
        self._beats: dict[int, tuple[int, float]] = {}

    def wait_until_ready(self, addresses: Addresses) -> bool:
        """False if a signal came first."""
        with _local_client() as http:
            while not self._signals:
                exit_code = self._triton.exit_code
                for cause in filter(None, [m.failed.text() for m in self._controls.models()]):
                    raise StartupError(cause)
                if exit_code is not None:
                    sys.stderr.write(self._triton.read_log())
                    raise StartupError(f"tritonserver exited with status {exit_code}; see above")
                if _is_ready(http, addresses):
                    return True
                time.sleep(0.05)
            # Triton may have taken requests since we last asked, and those must be drained.
            return _is_ready(http, addresses)

    def watch(self, addresses: Addresses, models: Collection[Settings]) -> None:
        delay_s, grace_s = longest(models, "shutdown_delay"), longest(models, "shutdown_grace")
        patience_s = min(max(longest(models, "stall_timeout"), MIN_SILENCE_S), MAX_SILENCE_S)
        while not (fault := self._fault(patience_s)) and not self._signals:
            sys.stderr.write(self._triton.read_log())
            time.sleep(WATCH_POLL_S)
        sys.stderr.write(self._triton.read_log())
        say(f"stopping; open requests have {grace_s:g} s to finish" if not fault else "stopping")
        if delay_s and not fault:
            self._fail_health_checks(addresses, delay_s)
            self._controls.drain.send()
        else:
            self._controls.drain.send()
            self._triton.terminate()
        if not fault:
            self._wait(lambda: all(m.drained.is_sent() for m in self._loaded()), grace_s + 1)
        self._wait(lambda: False, EXIT_PATIENCE_S)
        if fault:
            raise StartupError(fault)

    def _fail_health_checks(self, addresses: Addresses, seconds: float) -> None:
        """Gives a balancer time to turn away, since it can't send a gRPC request again.

        On SIGTERM Triton takes no new HTTP connections, but serves on until the last one closes.
        """
        with _local_client() as held:
            with contextlib.suppress(httpx.HTTPError):
                held.get(f"http://{addresses.local('http')}/v2/health/live")
            self._triton.terminate()
            self._wait(lambda: False, seconds)

    def _fault(self, patience_s: float) -> str | None:
        if (exit_code := self._triton.exit_code) is not None:
            return f"tritonserver exited with status {exit_code}"
        return next(filter(None, [self._models_fault(m, patience_s) for m in self._loaded()]), None)

    def _loaded(self) -> list[Control]:
        """Leaves out a model that failed to load after start-up, since its caller got the error."""
        return [model for model in self._controls.models() if model.heartbeat.is_sent()]

    def _models_fault(self, model: Control, patience_s: float) -> str | None:
        is_dead = _is_dead(model.pid)
        if not (beat := model.heartbeat.renewed_at()):
            return None  # it has just been unloaded
        if is_dead:
            return "the model's process has died"
        # Counted in polls, so that time in which we were suspended too does not count.
        last_beat, silence_s = self._beats.get(model.pid, (0, 0.0))
        silence_s = silence_s + WATCH_POLL_S if beat == last_beat else 0.0
        self._beats[model.pid] = beat, silence_s
        if silence_s > patience_s:
            return f"no response could be sent for {patience_s:g} s: Triton or the model is stuck"
        return model.failed.text()

    def _wait(self, until: Callable[[], bool], seconds: float) -> None:
        """Relays Triton's log meanwhile. Its exit, or a second signal, ends any wait."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and len(self._signals) < 2:
            over = self._triton.exit_code is not None or until()
            sys.stderr.write(self._triton.read_log())
            if over:
                return
            time.sleep(0.05)


def longest(models: Collection[Settings], name: str) -> float:
    """The server waits for the most patient of its models."""
    return float(max(getattr(settings, name) for settings in models))


def say(text: str) -> None:
    print(f"dllm-triton: {text}", file=sys.stderr, flush=True)


def _local_client() -> httpx.Client:
    """Triton's HTTP port has no TLS, so no time is spent on reading certificates."""
    return httpx.Client(trust_env=False, timeout=1, verify=False)


def _is_ready(http: httpx.Client, addresses: Addresses) -> bool:
    try:
        return http.get(f"http://{addresses.local('http')}/v2/health/ready").is_success
    except httpx.HTTPError:
        return False


def _is_dead(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
