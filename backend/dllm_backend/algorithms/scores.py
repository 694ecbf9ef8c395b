"""What the model thinks of each slot, after each request's own sampling rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.confidence import summarize
from dllm_backend.kernels.sampling import gumbel, truncate
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.request import Sampling

# Sampling and entropy make several temporaries as large as their logits, so they go in pieces.
LOGITS_AT_ONCE = 1 << 23

Ranking = Literal["confidence", "entropy", "margin"]


@dataclass(frozen=True, slots=True)
class Vocabulary:
    size: int
    mask_token_id: int | None
    # For models that condition on their last step: [rows, size] probabilities -> [rows, hidden].
    soft_embed: Callable[[Tensor], Tensor] | None = None
    hidden_size: int = 0


class Proposal(NamedTuple):
    tokens: Tensor  # [n, width]
    confidence: Tensor  # [n, width]: the probability of that token


class Scores:
    """Logits for the slots that can still change. For other slots, every figure reads 0.

    The mask is never proposed, but it keeps its share of the softmax, as in the families' own
    decoders.
    """

    def __init__(
        self,
        logits: Tensor,  # float32 [rows, vocab]; taken over and changed
        scored: Indices,  # [rows]: indices into the flattened canvases
        sampling: Sequence[Sampling],  # one a canvas
        noise_keys: Tensor,  # int32 [n, width]
        vocabulary: Vocabulary,
    ) -> None:
        self.logits = logits
        self.noise_keys = noise_keys
        self.vocabulary = vocabulary
        if (mask := vocabulary.mask_token_id) is None:
            self.mask_logit = logits.new_full([len(logits)], -torch.inf)
        else:
            self.mask_logit = logits[:, mask].clone()
            logits[:, mask] = -torch.inf
        self._scored = to_device(scored, logits.device)
        rules = [(s.temperature, s.top_k or logits.shape[1], s.top_p, s.min_p) for s in sampling]
        self._rules = np.array(rules, np.float32)[scored // noise_keys.shape[1]]  # [rows, 4]

    def spread(self, values: Tensor) -> Tensor:
        """[rows, ...] -> [n, width, ...]."""
        flat = values.new_zeros(self.noise_keys.numel(), *values.shape[1:])
        flat.index_copy_(0, self._scored, values)
        return flat.view(*self.noise_keys.shape, *values.shape[1:])

    def gather(self, values: Tensor) -> Tensor:
        """[n, width] or [n, 1] -> [rows]."""
        return values.expand_as(self.noise_keys).flatten().index_select(0, self._scored)

    def pieces(self) -> Iterator[slice]:
        at_once = max(1, LOGITS_AT_ONCE // self.logits.shape[1])
        return (slice(i, i + at_once) for i in range(0, max(1, len(self.logits)), at_once))

    def lower(self, tokens: Tensor, amount: Tensor) -> None:
        """Lowers one token's logit in each slot. Call it before reading any figure."""
        tokens, amount = self.gather(tokens), self.gather(amount)
        self.logits.scatter_add_(1, tokens[:, None], -amount[:, None])
        if self.vocabulary.mask_token_id is not None:
            self.mask_logit -= amount * (tokens == self.vocabulary.mask_token_id)

    @cached_property
    def _summary(self) -> tuple[Tensor, Tensor, Tensor]:
        best, tokens, log_total = summarize(self.logits)
        return best, tokens, log_total.logaddexp(self.mask_logit)

    @property
    def log_total(self) -> Tensor:
        """[rows]: the logarithm of the softmax's denominator."""
        return self._summary[2]

    @cached_property
    def proposal(self) -> Proposal:
        """Each slot's best token, or for a sampled request its drawn one."""
        best, tokens, log_total = self._summary
        confidence = (best - log_total).exp()
        for piece in self.pieces():
            sampled = np.flatnonzero(self._rules[piece, 0] > 0) + piece.start
            if len(sampled):
                rows = to_device(sampled, tokens.device)
                tokens[rows], confidence[rows] = self._draw(self._rules[sampled], rows)
        return Proposal(self.spread(tokens), self.spread(confidence))

    @cached_property
    def entropy(self) -> Tensor:
        """[n, width], in nats, at temperature 1."""
        total = self.log_total
        parts = [
            torch.special.entr((self.logits[piece] - total[piece, None]).exp_()).sum(1)
            for piece in self.pieces()
        ]
        return self.spread(torch.cat(parts) + torch.special.entr((self.mask_logit - total).exp()))

    def certainty(self, ranking: Ranking) -> Tensor:
        """[n, width]: higher is surer."""
        if ranking == "margin":
            best, second = (self.logits.topk(2).values - self.log_total[:, None]).exp().unbind(1)
            return self.spread(best - second)
        return -self.entropy if ranking == "entropy" else self.proposal.confidence

    def _draw(self, rules: Indices, rows: Tensor) -> tuple[Tensor, Tensor]:
        vocab_size = self.logits.shape[1]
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
