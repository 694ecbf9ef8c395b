"""Each slot's proposed token, confidence and entropy, under its request's sampling parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dllm_backend.kernels.sampling import (
    Draw,
    KeyKernel,
    plain_noise_keys,
    plain_sample,
    random_tokens,
)
from dllm_backend.kernels.tempering import Tempered, plain_temper

# Entropy makes several temporaries as large as its logits, so it goes in pieces.
LOGITS_AT_ONCE = 1 << 23

Ranking = Literal["confidence", "entropy", "margin", "leftmost", "random"]
RANDOM_RANKS = 1 << 24  # which float32 holds exactly


class ScoredSlots(ABC):
    @abstractmethod
    def gather(self, values: Tensor) -> Tensor:
        """[n, width] or [n, 1] -> [rows]."""

    @abstractmethod
    def spread(self, values: Tensor) -> Tensor:
        """[rows, ...] -> [n, width, ...], with 0 in the slots whose scores are not wanted."""

    @abstractmethod
    def repeat(self, values: Tensor) -> Tensor:
        """[n, k] -> [rows, k]: each row gets its canvas's values."""

    def repeat_where_wanted(self, values: Tensor) -> Tensor:
        """The same, with 0 in the rows that nothing will read, so that they are not sampled."""
        return self.repeat(values)


class SomeSlots(ScoredSlots):
    """Only the slots that can still change. On a CPU, each row of logits costs time."""

    def __init__(self, indices: Tensor, shape: torch.Size) -> None:
        self._indices, self._shape = indices, shape  # [rows], into the flattened [n, width]

    @classmethod
    def where(cls, wanted: Tensor) -> "SomeSlots":
        return cls(torch.from_numpy(wanted.numpy().ravel().nonzero()[0]), wanted.shape)

    def gather(self, values: Tensor) -> Tensor:
        return values.expand(self._shape).take(self._indices)

    def spread(self, values: Tensor) -> Tensor:
        flat = values.new_zeros(self._shape.numel(), *values.shape[1:])
        return flat.index_copy_(0, self._indices, values).view(*self._shape, *values.shape[1:])

    def repeat(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._indices // self._shape[1])


class AllSlots(ScoredSlots):
    """Every slot, so that no shape depends on a value, and the step can be captured."""

    def __init__(self, wanted: Tensor) -> None:
        self._wanted = wanted  # bool [n, width]

    def gather(self, values: Tensor) -> Tensor:
        return values.expand_as(self._wanted).flatten()

    def spread(self, values: Tensor) -> Tensor:
        shape, trailing = self._wanted.shape, values.shape[1:]
        wanted = self._wanted.view(*shape, *[1] * len(trailing))
        return values.reshape(*shape, *trailing).where(wanted, values.new_zeros(()))

    def repeat(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self._wanted.shape[1], -1).flatten(0, 1)

    def repeat_where_wanted(self, values: Tensor) -> Tensor:
        return (values[:, None] * self._wanted[..., None]).flatten(0, 1)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    size: int
    mask_token_id: int | None
    # For models that condition on their last step: [rows, size] probabilities -> [rows, hidden].
    soft_embed: Callable[[Tensor], Tensor] | None = None
    hidden_size: int = 0
    # The kernels that the worker chose.
    sample: Callable[[Tensor, Tensor, Tensor, Tensor], Draw] = plain_sample
    noise_keys: KeyKernel = plain_noise_keys
    temper: Callable[[Tensor, Tensor, Tensor, Tensor], Tempered] = plain_temper

    @property
    def conditioning_size(self) -> int:
        return self.hidden_size if self.soft_embed else 0


class Proposal(NamedTuple):
    tokens: Tensor  # [n, width]
    confidence: Tensor  # [n, width]: the probability of that token


class Scores:
    """Logits for the slots that can still change. For other slots, every score reads 0.

    The mask is never proposed, but it keeps its share of the softmax, as in the families' own
    decoders.
    """

    def __init__(
        self,
        logits: Tensor,  # float32 [rows, vocab]; taken over and changed
        scored: ScoredSlots,
        sampling: Tensor,  # float32 [n, 5]: the fields of each canvas's `Sampling`
        noise_keys: Tensor,  # int32 [n, width]
        vocabulary: Vocabulary,
    ) -> None:
        self.logits = logits
        self.noise_keys = noise_keys
        self.vocabulary = vocabulary
        if (mask := vocabulary.mask_token_id) is None:
            self.mask_logit = logits.new_full([len(logits)], -torch.inf)
        else:
            column = logits[:, mask]
            self.mask_logit = column.clone()
            column.fill_(-torch.inf)
        self._slots, self._sampling = scored, sampling

    def spread(self, values: Tensor) -> Tensor:
        """[rows, ...] -> [n, width, ...]."""
        return self._slots.spread(values)

    def gather(self, values: Tensor) -> Tensor:
        """[n, width] or [n, 1] -> [rows]."""
        return self._slots.gather(values)

    def _pieces(self) -> Iterator[slice]:
        at_once = max(1, LOGITS_AT_ONCE // self.logits.shape[1])
        return (slice(i, i + at_once) for i in range(0, max(1, len(self.logits)), at_once))

    def lower(self, tokens: Tensor, amount: Tensor) -> None:
        """Lowers one token's logit in each slot. Call it before reading any score."""
        tokens, amount = self.gather(tokens), self.gather(amount)
        self.logits.scatter_add_(1, tokens[:, None], -amount[:, None])
        if self.vocabulary.mask_token_id is not None:
            self.mask_logit -= amount * (tokens == self.vocabulary.mask_token_id)

    @cached_property
    def _draw(self) -> Draw:
        sampling = self._slots.repeat_where_wanted(self._sampling)
        keys = self.gather(self.noise_keys)
        return self.vocabulary.sample(self.logits, self.mask_logit, sampling, keys)

    @property
    def log_total(self) -> Tensor:
        """[rows]: the logarithm of the softmax's denominator."""
        return self._draw.log_total

    @cached_property
    def proposal(self) -> Proposal:
        """Each slot's best token, or for a sampled request its drawn one."""
        return Proposal(self.spread(self._draw.tokens), self.spread(self._draw.confidence))

    @cached_property
    def best(self) -> Proposal:
        """Each slot's best token, whatever the request samples. It reads the logits again."""
        logit, tokens = self.logits.max(1)
        return Proposal(self.spread(tokens), self.spread((logit - self.log_total).exp()))

    @cached_property
    def entropy(self) -> Tensor:
        """[n, width], in nats, at temperature 1."""
        total = self.log_total
        parts = [
            torch.special.entr((self.logits[piece] - total[piece, None]).exp_()).sum(1)
            for piece in self._pieces()
        ]
        return self.spread(torch.cat(parts) + torch.special.entr((self.mask_logit - total).exp()))

    def drawn_from(self) -> Tensor:
        """New logits, whose softmax is what a proposal is drawn from. A greedy row has its own."""
        temperature = self._slots.repeat(self._sampling[:, :1])
        tempered = (self.logits - self.log_total[:, None]) / temperature.masked_fill(
            temperature == 0, 1
        )
        return tempered.masked_fill_(self.logits < self._draw.floor[:, None], -torch.inf)

    def truncated_logits(self) -> Tensor:
        """A copy without the tokens that top_k, top_p and min_p drop at temperature 1."""
        sampling, keys = self._slots.repeat(self._sampling).clone(), self.gather(self.noise_keys)
        sampling[:, 0] = 1
        floor = self.vocabulary.sample(self.logits, self.mask_logit, sampling, keys).floor
        return self.logits.masked_fill(self.logits < floor[:, None], -torch.inf)

    def temper(self, logits: Tensor, temperature: Tensor, draw_temperature: Tensor) -> list[Tensor]:
        """Each slot's token drawn at the second temperature, and its entropy and expected
        embedding at the first. Both are [n, 1], and `logits` are its own or the truncated ones.
        It is for an algorithm that leaves the proposal greedy.
        """
        vocabulary, keys = self.vocabulary, self.gather(self.noise_keys)
        assert vocabulary.soft_embed
        best = self.logits.gather(1, self._draw.tokens[:, None])[:, 0]
        temperatures = self._slots.repeat(torch.cat([temperature, draw_temperature], 1))
        drawn, entropy, probabilities = vocabulary.temper(logits, best, temperatures, keys)
        columns = drawn, entropy, vocabulary.soft_embed(probabilities).float()
        return [self.spread(column) for column in columns]

    def certainty(self, ranking: Ranking) -> Tensor:
        """[n, width]: higher is more certain."""
        if ranking == "leftmost":
            return -torch.ones_like(self.noise_keys, dtype=torch.float32).cumsum(1)
        if ranking == "random":
            return random_tokens(self.noise_keys, RANDOM_RANKS).float()
        if ranking == "margin":
            best, second = (self.logits.topk(2).values - self.log_total[:, None]).exp().unbind(1)
            return self.spread(best - second)
        return -self.entropy if ranking == "entropy" else self.proposal.confidence
