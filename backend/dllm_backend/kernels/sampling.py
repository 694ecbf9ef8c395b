"""The sampler: each row's token, that token's probability, and the softmax's denominator.

The C and Triton kernels do it in one call, with no sort and no tensor of noise. They find where
top-k and top-p cut off by narrowing a range of values. `plain_sample` says what they compute.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_backend.kernels.cpu import calls as in_c
from dllm_backend.kernels.operation import PLAIN, Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels

Keys = TypeVar("Keys", Tensor, NDArray[np.int32])
# (sample keys [n, 1], positions [n, width], steps [n, 1]) -> int32 [n, width], a key for each slot
KeyKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
SampleKernel = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]

MAX_SORTED_LOGITS = 1 << 22  # at a time, in the plain sampler
# Each is (temperature, top_p, top_k, min_p, sampled_confidence).
TRIAL_SAMPLING = [(0, 1, 0, 0, 0), (1, 1, 0, 0, 1), (0.7, 0.9, 0, 0, 0), (1.3, 0.8, 40, 0.02, 1)]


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


class Draw(NamedTuple):
    tokens: Tensor  # [rows]
    confidence: Tensor  # [rows]: that token's probability
    log_total: Tensor  # [rows]: the logsumexp at temperature 1, not finite if a logit is NaN
    floor: Tensor  # [rows]: truncation left the logits from this one up. It is -inf if greedy.


class Sampler(Operation[SampleKernel]):
    kind = "sampler"
    is_in_forward_pass = False

    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        super().__init__(kernels, str(vocab_size))

    def __call__(self, logits: Tensor, mask_logit: Tensor, sampling: Tensor, keys: Tensor) -> Draw:
        inputs = [x.contiguous() for x in (logits, mask_logit, sampling, keys)]
        return Draw(*self._kernels[0](*inputs))

    def candidates(self, max_rows: int) -> list[Candidate[SampleKernel]]:
        found: list[Candidate[SampleKernel]] = []
        if self.target.c:
            found.append(Candidate.of("C", partial(in_c.sample, self.target.c)))
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import sampling as in_triton

            found.append(Candidate.of("Triton", in_triton.sample))
        return [*found, Candidate.of(PLAIN, plain_sample, can_be_captured=False)]

    def trials(self, max_rows: int) -> list[Trial[SampleKernel]]:
        rows, device = len(TRIAL_SAMPLING), self.target.device
        inputs = (
            4 * self.noise(rows, self._vocab_size, dtype=torch.float32),
            self.noise(rows, dtype=torch.float32),
            torch.tensor(TRIAL_SAMPLING, dtype=torch.float32, device=device),
            scramble(torch.arange(rows, dtype=torch.int32, device=device)),
        )

        def run(kernel: SampleKernel) -> list[Tensor]:
            *draw, floor = kernel(*inputs)  # which may lie anywhere between two logits
            return [*draw, (inputs[0].softmax(1) * (inputs[0] >= floor[:, None])).sum(1)]

        # Rounding may put one token on the other side of top_p's cut-off.
        return [Trial(run, lambda: run(plain_sample), 1e-3)]


def plain_sample(logits: Tensor, mask_logit: Tensor, sampling: Tensor, keys: Tensor) -> Draw:
    """A row whose temperature is 0 takes its best token, the first of equals.

    logits: float32 [rows, vocab]
    mask_logit: [rows]. It counts in `log_total` and in the model's own probabilities.
    sampling: float32 [rows, 5]: the fields of `Sampling`. A top_k of 0 keeps all.
    keys: int32 [rows]
    """
    best, tokens = logits.max(1)
    log_total = logits.logsumexp(1).logaddexp(mask_logit)
    confidence = (best - log_total).exp()
    size, floor = logits.shape[1], torch.full_like(best, -torch.inf)
    (sampled,) = ((sampling[:, 0] > 0) & log_total.isfinite()).nonzero(as_tuple=True)
    for rows in sampled.split(max(1, MAX_SORTED_LOGITS // size)) if len(sampled) else ():
        temperature, *limits, sampled_confidence = sampling[rows].split(1, 1)
        scaled = _truncate((logits[rows] - best[rows, None]) / temperature, *limits)
        tokens[rows] = drawn = (scaled + gumbel(keys[rows], size)).argmax(1)
        floor[rows] = logits[rows].where(scaled > -torch.inf, torch.inf).amin(1)
        chance = scaled.softmax(1).gather(1, drawn[:, None])[:, 0]
        own = (logits[rows, drawn] - log_total[rows]).exp()
        confidence[rows] = chance.where(sampled_confidence[:, 0] > 0, own)
    return Draw(tokens, confidence, log_total, floor)


def _truncate(scaled: Tensor, top_p: Tensor, top_k: Tensor, min_p: Tensor) -> Tensor:
    """Top-k, then top-p, then min-p, each [rows, 1]. A token that ties with a kept one is kept."""
    if ((top_k > 0) | (top_p < 1)).any():
        ordered = scaled.sort(1, descending=True).values
        size = scaled.shape[1]
        kth = ordered.gather(1, top_k.where(top_k > 0, size).clamp(max=size).long() - 1)
        shares = ordered.where(ordered >= kth, -torch.inf).double().softmax(1)
        is_kept = (ordered >= kth) & ((shares.cumsum(1) - shares < top_p) | (top_p >= 1))
        cutoff = ordered.where(is_kept, torch.inf).amin(1, keepdim=True)
        scaled = scaled.where(scaled >= cutoff, -torch.inf)
    return scaled.where(scaled.exp() >= min_p, -torch.inf)
