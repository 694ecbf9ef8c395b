"""Random numbers that are a function of a key, so that nothing else in a batch can change them."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

Keys = TypeVar("Keys", Tensor, NDArray[np.int32])
# (sample keys [n, 1], positions [n, width], steps [n, 1]) -> int32 [n, width], a key for each slot
KeyKernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def scramble(x: Keys) -> Keys:
    """A bijection on int32 in which every input bit reaches every output bit (lowbias32)."""
    x = x ^ ((x >> 16) & 0xFFFF)
    x *= 0x7FEB352D
    x ^= (x >> 15) & 0x1FFFF
    x *= 0x846CA68B - (1 << 32)
    x ^= (x >> 16) & 0xFFFF
    return x


class NoiseKeys(Operation[KeyKernel]):
    kind = "noise"
    is_in_forward_pass = False

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels, "keys")

    def __call__(self, sample_keys: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
        return self._kernels[0](sample_keys, positions, steps)

    def candidates(self, max_rows: int) -> list[Candidate[KeyKernel]]:
        kernels: dict[str, KeyKernel] = {} if self.target.is_gpu else {"numpy": numpy_noise_keys}
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import sampling as in_triton

            kernels["Triton"] = in_triton.noise_keys
        kernels[PLAIN] = plain_noise_keys
        return [Candidate.of(*pair) for pair in kernels.items()]

    def trials(self, max_rows: int) -> list[Trial[KeyKernel]]:
        numbers = (self.noise(3, 132, dtype=torch.float32) * 2**28).long()
        inputs = numbers[:, :1], numbers[:, 2:].abs(), numbers[:, 1:2].abs()
        return [Trial(lambda kernel: [kernel(*inputs)], lambda: [plain_noise_keys(*inputs)])]


def plain_noise_keys(sample_keys: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
    return scramble(scramble((sample_keys + positions).int()) + steps.int())


def numpy_noise_keys(sample_keys: Tensor, positions: Tensor, steps: Tensor) -> Tensor:
    """On so few numbers, numpy's operators have less overhead than torch's."""
    by_position = scramble((sample_keys.numpy() + positions.numpy()).astype(np.int32))
    return torch.from_numpy(scramble(by_position + steps.numpy().astype(np.int32)))


def gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    """int32 [rows] -> float32 [rows, vocab]. The fused samplers draw these same numbers."""
    tokens = scramble(torch.arange(vocab_size, dtype=torch.int32, device=keys.device))
    bits = scramble(keys[:, None] ^ tokens).bitwise_and_(0x7FFFFFFF)
    # Small uniforms make the large draws, and it is near 0 that float32 is finest.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def random_tokens(keys: Tensor, vocab_size: int) -> Tensor:
    """int32 keys -> uniform tokens, unrelated to the Gumbel noise of the same keys."""
    return (scramble(~keys) & 0x7FFFFFFF).long() % vocab_size
