"""A mixture of experts, less its router: each family brings its own."""

from collections.abc import Iterator
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.experts import make_grouped_matmul
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.routing import Routing
from dllm_backend.kernels.rowwise import SiluGate
from dllm_backend.models.layers import Activation, gated
from dllm_backend.models.weights import Weights


class Experts:
    def __init__(
        self,
        weights: Weights,
        name: str,
        count: int,
        top_k: int,
        hidden: int,
        size: int,
        activation: Activation = F.silu,
    ) -> None:
        def matrices(part: str, *shape: int) -> Iterator[Matrix]:
            """Checkpoints store a matrix an expert, or all of them as one tensor."""
            if weights.has(f"{name}.{part}"):
                return iter(weights.read(f"{name}.{part}", count, *shape).unbind())
            return (weights.matrix(f"{name}.{i}.{part}.weight", *shape) for i in range(count))

        if weights.has(f"{name}.gate_up_proj"):
            gate_up = [matrices("gate_up_proj", 2 * size, hidden)]
        else:
            gate_up = [matrices("gate_proj", size, hidden), matrices("up_proj", size, hidden)]
        kernels = weights.kernels
        self._gate_up = make_grouped_matmul(kernels, zip(*gate_up, strict=True), top_k)
        self._down = make_grouped_matmul(kernels, zip(matrices("down_proj", hidden, size)), top_k)
        self._routing = Routing(kernels, count, top_k, hidden)
        self._gate: Activation = (
            SiluGate(kernels, size)
            if activation is F.silu
            else partial(gated, activation=activation)
        )

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x: [rows, hidden]; chosen and their float32 shares: [rows, k]."""
        counts, sources, places = self._routing.route(chosen)
        inner = self._gate(self._gate_up(x.index_select(0, sources), counts))
        return self._routing.mix(self._down(inner, counts), places, shares)
