"""Measures this machine's peak memory bandwidth and arithmetic rate, on all of its cores."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from dllm_backend.kernels.cpu import library

ITERATIONS = 50_000_000
SUMS = 12
STRETCHES = 8
# Independent sums that never leave the registers, and a read of several stretches side by side.
SOURCE = f"""
#include "common.h"
double multiply(float x) {{
    double operations = 0;
#pragma omp parallel reduction(+ : operations)
    {{
        Lanes sums[{SUMS}];
        EACH(j, {SUMS}) sums[j] = (Lanes){{0}} + x * j;
        EACH(i, {ITERATIONS}) EACH(j, {SUMS}) sums[j] = sums[j] * x + x;
        EACH(j, {SUMS}) operations += sums[j][0] >= 0 ? 2.0 * LANES * {ITERATIONS} : 0;
    }}
    return operations;
}}
float read_all(const Lanes *memory, i64 bytes) {{
    const i64 stretch = bytes / sizeof *memory / {STRETCHES};
    float total = 0;
#pragma omp parallel reduction(+ : total)
    {{
        Lanes sums[{STRETCHES}] = {{0}};
#pragma omp for
        for (i64 i = 0; i < stretch; i++) EACH(s, {STRETCHES}) sums[s] += memory[s * stretch + i];
        EACH(s, {STRETCHES}) EACH(lane, LANES) total += sums[s][lane];
    }}
    return total;
}}
"""


class Limits:
    def __init__(self) -> None:
        self._memory = torch.ones(1 << 28)
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "peak.c")).write_text(SOURCE, "utf-8")
            include = f"-I{Path(library.__file__).parent}"
            subprocess.run([*library.COMMAND, include, source, "-o", f"{source}.so"], check=True)
            built = ctypes.CDLL(f"{source}.so")
        self._multiply, self._read_all = built.multiply, built.read_all
        self._read_all.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        self._multiply.argtypes = [ctypes.c_float]
        self._multiply.restype = ctypes.c_double

    def bytes_per_s(self) -> float:
        """Some processors read one stretch faster, and some several."""
        memory = self._memory

        def in_stretches() -> int:
            self._read_all(memory.data_ptr(), memory.nbytes)
            return memory.nbytes

        return max(
            _best_rate(in_stretches), _best_rate(lambda: memory.sum().numel() * memory.nbytes)
        )

    def float32_operations_per_s(self) -> float:
        return _best_rate(lambda: float(self._multiply(0.5)))


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        rates.append(work() / (time.perf_counter() - started))
    return max(rates)
