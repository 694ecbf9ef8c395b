"""One matrix times a few rows or many: our narrow kernel beside torch's own, and bfloat16."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.linear import Precision, make_linear
from dllm_backend.kernels.linear.quantized import QuantizedWeight
from dllm_backend.kernels.linear.rounding import quantize

Product = Callable[[Tensor], Tensor]
ROWS = 4, 16, 64, 256, 2048


def print_products(outputs: int, inputs: int, device: str) -> None:
    """Each with its error against the widened weights, which would show a wrong packing."""
    weight = torch.randn(outputs, inputs, device=device).bfloat16()
    int4, fp8 = quantize(weight, "int4"), quantize(weight, "fp8")
    ours = partial(make_linear, bias=None, precision=Precision(weight.device, weight.dtype))
    products: dict[str, tuple[Product, Tensor]] = {
        "bfloat16": (ours(weight), weight.float()),
        "our int4": (ours(int4), int4.widen()),
        "torch's int4": (_torchs_int4(int4), int4.widen()),
        "our fp8": (ours(fp8), fp8.widen()),
    }
    if weight.is_cpu or torch.cuda.get_device_capability() >= (8, 9):
        products["torch's fp8"] = partial(_torchs_fp8, fp8), fp8.widen()
    print(f"A [{outputs}, {inputs}] matrix, in us at {', '.join(map(str, ROWS))} rows")
    batches = [torch.randn(rows, inputs, device=device).bfloat16() for rows in ROWS]
    for name, (multiply, widened) in products.items():
        expected = F.linear(batches[0].float(), widened)
        error = (multiply(batches[0]) - expected).norm() / expected.norm()
        times = " ".join(f"{_microseconds(multiply, x):8.1f}" for x in batches)
        print(f"{times}  {name}, error {error:.1%}")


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


def _torchs_fp8(weight: QuantizedWeight, x: Tensor) -> Tensor:
    """It needs FP8 inputs too, so their rounding is part of its time and its error."""
    steps = x.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    left, right = (x / steps).to(torch.float8_e4m3fn), weight.codes.view(torch.float8_e4m3fn).T
    return torch._scaled_mm(left, right, steps, weight.scales.view(1, -1), out_dtype=x.dtype)


def _microseconds(multiply: Product, x: Tensor) -> float:
    if x.is_cpu:
        return 1e6 * timeit.timeit(partial(multiply, x), number=1)
    from triton.testing import do_bench  # it empties the L2 cache first, as a pass would

    return 1000 * float(do_bench(partial(multiply, x), return_mode="median"))
