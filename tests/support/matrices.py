"""Random quantized matrices that use every code, for the kernels' tests."""

import torch

from dllm_backend.kernels.linear.quantized import FP4, FP8, INT4, INT8, QuantizedWeight, whole_row

# The code, the group (0 for a row), whether there are zero points, and the scales' type.
LAYOUTS = {
    "int4": (INT4, 32, False, torch.bfloat16),
    "int4 with zeros": (INT4, 24, True, torch.float32),
    "int8 with zeros": (INT8, 128, True, torch.bfloat16),
    "int8 by row": (INT8, 0, False, torch.float32),
    "fp8 by block": (FP8, 128, False, torch.float32),
    "fp8 by row": (FP8, 0, False, torch.bfloat16),
    "mxfp4": (FP4, 32, False, torch.bfloat16),
    "fp4": (FP4, 16, False, torch.float8_e4m3fn),
}


def random_weight(layout, outputs, inputs, seed=0):
    code, group, has_zeros, scale_type = LAYOUTS[layout]
    generator, group = torch.Generator().manual_seed(seed), group or whole_row(inputs)
    grid = outputs, -(-inputs // group)

    def integers(end, *shape):
        return torch.randint(end, shape, generator=generator, dtype=torch.uint8)

    codes = integers(256, outputs, -(-inputs * code.bits // 8))
    if code == FP8:
        codes[codes % 128 == 127] = 0  # NaN
    scales = torch.randn(grid, generator=generator) / code.middle / inputs**0.5
    zeros = integers(1 << code.bits, *grid) if has_zeros else None
    row_scales = torch.rand(outputs, generator=generator) + 0.5
    scales = scales.to(scale_type)
    scales = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    return QuantizedWeight(code, inputs, group, codes, scales, row_scales, zeros)
