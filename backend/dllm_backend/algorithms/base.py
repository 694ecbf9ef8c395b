"""What a decoding algorithm is: its parameters, and one step over a batch of canvases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from dllm_backend.algorithms.scores import Scores, Vocabulary
from dllm_backend.request import Sampling
from dllm_backend.validation import Fields, Number

Probability = Annotated[Number, Field(ge=0, le=1)]
Parameters = Mapping[str, Tensor]  # float32 [n, 1] each: one row per request
# What a canvas starts from. A family says which kinds it can work with.
CanvasKind = Literal["masks", "noise", "guesses", "speculation"]


@dataclass(frozen=True, slots=True)
class Canvases:
    """n canvases of one width."""

    tokens: Tensor  # [n, width]
    open: Tensor  # bool [n, width]
    pinned: Tensor  # bool [n, width]: once closed, these slots must not be edited
    step: Tensor  # [n, 1]: passes before this one
    is_last: Tensor  # bool [n, 1]: after this pass, whatever is open takes its proposal
    final: Tensor  # [n, 1]: leading slots that are finished; 0 until the canvas is
    state: dict[str, Tensor]  # the algorithm's own, each [n, ...]
    # [n, width], from a step that moves tokens: the slot that each went to, or `width` for none.
    moved_to: Tensor | None = None

    def write(self, slots: Tensor, tokens: Tensor) -> "Canvases":
        return replace(
            self, tokens=torch.where(slots, tokens, self.tokens), open=self.open & ~slots
        )

    def finish(self, done: Tensor) -> "Canvases":
        return replace(self, final=torch.where(done, self.tokens.shape[1], self.final))

    def settle(self, slots: Tensor, tokens: Tensor) -> "Canvases":
        """Writes those of the slots that are open, and finishes the canvases that are then full."""
        written = self.write(slots & self.open, tokens)
        return written.finish(written.is_full())

    def is_full(self) -> Tensor:
        return ~self.open.any(1, keepdim=True)

    def slot_numbers(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    def first_open_part(self, size: Tensor) -> Tensor:
        """bool [n, width]: the open slots of the leftmost sub-block that has any. 0 means all."""
        part = self.slot_numbers() // size.long().where(size > 0, self.tokens.shape[1])
        return self.open & (part == part.gather(1, self.open.byte().argmax(1, keepdim=True)))

    def best_open(self, score: Tensor, among: Tensor | None = None) -> Tensor:
        """bool [n, width]: the open slot with the highest score, the leftmost of equals."""
        among = self.open if among is None else among
        best = score.masked_fill(~among, -torch.inf).argmax(1, keepdim=True)
        return (self.slot_numbers() == best) & among


def ranks(score: Tensor, among: Tensor) -> tuple[Tensor, Tensor]:
    """The slots from the highest score down, and each slot's place in that order."""
    order = score.masked_fill(~among, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return order, order.argsort(1)


class Algorithm(Fields):
    """An instance is one request's parameters: declare them as fields.

    Canvases are stepped together when their text fields agree, so `step` reads those from
    `self`. Numbers differ from row to row, so it reads those from `parameters`.
    """

    name: ClassVar[str]
    aliases: ClassVar[tuple[str, ...]] = ()
    canvas_kind: ClassVar[CanvasKind] = "masks"
    edits: ClassVar[bool] = False  # closed slots can still change, so they need scores too
    # A promise that `step` and `feed` only run tensor operations of fixed shapes, that `guess`
    # ignores the canvas before, and that `initial_state` reads no number from `self`. A subclass
    # does not inherit it.
    can_be_captured: ClassVar[bool] = False

    def step(self, canvases: Canvases, scores: Scores, parameters: Parameters) -> Canvases:
        """One denoising step. It must not read a tensor's values on the host."""
        raise NotImplementedError

    def max_steps(self, open_slots: int) -> int:
        """The pass with this number fills whatever is open, and finishes the canvas."""
        return open_slots

    def initial_state(self, width: int, vocabulary: Vocabulary) -> dict[str, Tensor]:
        """The state of one new canvas."""
        return {}

    def guess(self, tokens: Sequence[int], leftover: Sequence[int], count: int) -> list[int] | None:
        """Initial tokens for the `count` slots after `tokens`, or None to start from masks."""
        return None

    def feed(self, canvases: Canvases, noise_keys: Tensor, vocabulary: Vocabulary) -> Tensor:
        """The tokens that the model sees."""
        return canvases.tokens

    def adopt(self, sampling: Sampling) -> tuple["Algorithm", Sampling]:
        """Lets an algorithm that does its own sampling take over the request's parameters."""
        return self, sampling

    @property
    def needs_host(self) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Traits:
    """What follows from an algorithm's class."""

    denoises: bool  # it fills its canvas to the end, unlike one that checks guesses
    can_be_captured: bool
    opens_ahead: bool  # the device can start its next canvas without the host
    numbers: tuple[str, ...]  # the parameters that each canvas has a value of
    others: tuple[str, ...]
    shared: tuple[str, ...]  # those that canvases must agree in to be stepped together


@cache
def traits_of(algorithm: type[Algorithm]) -> Traits:
    denoises = algorithm.canvas_kind in ("masks", "noise")
    can_be_captured = vars(algorithm).get("can_be_captured", False)
    fields = algorithm.model_fields
    numbers = tuple(name for name in fields if fields[name].annotation in (int, float, bool))
    others = tuple(name for name in fields if name not in numbers)
    # A table has one initial state, and an unknown algorithm may make it from any parameter.
    has_unknown_state = (
        algorithm.initial_state is not Algorithm.initial_state and not can_be_captured
    )
    return Traits(
        denoises=denoises,
        can_be_captured=can_be_captured,
        opens_ahead=denoises and (can_be_captured or algorithm.guess is Algorithm.guess),
        numbers=numbers,
        others=others,
        shared=tuple(fields) if has_unknown_state else others,
    )


def other_parameters(algorithm: Algorithm, rows: Tensor) -> dict[str, Any]:
    """A number among them, as in a field of `int | None`, gets the shape of `rows`: [n, 1]."""
    values = {name: getattr(algorithm, name) for name in traits_of(type(algorithm)).others}
    return {
        name: torch.full_like(rows, value) if isinstance(value, int | float) else value
        for name, value in values.items()
    }
