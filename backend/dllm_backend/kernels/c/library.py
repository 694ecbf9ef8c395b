"""Compiles the C kernels for this CPU. It takes a few seconds, so the result is kept."""

import ctypes
import hashlib
import logging
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from dllm_backend.kernels.c import builds

logger = logging.getLogger(__name__)

# gcc, because its OpenMP runtime is torch's, and so both use the same threads.
COMMAND = ["gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
COMMAND += ["-fno-math-errno", "-fno-trapping-math"]  # these change no result, unlike -ffast-math
SOURCES = Path(__file__).parent
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
SIGNATURES = {
    "amx_bfloat16_matmul": "ppppiiii",
    "amx_int8_matmul": "pppppiiif",
    "attend": "ppipippiiiiif",
    "exact_matmul": "ppppiiiii",
    "int4_matmul": "ppppppiii",
    "narrow_matmul": "ppppppiiiiiiii",
    "int8_matmul": "pppppiiif",
    "rms_norm": "pppiiif",
    "rotate": "pipppiiiiif",
    "sample": "ppppppppiii",
    "silu_gated": "ppiii",
}


@cache
def build() -> ctypes.CDLL | None:
    """None where that fails. Callers then use torch's operators."""
    try:
        library = _load()
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        logger.warning("passes will be slower, because gcc can't build the CPU kernels: %s", cause)
        return None
    for name, signature in SIGNATURES.items():
        if function := getattr(library, name, None):  # not every processor has them all
            function.argtypes, function.restype = [TYPES[letter] for letter in signature], None
    return library


@cache
def has_amx(library: ctypes.CDLL) -> bool:
    """Whether the processor has Intel's matrix unit, and this process may now use it."""
    return bool(library.enable_amx())


@cache
def constant(library: ctypes.CDLL, name: str) -> int:
    """One that the C code defines as dllm_NAME."""
    return ctypes.c_int64.in_dll(library, f"dllm_{name}").value


def _load() -> ctypes.CDLL:
    sources = {file.name: file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))}
    # Machines may share a cache, so the name covers gcc's version and what it takes this CPU to be.
    recipe = repr((_gcc("-###", "-E", "-"), sources))
    name = f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:32]}"
    with tempfile.TemporaryDirectory(prefix="dllm_kernels_") as folder:
        output = Path(folder, "kernels.so")
        if kept := builds.read(name):
            output.write_bytes(kept)
        else:
            for file, text in sources.items():  # as they were named, even if they have been edited
                Path(folder, file).write_bytes(text)
            _gcc(*sorted(Path(folder).glob("*.c")), "-lm", "-o", output)
            builds.write(name, output.read_bytes())
        return ctypes.CDLL(str(output))


def _gcc(*arguments: str | Path) -> str:
    return subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, text=True).stderr
