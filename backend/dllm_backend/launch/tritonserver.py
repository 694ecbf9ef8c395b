"""Finds a tritonserver, runs it, and leaves nothing of it behind.

It is the one on the PATH, or else the one inside NVIDIA's PyTriton wheel.
"""

import ctypes
import importlib.metadata
import os
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from dllm_backend.control import FOLDER_VARIABLE
from dllm_backend.errors import StartupError
from dllm_backend.launch import reaper

MIN_SHARED_BYTES = 4 << 20

PR_SET_PDEATHSIG = 1
# The wheel's server copies an HTTP body onto its stack, and crashes if it does not fit.
WHEEL_STACK_BYTES = 1 << 30


@dataclass(frozen=True)
class Tritonserver:
    command: list[str]
    environment: dict[str, str]
    from_wheel: bool


def find_tritonserver(scratch: Path) -> Tritonserver:
    """`scratch` is a folder that must last as long as the server runs."""
    environment = dict(os.environ)
    # The stub ignores PYTHONPATH: it takes its packages from the first python3 on the PATH.
    _prepend(environment, "PATH", Path(sys.executable).parent)
    _check_the_machine(environment["PATH"])
    if binary := shutil.which("tritonserver"):
        return Tritonserver([binary], environment, from_wheel=False)

    try:
        site = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("")))
    except importlib.metadata.PackageNotFoundError:
        raise StartupError(
            "there is no tritonserver on the PATH, and the nvidia-pytriton package is not installed"
        ) from None
    if int(importlib.metadata.version("numpy").split(".")[0]) >= 2:
        raise StartupError("the tritonserver in nvidia-pytriton needs numpy<2")
    root = site / "pytriton/tritonserver"
    python = sysconfig.get_python_version()
    stub = root / "python_backend_stubs" / python / "triton_python_backend_stub"
    if not stub.exists():
        raise StartupError(f"the tritonserver in nvidia-pytriton does not support Python {python}")
    backend = scratch / "backends/python"
    backend.mkdir(parents=True)
    for file in [stub, *filter(Path.is_file, (root / "backends/python").iterdir())]:
        (backend / file.name).symlink_to(file)
    # Without the interpreter's own folder, the stub may load the system's libpython.
    libraries = (Path(sysconfig.get_config_var("LIBDIR")), site / "nvidia_pytriton.libs")
    _prepend(environment, "LD_LIBRARY_PATH", *libraries)
    command = [str(root / "bin/tritonserver"), f"--backend-directory={backend.parent}"]
    return Tritonserver(command, environment, from_wheel=True)


def _check_the_machine(path: str) -> None:
    """Without these, tritonserver waits for its Python stub for ever, or dies of a bus error."""
    for program in ("bash", "python3"):
        if not shutil.which(program, path=path):
            raise StartupError(f"Triton needs {program} to start its models, and the PATH has none")
    is_usable = os.access(reaper.SHARED_MEMORY, os.W_OK)
    if not is_usable or shutil.disk_usage(reaper.SHARED_MEMORY).free < MIN_SHARED_BYTES:
        raise StartupError(
            f"{reaper.SHARED_MEMORY} must be writable, with {MIN_SHARED_BYTES >> 20} MiB free: "
            "Triton talks to its models through it"
        )


def _prepend(environment: dict[str, str], name: str, *folders: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))


class TritonProcess:
    def __init__(self, server: Tritonserver, arguments: list[str], scratch: Path) -> None:
        self._scratch = scratch
        log = scratch / "tritonserver.log"
        log.touch()
        self._log = log.open(encoding="utf-8", errors="replace")
        libc = ctypes.CDLL(None)
        watch = [sys.executable, "-I", "-S", reaper.__file__, str(scratch)]
        self._reaper = subprocess.Popen(watch, stdin=subprocess.PIPE, start_new_session=True)
        assert self._reaper.stdin
        to_reaper = self._reaper.stdin.fileno()
        prefix = reaper.shared_memory_prefix(scratch)

        def prepare_child() -> None:
            os.write(to_reaper, b"%d" % os.getpid())
            libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM)  # in case the reaper dies with us
            if server.from_wheel:
                _, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
                size = WHEEL_STACK_BYTES if hard_limit < 0 else min(hard_limit, WHEEL_STACK_BYTES)
                resource.setrlimit(resource.RLIMIT_STACK, (size, hard_limit))

        ours = f"--backend-config=python,shm-region-prefix-name={prefix}", f"--log-file={log}"
        self._process = subprocess.Popen(
            [*server.command, *ours, *arguments],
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
