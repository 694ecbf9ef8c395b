"""Finds a tritonserver: the one on the PATH, else the one inside NVIDIA's PyTriton wheel."""

import importlib.metadata
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from dllm_backend.errors import StartupError
from dllm_backend.launch.reaper import SHARED_MEMORY

MIN_SHARED_BYTES = 4 << 20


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
    root, python = site / "pytriton/tritonserver", sysconfig.get_python_version()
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
    is_usable = os.access(SHARED_MEMORY, os.W_OK)
    if not is_usable or shutil.disk_usage(SHARED_MEMORY).free < MIN_SHARED_BYTES:
        raise StartupError(
            f"{SHARED_MEMORY} must be writable, with {MIN_SHARED_BYTES >> 20} MiB free: "
            "Triton talks to its models through it"
        )


def _prepend(environment: dict[str, str], name: str, *folders: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(name)]))
