"""Which family of kernels a device gets."""

import os

import torch


def uses_triton(device: torch.device) -> bool:
    """In Triton's interpreter a CPU takes the CUDA path too, slowly, so that it can be tested."""
    return device.type != "cpu" or os.environ.get("TRITON_INTERPRET") == "1"
