"""Programmatic dependent launch: from Hopper on, a kernel can start before the one ahead has ended.

A small pass is a chain of kernels of a few microseconds each, so their starts are worth hiding.
Until `await_inputs`, a kernel writes nothing, and reads nothing that the pass's layers write.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import cuda

LINE_BYTES = tl.constexpr(128)  # of the L2 cache
PREFETCHES = tl.constexpr(256)  # at once, which is one for each thread at least


def capability(x: Tensor) -> tuple[int, int]:
    return torch.cuda.get_device_capability(x.device) if x.is_cuda else (0, 0)


def launch_options(x: Tensor) -> dict[str, bool]:
    is_chained = capability(x) >= (9, 0)
    return {"CHAINED": is_chained, "launch_pdl": is_chained}


@triton.jit
def start_next(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_launch_dependents()


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        cuda.gdc_wait()


@triton.jit
def prefetch(rows: tl.tensor, BYTES: tl.constexpr) -> None:
    """Asks for the first bytes at each of those addresses, for the L2 cache."""
    lines: tl.constexpr = PREFETCHES // rows.shape[0]
    for start in range(0, BYTES, lines * LINE_BYTES):
        byte = tl.minimum(start + tl.arange(0, lines) * LINE_BYTES, BYTES - 1)
        address = rows.to(tl.pointer_type(tl.uint8))[:, None] + byte[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, is_pure=False, pack=1
        )
