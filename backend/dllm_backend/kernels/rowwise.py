"""The work between a layer's matmuls: norms and gating."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.cpu import calls as in_c
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

RowKernel = Callable[[Tensor], Tensor]
Activation = Literal["silu", "gelu"]  # GELU in its form with tanh


class RmsNorm(Operation[RowKernel]):
    kind = "norm"

    def __init__(self, kernels: Kernels, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = weight, eps
        super().__init__(kernels, str(len(weight)))

    def __call__(self, x: Tensor) -> Tensor:
        """x: [rows, size]."""
        return self._kernels[0](x)

    def candidates(self, max_rows: int) -> list[Candidate[RowKernel]]:
        kernels: dict[str, Callable[[Tensor, float, Tensor], Tensor]] = {}
        if c := self.target.c_for_activations:
            kernels["C"] = partial(in_c.rms_norm, c)
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import rowwise as in_triton

            kernels["Triton"] = in_triton.normalize
        kernels[PLAIN] = plain_rms_norm
        return [
            Candidate.of(name, partial(f, self.weight, self.eps)) for name, f in kernels.items()
        ]

    def trials(self, max_rows: int) -> list[Trial[RowKernel]]:
        inputs = (self.noise(rows, len(self.weight)) for rows in self.trial_rows(max_rows))
        return [_trial(x, self.reference) for x in inputs]

    def reference(self, x: Tensor) -> Tensor:
        return plain_rms_norm(self.weight.float(), self.eps, x)


class Gate(Operation[RowKernel]):
    kind = "gating"

    def __init__(self, kernels: Kernels, size: int, activation: Activation = "silu") -> None:
        self._size, self.activation = size, activation
        super().__init__(kernels, f"{size}, {activation}")

    def __call__(self, gate_and_up: Tensor) -> Tensor:
        """[rows, 2 * size] -> [rows, size]."""
        return self._kernels[0](gate_and_up)

    def candidates(self, max_rows: int) -> list[Candidate[RowKernel]]:
        kernels: dict[str, Callable[[str, Tensor], Tensor]] = {}
        if c := self.target.c_for_activations:
            kernels["C"] = partial(in_c.gated, c)
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import rowwise as in_triton

            kernels["Triton"] = in_triton.gate
        kernels[PLAIN] = plain_gated
        return [Candidate.of(name, partial(f, self.activation)) for name, f in kernels.items()]

    def trials(self, max_rows: int) -> list[Trial[RowKernel]]:
        inputs = (self.noise(rows, 2 * self._size) for rows in self.trial_rows(max_rows))
        return [_trial(x, self.reference) for x in inputs]

    def reference(self, gate_and_up: Tensor) -> Tensor:
        return plain_gated(self.activation, gate_and_up)


def plain_rms_norm(weight: Tensor, eps: float, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[1:], weight, eps)


def plain_gated(activation: str, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return (F.gelu(gate, approximate="tanh") if activation == "gelu" else F.silu(gate)).mul_(up)


def _trial(x: Tensor, reference: RowKernel) -> Trial[RowKernel]:
    return Trial(lambda kernel: [kernel(x)], lambda: [reference(x.float())])
