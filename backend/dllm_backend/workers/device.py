"""Chooses the device and the type to compute in, and says why a GPU that is here can't be used."""

import logging
import os
import re
from pathlib import Path

import torch

from dllm_backend.errors import StartupError
from dllm_backend.kernels.target import Precision
from dllm_backend.settings import Settings

logger = logging.getLogger(__name__)

ROOT = Path("/")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"
MIN_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
INSTALLING = "https://pytorch.org/get-started/locally/ has the command"


def choose_precision(settings: Settings) -> Precision:
    device = _choose_device(settings.device)
    if settings.gpu_memory_utilization and device.type == "cpu":
        logger.warning("gpu_memory_utilization does not apply to a CPU; use max_total_tokens")
    return precision_on(device, settings)


def precision_on(device: torch.device, settings: Settings) -> Precision:
    automatic = "float32" if device.type == "cpu" else "bfloat16"
    dtype = getattr(torch, automatic if settings.dtype == "auto" else settings.dtype)
    return Precision(device, dtype, settings.quantization)


def _choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    problem = _unsupported_card(index) if index < count else None if count else _unusable_card()
    if index < count and not problem:
        return torch.device("cuda", index)
    if name != "auto":
        raise StartupError(
            f"setting device is {name!r}, but {problem or f'torch finds {count} CUDA devices'}"
        )
    if problem:
        logger.warning("serving on the CPU, because %s. Set device to cpu if you meant to", problem)
    return torch.device("cpu")


def _unsupported_card(index: int) -> str | None:
    """torch counts a card as available even if it was built without kernels for it."""
    major, minor = torch.cuda.get_device_capability(index)
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list() if "_" in name]
    if not built or 10 * major + minor >= min(built):
        return None
    return (
        f"this build of torch has no kernels for {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}): install one for CUDA 12.6; {INSTALLING}"
    )


def _unusable_card() -> str | None:
    """The cause and its remedy, if the machine has an NVIDIA card though torch finds none."""
    driver = _driver_version()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (driver or _has_nvidia_card()):
        return None
    here = "this machine has an NVIDIA card, but"
    if not torch.version.cuda:
        return (
            f"{here} torch {torch.__version__} is built without CUDA: "
            f"install a CUDA build; {INSTALLING}"
        )
    needed = MIN_DRIVERS.get(int(torch.version.cuda.split(".")[0]), max(MIN_DRIVERS.values()))
    if not driver:
        return f"{here} no driver is loaded: install NVIDIA's driver, {needed} or later"
    if int(driver.split(".")[0]) < needed:
        return (
            f"{here} its driver is {driver}, and torch's CUDA {torch.version.cuda} needs {needed} "
            f"or later: update the driver, or install torch for an older CUDA; {INSTALLING}"
        )
    return (
        f"{here} this process can't open it: see that nvidia-smi works, that CUDA_VISIBLE_DEVICES "
        "names a card, and that a container was started with --gpus"
    )


def _driver_version() -> str | None:
    file = ROOT / "proc/driver/nvidia/version"
    found = re.search(r"\b\d{3,}\.[\d.]+", file.read_text("utf-8")) if file.is_file() else None
    return found[0] if found else None


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text("ascii").startswith(NVIDIA_VENDOR)
        and vendor.with_name("class").read_text("ascii").startswith(DISPLAY_CLASS)
        for vendor in ROOT.glob("sys/bus/pci/devices/*/vendor")
    )
