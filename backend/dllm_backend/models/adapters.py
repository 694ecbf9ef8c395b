"""Room for adapters in a network's linear layers. Each row of a pass names its slot."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from dllm_backend.kernels.linear.base import Neighbours, Projection
from dllm_backend.kernels.low_rank import AddLowRank, Factors, RowSlots
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models.network import ModelInput
from dllm_backend.models.peft import MERGE, Adapter
from dllm_backend.models.slices import INPUTS, NamedWeight

USUAL_RANK = 64  # where none is known
RANK_MULTIPLE = 8  # for a GPU's matmuls, and the C kernel's pairs


@dataclass(frozen=True)
class AdapterRoom:
    per_pass: int  # of the requests' own
    rank: int
    layers: Collection[str] | None = None  # all, unless every adapter is known at start-up
    drafting: Adapter | None = None  # for the drafting passes of requests that have none


class Part(NamedTuple):
    """A stored layer's place in a fused one."""

    factors: Factors
    number: int
    weight: NamedWeight


class AdapterSlots:
    """Slots count from 1, and 0 is the base model.

    Where context rows have modules of their own, PEFT adapts those apart, so a slot has two halves.
    """

    def __init__(
        self, kernels: Kernels, room: AdapterRoom, context_modules: Mapping[str, str]
    ) -> None:
        self.room, self.count = room, room.per_pass + bool(room.drafting)
        self.factors: list[Factors] = []
        self._context_modules, self._halves = context_modules, 1 + bool(context_modules)
        self._parts: dict[str, Part] = {}
        self._add, self._ranks = AddLowRank(kernels), kernels.target.ranks
        self._rows: RowSlots | None = None
        self._wanted = room.layers and {self._place(name)[0] for name in room.layers}

    def covers(self, names: Collection[str]) -> bool:
        return self._wanted is None or any(name in self._wanted for name in names)

    def wrap(
        self, layer: Projection, stored: Mapping[str, NamedWeight], around: Neighbours
    ) -> Projection:
        """`layer` has no norm and no gate, which would hide the values that an adapter needs."""
        factors, norm, gate = self._make_room(stored), around.norm, around.gate

        def adapted(x: Tensor, residual: Tensor | None = None, /) -> Tensor:
            x = norm(x) if norm else x
            out = layer(x, residual)
            if self._rows:
                self._add(out, x, self._rows, factors)
            return gate(out) if gate else out

        return adapted

    def hook(self, module: nn.Module) -> None:
        """For the layers of one of transformers' modules."""

        def add(factors: Factors, layer: nn.Linear, given: tuple[Tensor], out: Tensor) -> None:
            if self._rows:
                self._add(out.flatten(0, -2), given[0].flatten(0, -2), self._rows, factors)

        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear) and self.covers([name]):
                factors = self._make_room({name: NamedWeight(layer.weight.shape)})
                layer.register_forward_hook(partial(add, factors))

    def select(self, inputs: ModelInput, rows: Tensor | None = None) -> None:
        """From now on, the layers' inputs are these rows of the pass, or else all."""
        if (slots := inputs.adapter_slots) is None:
            self._rows = None
            return
        chosen = slots - 1
        if self._halves > 1:
            assert inputs.in_canvas is not None
            chosen = 2 * chosen + inputs.in_canvas[:, 0]
        chosen = chosen if rows is None else chosen.index_select(0, rows)
        self._rows = RowSlots(chosen, self._halves * self.count)

    def check(self, adapter: Adapter, weights: Collection[str]) -> None:
        """Raises StartupError unless it fits. `weights` has the names of the model's."""
        if adapter.rank > self.room.rank:
            cause = f"its rank is {adapter.rank}, and the setting max_lora_rank is {self.room.rank}"
            raise adapter.refusal(cause)
        for name, (down, up, _) in adapter.layers.items():
            own = self._place(name)[0]
            if not (down.isfinite().all() and up.isfinite().all()):
                raise adapter.refusal(f"the factors of {name:.200} hold NaN or infinity")
            if part := self._parts.get(own):
                shape = list(part.weight.shape)
                if (found := [len(up), down.shape[1]]) != shape:
                    cause = f"it has {name} as {found}, and this model as {shape}"
                    raise adapter.refusal(f"{cause}, so it is for another model")
            elif f"{own}.weight" not in weights:
                cause = f"this model has no linear layer {name!r:.200}, so it is for another model"
                raise adapter.refusal(cause)
            elif up.any():  # one that training never reached adds nothing
                cause = f"it changes {name}, and experts, routers and vision towers take no adapter"
                raise adapter.refusal(f"{cause}; {MERGE}")

    def write(self, slot: int, adapter: Adapter) -> None:
        first = (slot - 1) * self._halves
        for factors in self.factors:
            for half in range(self._halves):
                factors.clear(first + half)
        for name, (down, up, scale) in adapter.layers.items():
            own, half = self._place(name)
            if part := self._parts.get(own):
                down, up = self._slices(part.weight, down, up)
                part.factors.write(part.number, first + half, down, up.float() * scale)

    def _make_room(self, stored: Mapping[str, NamedWeight]) -> Factors:
        rank = self.room.rank + -self.room.rank % RANK_MULTIPLE
        shapes = [own.slice_shape(self._ranks.rank, self._ranks.size) for own in stored.values()]
        sizes, slots = [outputs for outputs, _ in shapes], self._halves * self.count
        self.factors.append(own := Factors(sizes, shapes[0][1], slots, rank, self._add.like))
        self._parts |= {name: Part(own, i, stored[name]) for i, name in enumerate(stored)}
        return own

    def _slices(self, weight: NamedWeight, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """The factor that has the layer's divided axis is divided with it."""
        is_down = weight.axis == INPUTS
        own = weight.slice(down if is_down else up, self._ranks.rank, self._ranks.size)
        assert isinstance(own, Tensor)
        return (own, up) if is_down else (down, own)

    def _place(self, name: str) -> tuple[str, int]:
        """The layer that runs this module, and the half of a slot that is its own."""
        for context, canvas in self._context_modules.items():
            if name.startswith(context):
                return canvas + name.removeprefix(context), 0
        return name, self._halves - 1
