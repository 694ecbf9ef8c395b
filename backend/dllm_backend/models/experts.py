"""A mixture of experts, less its router: each family brings its own."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from dllm_backend.kernels.experts import make_grouped_linear
from dllm_backend.kernels.linear.quantized import Matrix
from dllm_backend.kernels.routing import mix, route
from dllm_backend.models.layers import Activation, gated
from dllm_backend.models.weights import Weights


class Experts:
    def __init__(
        self,
        weights: Weights,
        name: str,
        count: int,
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
        self._gate_up = make_grouped_linear(zip(*gate_up, strict=True), weights.precision)
        self._down = make_grouped_linear(
            zip(matrices("down_proj", hidden, size)), weights.precision
        )
        self._count, self._activation = count, activation

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x: [rows, hidden]; chosen and their shares: [rows, k]."""
        counts, sources, places = route(chosen, self._count)
        inner = gated(self._gate_up(x.index_select(0, sources), counts), self._activation)
        return mix(self._down(inner, counts), places, shares)
