"""Which family of kernels a device gets."""

import os
import shutil
import sysconfig
from ctypes import CDLL
from pathlib import Path

import torch

from dllm_backend.errors import StartupError
from dllm_backend.kernels.c import library

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
C_TYPES = torch.float32, torch.bfloat16


def uses_triton(device: torch.device) -> bool:
    """In Triton's interpreter a CPU takes the CUDA path too, slowly, so that it can be tested."""
    return device.type != "cpu" or IS_INTERPRETED


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def c_kernels(like: torch.Tensor) -> CDLL | None:
    is_plain = like.is_cpu and like.dtype in C_TYPES and not IS_INTERPRETED
    return library.build() if is_plain else None


def require_toolchain() -> None:
    """Triton builds a small C module at its first launch, and fails obscurely if it can't."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise StartupError("the CUDA kernels need a C compiler and Python's headers (python3-dev)")
