"""What a decoding rule is: its parameters, and one step over a batch of canvases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.scores import Scores
from dllm_backend.validation import Fields, Number

Probability = Annotated[Number, Field(ge=0, le=1)]
Parameters = Mapping[str, Tensor]  # each [n, 1]: a row a request
CanvasKind = Literal["masks", "guesses"]


@dataclass(frozen=True, slots=True)
class Canvases:
    """n canvases of one width."""

    tokens: Tensor  # [n, width]
    open: Tensor  # bool [n, width]
    pinned: Tensor  # bool [n, width]: once closed, these slots must not be edited
    step: Tensor  # [n, 1]: passes before this one
    final: Tensor  # [n, 1]: leading slots that are finished; 0 until the canvas is
    state: dict[str, Tensor]  # the algorithm's own, each [n, ...]

    def write(self, slots: Tensor, tokens: Tensor) -> "Canvases":
        return replace(
            self, tokens=torch.where(slots, tokens, self.tokens), open=self.open & ~slots
        )

    def finish(self, done: Tensor) -> "Canvases":
        return replace(self, final=torch.where(done, self.tokens.shape[1], self.final))

    def is_full(self) -> Tensor:
        return ~self.open.any(1, keepdim=True)

    def best_open(self, score: Tensor) -> Tensor:
        """bool [n, width]: the open slot with the highest score, the leftmost of equals."""
        best = score.masked_fill(~self.open, -torch.inf).argmax(1, keepdim=True)
        return torch.zeros_like(self.open).scatter_(1, best, True) & self.open


class Algorithm(Fields):
    """An instance is one request's parameters: declare them as numeric fields."""

    name: ClassVar[str]
    canvas_kind: ClassVar[CanvasKind] = "masks"
    edits: ClassVar[bool] = False  # closed slots can still change, so they need scores too

    @classmethod
    def step(cls, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        """One denoising step. It must not read a tensor's values on the host."""
        raise NotImplementedError

    @classmethod
    def initial_state(cls, width: int) -> dict[str, Tensor]:
        """The state of one new canvas."""
        return {}

    def max_steps(self, open_slots: int) -> int:
        """The pass with this number fills whatever is open, and finishes the canvas."""
        return open_slots

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int] | None:
        return None

    @property
    def needs_host(self) -> bool:
        return False
