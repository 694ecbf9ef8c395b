"""What this machine's memory and multipliers can do at most, on all of its cores."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from dllm_backend.kernels.c import library

TURNS, SUMS = 50_000_000, 12
# Independent sums that never leave the registers.
SOURCE = f"""
#include "common.h"
double multiply(float x) {{
    double operations = 0;
#pragma omp parallel reduction(+ : operations)
    {{
        Lanes sums[{SUMS}];
        EACH(j, {SUMS}) sums[j] = (Lanes){{0}} + x * j;
        EACH(i, {TURNS}) EACH(j, {SUMS}) sums[j] = sums[j] * x + x;
        EACH(j, {SUMS}) operations += sums[j][0] >= 0 ? 2.0 * LANES * {TURNS} : 0;
    }}
    return operations;
}}
"""


class Limits:
    def __init__(self) -> None:
        self._memory = torch.ones(1 << 28)
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "peak.c")).write_text(SOURCE, "utf-8")
            include = f"-I{Path(library.__file__).parent}"
            subprocess.run([*library.COMMAND, include, source, "-o", f"{source}.so"], check=True)
            self._multiply = ctypes.CDLL(f"{source}.so").multiply
        self._multiply.argtypes, self._multiply.restype = [ctypes.c_float], ctypes.c_double

    def bytes_per_s(self) -> float:
        return _best_rate(lambda: self._memory.sum().numel() * self._memory.nbytes)

    def float32_operations_per_s(self) -> float:
        return _best_rate(lambda: float(self._multiply(0.5)))


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        rates.append(work() / (time.perf_counter() - started))
    return max(rates)
