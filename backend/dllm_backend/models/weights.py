"""A network's weights, under the checkpoint's names.

A layer may fuse, pack or quantize what it reads. So each name keeps a way to write all the places
that it went to, and says how tensor-parallel ranks would divide it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dllm_backend.errors import StartupError
from dllm_backend.kernels import linear
from dllm_backend.kernels.linear.base import Neighbours, Projection
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    QuantizedWeight,
    dequantize,
    describe,
    join_rows,
)
from dllm_backend.kernels.mixture.experts import Experts, ExpertSizes
from dllm_backend.kernels.mixture.matrices import ExpertMatrices, make_matrices
from dllm_backend.kernels.rowwise import Activation, Gate
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models.adapters import AdapterSlots
from dllm_backend.models.stored import MISMATCH, StoredTensors
from dllm_backend.validation import unknown_name

HEAD = "lm_head.weight"
META = torch.device("meta")

Lookup = Callable[[Tensor], Tensor]  # token ids -> their rows
Writer = Callable[[Matrix], object]


class Section(NamedTuple):
    """A run of a layer's outputs or inputs, which ranks divide in whole units, such as heads."""

    units: int
    unit_size: int = 1
    may_repeat: bool = False  # with fewer units than ranks, several ranks get the same one

    @property
    def size(self) -> int:
        return self.units * self.unit_size

    def of_rank(self, rank: int, ranks: int) -> tuple[int, int]:
        if self.units % ranks and not (self.may_repeat and ranks % self.units == 0):
            raise ValueError(f"{ranks} ranks can't divide {self.units} evenly")
        start = rank * self.units // ranks * self.unit_size
        return start, start + max(1, self.units // ranks) * self.unit_size


@dataclass(slots=True)
class NamedWeight:
    shape: tuple[int, ...]
    quantized_as: QuantizedWeight | None = None  # its format in the checkpoint, with no values
    axis: int = -1  # that the sections lie along
    sections: Sequence[Section] = ()  # with none, every rank has all of it
    writers: list[Writer] = field(default_factory=list)

    def slice(self, whole: Matrix, rank: int, ranks: int) -> Matrix:
        """One rank's part of a value of this weight. Raises ValueError if it does not divide."""
        parts: list[Matrix] = []
        offsets = accumulate((section.size for section in self.sections), initial=0)
        for section, offset in zip(self.sections, offsets, strict=False):
            start, end = (offset + bound for bound in section.of_rank(rank, ranks))
            if isinstance(whole, Tensor):
                parts.append(whole.narrow(self.axis, start, end - start))
            else:
                parts.append(whole.columns(start, end) if self.axis == -1 else whole[start:end])
        joined = join_rows(parts or [whole], self.axis)
        assert joined is not None
        return joined


class Weights:
    """Networks ask by transformers' names for Llama, and `renames` gives a family's own."""

    def __init__(
        self,
        stored: StoredTensors,
        kernels: Kernels,
        renames: Mapping[str, str],
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.stored, self.kernels, self.precision = stored, kernels, kernels.target
        self.adapters = adapters
        self.named: dict[str, NamedWeight] = {}  # by the checkpoint's names
        self.tensors: list[Tensor] = []  # that hold them on a GPU
        self._renames = renames
        self._tied: dict[str, str] = {}  # the start of a second name -> that of the weight's own

    def tie(self, prefix: str, own_prefix: str) -> None:
        self._tied[prefix] = own_prefix

    def find(self, name: str) -> str | None:
        """The weight that a tensor is for, or None if it has no use. Raises ValueError."""
        tied = (own + name[len(k) :] for k, own in self._tied.items() if name.startswith(k))
        found = next((own for own in (name, *tied) if own in self.named), None)
        if found is None and not self.stored.is_unused(name):
            raise ValueError(unknown_name("weight", name, self.named))
        return found

    def check(self, name: str, value: Matrix) -> None:
        """Raises ValueError unless `load` can take it. A tensor's values are not read."""
        if (weight := self.named.get(name)) is None:
            raise ValueError(f"the model has no weight named {name}")
        if value.shape != weight.shape:
            raise ValueError(f"{name} has shape {list(weight.shape)}, not {list(value.shape)}")
        if isinstance(value, Tensor) and not _is_plain(value):
            raise ValueError(f"{name} must be float32, bfloat16 or float16, or come with scales")
        if (held := weight.quantized_as) is not None and not _fits_format(value, held):
            raise ValueError(
                f"{name} can't be loaded: it is {describe(value)}, and the checkpoint has "
                f"{describe(held)}. Send that format, or serve an unquantized checkpoint with "
                "the setting quantization"
            )

    @torch.inference_mode()
    def load(self, name: str, value: Matrix) -> None:
        """Replaces a weight in place, between passes. A ValueError means that nothing changed."""
        self.check(name, value)
        weight = self.named[name]
        value = dequantize(value) if weight.quantized_as is None else value
        for write in weight.writers:
            write(value)

    def has(self, name: str) -> bool:
        return self.stored.holds_matrix(self._own_name(name))

    def skip(self, *prefixes: str) -> None:
        self.stored.skip(*prefixes)

    def tensor(
        self, name: str, *shape: int, dtype: torch.dtype | None = None, scale: float = 1.0
    ) -> Tensor:
        """A weight that is no layer's matrix. By default it has the type of the activations."""
        own = torch.empty(shape, dtype=dtype or self.precision.dtype, device=self.precision.device)
        self.fill(own, name, *shape, scale=scale)
        self.tensors.append(own)
        return own

    def fill(self, target: Tensor, name: str, *shape: int, scale: float = 1.0) -> None:
        """Makes `target` hold this weight times `scale`, broadcast to its own shape."""
        write = partial(_copy, target, scale=scale)
        write(self._read(name, *shape))
        self._register(name, write)

    def column_linear(
        self,
        parts: Mapping[str, Sequence[Section]],
        inputs: int,
        *,
        bias: bool = False,
        neighbours: Neighbours = linear.ALONE,
    ) -> Projection:
        """Several stored layers as one, each given with its outputs. Ranks divide the outputs."""
        sizes = {name: sum(section.size for section in own) for name, own in parts.items()}
        layer = self._linear(sizes, inputs, bias, neighbours)
        for name, sections in parts.items():
            self._divide(f"{name}.weight", -2, sections)
            if bias:
                self._divide(f"{name}.bias", -1, sections)
        return layer

    def row_linear(
        self, name: str, outputs: int, inputs: Section, *, bias: bool = False, adds: bool = False
    ) -> Projection:
        """Ranks divide the inputs, so their outputs add up to the layer's."""
        layer = self._linear({name: outputs}, inputs.size, bias, Neighbours(adds=adds))
        self._divide(f"{name}.weight", -1, [inputs])
        return layer

    def experts(self, name: str, sizes: ExpertSizes, activation: Activation) -> Experts:
        count, _, hidden, size = sizes
        inner = Section(size)
        parts = {"gate_proj": [inner], "up_proj": [inner]}
        if self.has(f"{name}.gate_up_proj"):
            parts = {"gate_up_proj": [inner, inner]}
        gate_up = self._experts(name, parts, (count, 2 * size // len(parts), hidden), -2)
        down = self._experts(name, {"down_proj": [inner]}, (count, hidden, size), -1)
        return Experts(self.kernels, sizes, gate_up, Gate(self.kernels, size, activation), down)

    def embedding(self, name: str, *shape: int) -> Lookup:
        """It stays in its stored type, since a pass reads only a few of its rows."""
        return self._lookup(name, self._table(name, *shape))

    def head(self, name: str, *shape: int) -> Projection:
        head = linear.make_head(self.kernels, self._read(name, *shape))
        self._register(name, partial(head.load, 0))
        return self._as_head(head, name, *shape)

    def tied(
        self, name: str, *shape: int, soft: bool = False
    ) -> tuple[Lookup, Projection, linear.SoftEmbedding | None]:
        """An embedding, and the layers that share it: the head, and if `soft` its transpose."""
        table = self._table(name, *shape)
        head = linear.make_head(self.kernels, table)
        self._register(name, lambda new: head.load(0, dequantize(new)))
        if transpose := linear.SoftEmbedding(self.kernels, table) if soft else None:
            self._register(name, transpose.load)
            self.tensors += transpose.tensors()
        self.tie(self._own_name(HEAD), self._own_name(name))
        lookup = linear.lookup_in(head) or self._lookup(name, table)
        return lookup, self._as_head(head, HEAD, *shape), transpose

    def adopt(self, module: nn.Module, prefix: str = "") -> None:
        """Names the weights of one of transformers' modules, which has loaded them itself."""
        for name, own in module.state_dict().items():
            self.named[prefix + name] = NamedWeight(own.shape, writers=[partial(_copy, own)])
            self.tensors.append(own)

    def _as_head(self, head: linear.Linear, name: str, outputs: int, inputs: int) -> Projection:
        self.tensors += head.tensors()
        sizes = {self._own_name(name).removesuffix(".weight"): outputs}
        if self.adapters and self.adapters.covers(sizes):
            return self.adapters.wrap(head, sizes, inputs, linear.ALONE)
        return head

    def _linear(
        self, sizes: Mapping[str, int], inputs: int, has_bias: bool, neighbours: Neighbours
    ) -> Projection:
        matrices = [self._read(f"{name}.weight", size, inputs) for name, size in sizes.items()]
        firsts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        bias = None
        if has_bias:
            precision = self.precision
            bias = torch.empty(sum(sizes.values()), dtype=precision.dtype, device=precision.device)
            for name, size in sizes.items():
                self.fill(bias[firsts[name] :][:size], f"{name}.bias", size)
        stored_sizes = {self._own_name(name): size for name, size in sizes.items()}
        adapters = self.adapters if self.adapters and self.adapters.covers(stored_sizes) else None
        fused = Neighbours(adds=neighbours.adds) if adapters else neighbours
        layer = linear.make_fused(self.kernels, matrices, bias, fused)
        self.tensors += layer.tensors()
        for name, first in firsts.items():
            self._register(f"{name}.weight", partial(layer.load, first))
        return adapters.wrap(layer, stored_sizes, inputs, neighbours) if adapters else layer

    def _experts(
        self,
        name: str,
        parts: Mapping[str, Sequence[Section]],
        shape: tuple[int, int, int],
        axis: int,
    ) -> ExpertMatrices:
        """Checkpoints store each part as a matrix per expert, or as one tensor of `shape`."""
        count, outputs, inputs = shape
        are_stacked = {part: self.has(f"{name}.{part}") for part in parts}

        def matrices(part: str) -> Iterator[Matrix]:
            if are_stacked[part]:
                return iter(dequantize(self._read(f"{name}.{part}", *shape)).unbind())
            return (self._read(f"{name}.{i}.{part}.weight", outputs, inputs) for i in range(count))

        layers = make_matrices(self.kernels, zip(*map(matrices, parts), strict=True))
        self.tensors += layers.tensors()

        def load_all(first: int, new: Matrix) -> None:
            for expert in range(count):
                layers.load(expert, first, new[expert])

        for first, part in zip(range(0, len(parts) * outputs, outputs), parts, strict=True):
            writers: dict[str, Writer] = {f"{name}.{part}": partial(load_all, first)}
            if not are_stacked[part]:
                pattern = f"{name}.{{}}.{part}.weight"
                writers = {pattern.format(i): partial(layers.load, i, first) for i in range(count)}
            for stored_name, write in writers.items():
                self._register(stored_name, write)
                self._divide(stored_name, axis, parts[part])
        return layers

    def _table(self, name: str, *shape: int) -> Tensor:
        return dequantize(self._read(name, *shape)).to(self.precision.device)

    def _lookup(self, name: str, table: Tensor) -> Lookup:
        self._register(name, partial(_copy, table))
        self.tensors.append(table)
        return partial(table.index_select, 0)

    def _read(self, name: str, *shape: int) -> Matrix:
        """As it is stored, which may be quantized."""
        name = self._own_name(name)
        matrix = self.stored.take_matrix(name, shape[-1])
        if isinstance(matrix, Tensor) and not _is_plain(matrix):
            raise StartupError(
                f"tensor {name} is {matrix.dtype}, but only the weight of a layer can be "
                "quantized, and config.json must then have a quantization_config"
            )
        if matrix.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {list(matrix.shape)}, not the config's {list(shape)}; "
                + MISMATCH
            )
        self.named[name] = NamedWeight(
            shape, None if isinstance(matrix, Tensor) else matrix.to(META)
        )
        return matrix

    def _register(self, name: str, write: Writer) -> None:
        self.named[self._own_name(name)].writers.append(write)

    def _divide(self, name: str, axis: int, sections: Sequence[Section]) -> None:
        weight = self.named[self._own_name(name)]
        weight.axis, weight.sections = axis, sections

    def _own_name(self, name: str) -> str:
        for ours, theirs in self._renames.items():
            name = name.replace(ours, theirs)
        return name


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _fits_format(value: Matrix, held: QuantizedWeight) -> bool:
    if isinstance(value, Tensor) or value.format != held.format:
        return False
    return torch.equal(value.scales.to(held.scales.dtype).to(value.scales.dtype), value.scales)


def _copy(target: Tensor, value: Matrix, scale: float = 1.0) -> None:
    target.copy_(dequantize(value))
    if scale != 1:
        target.mul_(scale)
