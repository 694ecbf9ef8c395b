"""A running tritonserver, and the duty to leave nothing of it behind."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from dllm_backend.control import FOLDER_VARIABLE
from dllm_backend.launch import reaper
from dllm_backend.launch.tritonserver import Tritonserver

PR_SET_PDEATHSIG = 1
# The wheel's server copies an HTTP body onto its stack, and crashes if it does not fit.
WHEEL_STACK_BYTES = 1 << 30


class TritonProcess:
    def __init__(self, server: Tritonserver, arguments: list[str], scratch: Path) -> None:
        self._scratch = scratch
        log = scratch / "tritonserver.log"
        log.touch()
        self._log = log.open(encoding="utf-8", errors="replace")
        libc = ctypes.CDLL(None)
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, scratch],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._reaper.stdin
        to_reaper, prefix = self._reaper.stdin.fileno(), reaper.shared_memory_prefix(scratch)

        def prepare_child() -> None:
            os.write(to_reaper, b"%d" % os.getpid())
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # in case the reaper dies with us
            if server.from_wheel:
                _, most = resource.getrlimit(resource.RLIMIT_STACK)
                size = WHEEL_STACK_BYTES if most < 0 else min(most, WHEEL_STACK_BYTES)
                resource.setrlimit(resource.RLIMIT_STACK, (size, most))

        self._process = subprocess.Popen(
            [
                *server.command,
                f"--backend-config=python,shm-region-prefix-name={prefix}",
                f"--log-file={log}",
                *arguments,
            ],
            env=server.environment | {FOLDER_VARIABLE: str(scratch)},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,  # Ctrl-C reaches us alone, and the stubs share one group
            preexec_fn=prepare_child,
        )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def read_log(self) -> str:
        """What is new since the last call."""
        return self._log.read()

    def terminate(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        reaper.kill_group(self._process.pid)
        self._process.wait()
        reaper.remove_shared_memory(self._scratch)
        self._reaper.kill()
        self._reaper.communicate()
        self._log.close()
