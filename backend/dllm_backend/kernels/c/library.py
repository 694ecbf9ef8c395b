"""Compiles the C kernels for this CPU, once a process. It takes a few seconds."""

import ctypes
import logging
import subprocess
import tempfile
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)

# gcc, because its OpenMP runtime is torch's, and so both use the same threads.
COMMAND = ["gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
COMMAND += ["-fno-math-errno", "-fno-trapping-math"]  # these change no result, unlike -ffast-math
NARROW = ("int4", "narrow")  # these take a further second, which most models need not wait
TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}
SIGNATURES = {
    "amx_bfloat16_matmul": "ppppiiii",
    "amx_int8_matmul": "pppppiiif",
    "attend": "ppipippiiiif",
    "bfloat16_matmul": "ppppiiii",
    "int4_matmul": "ppppppiii",
    "narrow_matmul": "ppppppiiiiiiii",
    "int8_matmul": "pppppiiif",
    "rms_norm": "pppiif",
    "rotate": "pipppiiiif",
    "sample": "ppppppppiii",
    "silu_gated": "ppii",
}


@cache
def build(*, with_narrow: bool = False) -> ctypes.CDLL | None:
    """None where that fails. Callers then use torch's operators."""
    left_out = () if with_narrow else NARROW
    sources = sorted(f for f in Path(__file__).parent.glob("*.c") if f.stem not in left_out)
    try:
        with tempfile.TemporaryDirectory(prefix="dllm_kernels_") as folder:
            output = f"{folder}/kernels.so"
            subprocess.run(
                [*COMMAND, *sources, "-lm", "-o", output],
                check=True,
                capture_output=True,
                text=True,
            )
            library = ctypes.CDLL(output)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        logger.warning("passes will be slower, because gcc can't build the CPU kernels: %s", cause)
        return None
    for name, signature in SIGNATURES.items():
        if function := getattr(library, name, None):  # not all are in every build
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
