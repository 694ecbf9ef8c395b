"""DiffusionGemma's work on its logits: capping them, and all that one temperature gives."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.cpu import calls as in_c
from dllm_backend.kernels.operation import PLAIN, TOLERANCES, Candidate, Operation, Trial
from dllm_backend.kernels.sampling import gumbel, scramble
from dllm_backend.kernels.selection import Kernels

CapKernel = Callable[[Tensor], None]
TemperKernel = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

PLAIN_LOGITS = 1 << 22  # at a time, since plain torch makes several temporaries as large
TRIAL_TEMPERATURES = [(0.8, 0.8), (0.4, 0.4), (1.0, 0.05), (0.6, 2.0)]


class Softcap(Operation[CapKernel]):
    """A kernel of its own, because logits processors and grammars come between it and the rest."""

    kind = "softcap"
    is_in_forward_pass = False

    def __init__(self, kernels: Kernels, vocab_size: int, cap: float) -> None:
        self._vocab_size, self._cap = vocab_size, float(cap)
        super().__init__(kernels, f"{vocab_size} at {cap:g}")

    def __call__(self, logits: Tensor) -> Tensor:
        """float32, changed in place."""
        self._kernels[0](logits)
        return logits

    def candidates(self, max_rows: int) -> list[Candidate[CapKernel]]:
        kernels: dict[str, Callable[[float, Tensor], None]] = {}
        if c := self.target.c:
            kernels["C"] = partial(in_c.softcap_, c)
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import tempering as in_triton

            kernels["Triton"] = in_triton.softcap_
        kernels[PLAIN] = plain_softcap_
        return [Candidate.of(name, partial(f, self._cap)) for name, f in kernels.items()]

    def trials(self, max_rows: int) -> list[Trial[CapKernel]]:
        logits = self._cap * self.noise(3, self._vocab_size, dtype=torch.float32)

        def run(kernel: CapKernel) -> list[Tensor]:
            kernel(out := logits.clone())
            return [out]

        return [Trial(run, lambda: run(partial(plain_softcap_, self._cap)), tolerance=1e-5)]


class Tempered(NamedTuple):
    drawn: Tensor  # [rows]
    entropy: Tensor  # [rows], in nats
    probabilities: Tensor  # [rows, vocab], in float32 or the model's type


class Tempering(Operation[TemperKernel]):
    """`plain_temper` says what it computes."""

    kind = "tempering"
    is_tuned = False  # a trial's few rows would say nothing of a canvas's hundreds
    is_in_forward_pass = False

    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        super().__init__(kernels, str(vocab_size))

    def __call__(self, *inputs: Tensor) -> Tempered:
        return Tempered(*self._kernels[0](*(x.contiguous() for x in inputs)))

    def candidates(self, max_rows: int) -> list[Candidate[TemperKernel]]:
        kernels: dict[str, TemperKernel] = {}
        if c := self.target.c:
            kernels["C"] = partial(in_c.temper, c)
        if self.target.has_triton:
            from dllm_backend.kernels.cuda import tempering as in_triton

            kernels["Triton"] = partial(in_triton.temper, self.target.dtype)
        kernels[PLAIN] = partial(plain_temper, dtype=self.target.dtype)
        return [Candidate.of(*pair) for pair in kernels.items()]

    def trials(self, max_rows: int) -> list[Trial[TemperKernel]]:
        rows, device = len(TRIAL_TEMPERATURES), self.target.device
        logits = 2 * self.noise(rows, self._vocab_size, dtype=torch.float32)
        keys = scramble(torch.arange(rows, dtype=torch.int32, device=device))
        inputs = logits, logits.amax(1), torch.tensor(TRIAL_TEMPERATURES, device=device), keys
        tolerance = TOLERANCES[self.target.dtype]
        return [Trial(lambda kernel: kernel(*inputs), lambda: plain_temper(*inputs), tolerance)]


def plain_softcap_(cap: float, logits: Tensor) -> None:
    logits.div_(cap).tanh_().mul_(cap)


def plain_temper(
    logits: Tensor,
    best: Tensor,
    temperatures: Tensor,
    keys: Tensor,
    dtype: torch.dtype = torch.float32,
) -> Tempered:
    """A row's probabilities and entropy at its first temperature, and a token drawn at its second.

    logits: float32 [rows, vocab]; best: [rows], their maxima; temperatures: [rows, 2], above 0;
    keys: int32 [rows]
    """
    rows, size = logits.shape
    drawn, entropy = keys.new_empty(rows, dtype=torch.long), best.new_empty(rows)
    probabilities = torch.empty_like(logits, dtype=dtype)
    step = max(1, PLAIN_LOGITS // size)
    for piece in (slice(first, first + step) for first in range(0, rows, step)):
        lowered, (own, of_draw) = logits[piece] - best[piece, None], temperatures[piece].chunk(2, 1)
        drawn[piece] = (lowered / of_draw + gumbel(keys[piece], size)).argmax(1)
        probabilities[piece] = exact = (lowered / own).softmax(1)
        entropy[piece] = torch.special.entr(exact).sum(1)
    return Tempered(drawn, entropy, probabilities)
