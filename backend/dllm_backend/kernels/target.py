"""What kernels are chosen for: a device, a precision, and the compilers that work there."""

import importlib
import os
import shutil
import sysconfig
from ctypes import CDLL
from dataclasses import dataclass
from pathlib import Path

import torch

from dllm_backend.kernels.collectives import ALONE, Ranks
from dllm_backend.kernels.cpu import library

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
AMPERE, ADA = (8, 0), (8, 9)


@dataclass(frozen=True, slots=True)
class Precision:
    device: torch.device
    dtype: torch.dtype
    quantization: str = "none"  # what 16-bit matrices are rounded to


@dataclass(frozen=True, slots=True)
class Target(Precision):
    max_rows: int = 4096  # of a pass
    page_size: int = 16  # of the KV pool
    may_copy_weights: bool = False  # there is room to hold them twice, for a second kernel
    ranks: Ranks = ALONE
    c: CDLL | None = None  # the C kernels
    has_triton: bool = False

    @property
    def is_gpu(self) -> bool:
        return is_gpu(self.device)

    @property
    def capability(self) -> tuple[int, int]:
        return capability(self.device)

    @property
    def c_for_activations(self) -> CDLL | None:
        """The C kernels can't read float16."""
        return self.c if self.dtype in (torch.float32, torch.bfloat16) else None


class NoCompiler(Exception):
    """Our kernels can't be built here. The message has the cause and the remedy."""


def is_gpu(device: torch.device) -> bool:
    """In Triton's interpreter a CPU takes the CUDA path too, slowly, so that it can be tested."""
    return device.type != "cpu" or IS_INTERPRETED


def capability(device: torch.device) -> tuple[int, int]:
    """A CPU that takes the CUDA path stands for the oldest card that our kernels run on."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else AMPERE


def build_c_kernels() -> CDLL:
    try:
        return library.build()
    except library.BuildError as error:
        raise NoCompiler(f"gcc can't build the CPU kernels: {error}") from None


def require_triton() -> None:
    """Triton builds a small C module at its first launch, and fails obscurely if it can't."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise NoCompiler("the CUDA kernels need a C compiler and Python's headers (python3-dev)")
    try:
        importlib.import_module("triton")
    except ImportError as error:
        raise NoCompiler(f"the CUDA kernels need the package triton: {error}") from None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
