"""What the model thinks of each slot, after each request's own sampling rules."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.sampling import gumbel, truncate
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.request import Sampling

# Sampling makes several temporaries as large as its logits, so it takes them in pieces.
SAMPLED_LOGITS_AT_ONCE = 1 << 22


class Proposal(NamedTuple):
    tokens: Tensor  # [n, width]
    confidence: Tensor  # [n, width]: the probability of that token


class Scores:
    """Logits for the slots that can still change. For other slots, every figure reads 0."""

    def __init__(
        self,
        logits: Tensor,  # float32 [rows, vocab]; taken over and changed
        scored: Indices,  # [rows]: indices into the flattened canvases
        shape: tuple[int, int],
        sampling: Sequence[Sampling],  # one a canvas
        noise_keys: Tensor,  # int32 [n, width]
        mask_token_id: int | None,
    ) -> None:
        # The mask keeps its share of the softmax, as in the families' own decoders.
        self.log_total = logits.logsumexp(-1)  # [rows]
        if mask_token_id is not None:
            logits[:, mask_token_id] = -torch.inf
        self.logits = logits
        self.noise_keys = noise_keys
        self._scored = to_device(scored, logits.device)
        self._shape = shape
        rules = [(s.temperature, s.top_k or logits.shape[1], s.top_p, s.min_p) for s in sampling]
        self._rules = np.array(rules, np.float32)[scored // shape[1]]  # [rows, 4]

    def spread(self, values: Tensor) -> Tensor:
        """[rows] -> [n, width]."""
        flat = values.new_zeros(self._shape[0] * self._shape[1])
        return flat.index_copy_(0, self._scored, values).view(self._shape)

    def gather(self, values: Tensor) -> Tensor:
        """[n, width] -> [rows]."""
        return values.flatten().index_select(0, self._scored)

    @cached_property
    def proposal(self) -> Proposal:
        """Each slot's best token, or for a sampled request its drawn one."""
        best, tokens = self.logits.max(-1)
        confidence = (best - self.log_total).exp()
        sampled = np.flatnonzero(self._rules[:, 0] > 0)
        at_once = max(1, SAMPLED_LOGITS_AT_ONCE // self.logits.shape[1])
        for start in range(0, len(sampled), at_once):
            rows = to_device(sampled[start : start + at_once], tokens.device)
            tokens[rows], confidence[rows] = self._draw(sampled[start : start + at_once], rows)
        return Proposal(self.spread(tokens), self.spread(confidence))

    def _draw(self, host_rows: Indices, rows: Tensor) -> tuple[Tensor, Tensor]:
        vocab_size, rules = self.logits.shape[1], self._rules[host_rows]
        temperature, top_k, top_p, min_p = to_device(rules, rows.device).split(1, dim=1)
        logits = self.logits.index_select(0, rows)
        logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature)
        if (rules[:, 1] < vocab_size).any() or (rules[:, 2] < 1).any():
            keep = min(vocab_size, int(rules[:, 1].max()))
            logits = truncate(logits, top_k.long().clamp(max=vocab_size), top_p, keep)
        if rules[:, 3].any():
            logits.masked_fill_(logits < min_p.log(), -torch.inf)
        noise = gumbel(self.gather(self.noise_keys).index_select(0, rows), vocab_size)
        tokens = noise.add_(logits).argmax(-1, keepdim=True)
        return tokens[:, 0], (logits.gather(1, tokens)[:, 0] - logits.logsumexp(-1)).exp()
