"""Single operations, with no model around them."""

import torch

from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Target


def target(device="cpu", dtype=torch.float32, quantization="none", rows=4096):
    return Target(torch.device(device), dtype, quantization, rows, may_copy_weights=True)


class Unchecked(Kernels):
    """Gives each operation its defaults, and keeps its other candidates at hand."""

    def __init__(self, *arguments, **options):
        super().__init__(target(*arguments, **options), "untuned")

    def kernels_for(self, operation):
        operation.listed = {rows: operation.candidates(rows) for rows in operation.row_classes}
        return [candidates[0].build() for candidates in operation.listed.values()]


def built(operation, rows=1):
    """Every candidate that could serve this many rows, by name."""
    listed = next(own for bound, own in operation.listed.items() if rows <= bound)
    return {candidate.name: candidate.build() for candidate in listed}
