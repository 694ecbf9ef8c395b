"""Grouped products: each expert's matrix times the rows that were routed to it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dllm_backend.kernels.choice import uses_triton
from dllm_backend.kernels.linear import Precision, make_linear

# ([rows, in] sorted by expert, [experts] rows of each) -> [rows, out]
GroupedLinear = Callable[[Tensor, Tensor], Tensor]


def make_grouped_linear(weights: Iterable[Tensor], precision: Precision) -> GroupedLinear:
    """`weights` yields one [out, in] matrix an expert, in the checkpoint's own type."""
    if uses_triton(precision.device):
        from dllm_backend.kernels.triton.experts import grouped_product

        stacked = torch.stack([w.to(precision.device, precision.dtype) for w in weights])
        return lambda x, counts: grouped_product(x, stacked, counts)
    products = [make_linear(weight, None, precision) for weight in weights]

    def one_by_one(x: Tensor, counts: Tensor) -> Tensor:
        (busy,) = counts.nonzero(as_tuple=True)
        groups = zip(busy.tolist(), x.split(counts[busy].tolist()), strict=True)
        return torch.cat([products[expert](rows) for expert, rows in groups])

    return one_by_one
