"""Compiles the C kernels for this CPU. It takes a few seconds, so the result is kept."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from dllm_backend.kernels import cache

# gcc, because its OpenMP runtime is torch's, and so both use the same threads.
COMMAND = ["gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
COMMAND += ["-fno-math-errno", "-fno-trapping-math"]  # these change no result, unlike -ffast-math
SOURCES = Path(__file__).parent
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
MATMULS = "amx_bfloat16", "amx_int8", "dequantizing", "exact", "int4", "int8"
SIGNATURES = {
    **{f"{name}_matmul": "ppppii" for name in MATMULS},
    "add_low_rank": "pppppppiiiii",
    "attend": "ppipippiiiiif",
    "experts": "ppppppi",
    "experts_scratch_bytes": "pi",
    "fault_in": "pi",
    "gated": "ppiiii",
    "interleave": "pppiii",
    "round_to_int4": "pppii",
    "round_to_int8": "pppiii",
    "rms_norm": "pppiiif",
    "rotate": "pipppiiiiif",
    "sample": "pppppppppiii",
    "softcap": "pif",
    "temper": "pppppppii",
}


class PackedMatrix(ctypes.Structure):
    """matrix.h's Matrix."""

    _fields_ = [
        ("multiply", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "kind")),
        *((name, ctypes.c_void_p) for name in ("values", "scales", "zeros", "row_scales")),
        *((name, ctypes.c_int64) for name in ("words", "group", "bits", "mantissa_bits")),
        ("scale_bytes", ctypes.c_int64),
    ]


class BuildError(Exception):
    """The message is gcc's, or says that there is none."""


@functools.cache
def build() -> ctypes.CDLL:
    try:
        library = _load()
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(getattr(error, "stderr", error)) from None
    for name, signature in SIGNATURES.items():
        if function := getattr(library, name, None):  # not every processor has them all
            function.argtypes = [TYPES[letter] for letter in signature]
            function.restype = ctypes.c_int64 if name.endswith("_bytes") else None
    return library


@functools.cache
def has_amx(library: ctypes.CDLL) -> bool:
    """Whether the processor has Intel's matrix unit, and this process may now use it."""
    return bool(library.enable_amx())


@functools.cache
def constant(library: ctypes.CDLL, name: str) -> int:
    """Reads the constant that the C code defines as dllm_NAME."""
    return ctypes.c_int64.in_dll(library, f"dllm_{name}").value


def _load() -> ctypes.CDLL:
    sources = {file.name: file.read_bytes() for file in sorted(SOURCES.glob("*.[ch]"))}
    # Machines may share a cache, so the name covers gcc's version and what it takes this CPU to be.
    name = cache.name_for("kernels", _gcc("-###", "-E", "-"), sources)
    with tempfile.TemporaryDirectory(prefix="dllm_kernels_") as folder:
        output = Path(folder, "kernels.so")
        if kept := cache.read(name):
            output.write_bytes(kept)
        else:
            for file, text in sources.items():  # the bytes that were hashed, even if edited since
                Path(folder, file).write_bytes(text)
            _gcc(*sorted(Path(folder).glob("*.c")), "-lm", "-o", output)
            cache.write(name, output.read_bytes())
        return ctypes.CDLL(str(output))


def _gcc(*arguments: str | Path) -> str:
    return subprocess.run([*COMMAND, *arguments], check=True, capture_output=True, text=True).stderr
