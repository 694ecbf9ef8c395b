"""One matrix times a few rows or many: our layers beside torch's own kernels."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear import Precision, make_linear
from dllm_backend.kernels.linear.cuda import Fp8Linear
from dllm_backend.kernels.linear.quantized import QuantizedWeight
from dllm_backend.kernels.linear.rounding import quantize
from dllm_backend.workers.graphs import CudaRecorder

Product = Callable[[Tensor], Tensor]
ROWS = 4, 16, 64, 256, 2048
COPIES, REPLAYS = 12, 10  # the copies outgrow the L2 cache, as a model's layers do


def print_products(outputs: int, inputs: int, device: str) -> None:
    """Each with its error against the widened weights, which would show a wrong packing."""
    weight = torch.randn(outputs, inputs, device=device).bfloat16()
    int4, fp8 = quantize(weight, "int4"), quantize(weight, "fp8")
    ours = partial(make_linear, bias=None, precision=Precision(weight.device, weight.dtype))
    makers: dict[str, tuple[Callable[[], Product], Tensor]] = {
        "our bfloat16": (lambda: ours(weight.clone()), weight.float()),
        "torch's bfloat16": (lambda: partial(F.linear, weight=weight.clone()), weight.float()),
        "our int4": (lambda: ours(_copy(int4)), int4.widen()),
        "torch's int4": (lambda: _torchs_int4(int4), int4.widen()),
        "our fp8": (lambda: ours(_copy(fp8)), fp8.widen()),
    }
    if Fp8Linear.can_hold(fp8):  # rounding the inputs is part of its time, and of its error
        makers["torch's fp8"] = lambda: Fp8Linear(_copy(fp8), None), fp8.widen()
    print(f"A [{outputs}, {inputs}] matrix, in us at {', '.join(map(str, ROWS))} rows")
    batches = [torch.randn(rows, inputs, device=device).bfloat16() for rows in ROWS]
    for name, (make, widened) in makers.items():
        copies, expected = [make() for _ in range(COPIES)], F.linear(batches[0].float(), widened)
        error = (copies[0](batches[0]) - expected).norm() / expected.norm()
        times = " ".join(f"{_microseconds(copies, x):8.1f}" for x in batches)
        print(f"{times}  {name}, error {error:.1%}")


def _copy(weight: QuantizedWeight) -> QuantizedWeight:
    return replace(weight, codes=weight.codes.clone(), scales=weight.scales.clone())


def _torchs_int4(weight: QuantizedWeight) -> Product:
    scales = weight.scales.T.contiguous()
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], 2)
    first, second = weight.codes & 15, weight.codes >> 4
    if weight.codes.is_cpu:
        codes = torch.stack([first, second], 2).flatten(1).int()
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, weight.group, with_zeros)
    packed = torch._convert_weight_to_int4pack(first << 4 | second, 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, weight.group, with_zeros)


def _microseconds(copies: list[Product], x: Tensor) -> float:
    def work() -> list[Tensor]:
        return [multiply(x) for multiply in copies]

    replay = work if x.is_cpu else CudaRecorder().record(work)

    def replays() -> None:
        outputs = [replay() for _ in range(REPLAYS)]
        outputs[-1][-1][0, 0].item()  # which waits for the device

    return 1e6 * sorted(timeit.repeat(replays, number=1, repeat=3))[1] / REPLAYS / COPIES
