"""A network's weights, under the checkpoint's names.

A layer may fuse, pack or quantize what it reads. So each name keeps a way to write all the places
that it went to. With tensor parallelism, a layer is built from this rank's slice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn

from dllm_backend.errors import StartupError
from dllm_backend.kernels import linear
from dllm_backend.kernels.linear.base import Neighbours, Projection
from dllm_backend.kernels.linear.input_map import InputMap
from dllm_backend.kernels.linear.quantized import (
    Matrix,
    QuantizedWeight,
    dequantize,
    describe,
)
from dllm_backend.kernels.mixture.experts import Experts, ExpertSizes
from dllm_backend.kernels.mixture.matrices import ExpertMatrices, make_matrices
from dllm_backend.kernels.rowwise import Activation, Gate
from dllm_backend.kernels.selection import Kernels
from dllm_backend.models import parallel
from dllm_backend.models.adapters import AdapterSlots
from dllm_backend.models.quantized.unread import Unread
from dllm_backend.models.slices import INPUTS, OUTPUTS, NamedWeight, Section, Writer
from dllm_backend.models.stored import MISMATCH, StoredTensors
from dllm_backend.validation import unknown_name

HEAD = "lm_head.weight"
META = torch.device("meta")

Lookup = Callable[[Tensor], Tensor]  # token ids -> their rows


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
        self.adapters, self.ranks = adapters, kernels.target.ranks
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

    def names_of(self, weight: str) -> list[str]:
        """Its own, and those of the modules that are tied to it."""
        tied = (k + weight[len(own) :] for k, own in self._tied.items() if weight.startswith(own))
        return [weight, *(name for name in tied if name not in self.named)]

    def check(self, name: str, value: Matrix) -> None:
        """Raises ValueError unless `load` can take it. A tensor's values are not read."""
        if (weight := self.named.get(name)) is None:
            raise ValueError(f"the model has no weight named {name}")
        if weight.input_map:
            raise ValueError(
                f"{name} can't be replaced, since its checkpoint reorders or scales its inputs. "
                "Serve an unquantized checkpoint with the setting quantization"
            )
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
        self.load_slice(name, self.slice(name, value, self.ranks.rank))

    def slice(self, name: str, value: Matrix, rank: int) -> Matrix:
        weight = self.named[name]
        value = dequantize(value) if weight.quantized_as is None else value
        return weight.slice(value, rank, self.ranks.size)

    def load_slice(self, name: str, value: Matrix) -> None:
        for write in self.named[name].writers:
            write(value)

    def share(self, section: Section) -> Section:
        """This rank's part of it."""
        size = len(section.of_rank(self.ranks.rank, self.ranks.size))
        return section._replace(units=size // (section.head_size or 1))

    def own_name(self, name: str) -> str:
        for ours, theirs in self._renames.items():
            name = name.replace(ours, theirs)
        return name

    def has(self, name: str) -> bool:
        return self.stored.holds_matrix(self.own_name(name))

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
        self._fill(target, name, NamedWeight(shape), scale)

    def column_linear(
        self,
        parts: Mapping[str, Sequence[Section]],
        inputs: int,
        *,
        bias: bool = False,
        neighbours: Neighbours = linear.ALONE,
    ) -> Projection:
        """Several stored layers as one, each given with its outputs. Ranks divide the outputs."""
        layers = {
            name: NamedWeight((sum(section.size for section in own), inputs), OUTPUTS, own)
            for name, own in parts.items()
        }
        return self._linear(layers, bias, neighbours)

    def row_linear(
        self,
        name: str,
        outputs: int,
        inputs: Section,
        *,
        bias: bool = False,
        adds: bool = False,
        sums: bool = True,
    ) -> Projection:
        """Ranks divide the inputs. Unless it `sums` their outputs, the caller must."""
        weight = NamedWeight((outputs, inputs.size), INPUTS, [inputs])
        layer = self._linear({name: weight}, bias, Neighbours(adds=adds))
        return parallel.summed(self.ranks, layer) if sums else layer

    def experts(self, name: str, sizes: ExpertSizes, activation: Activation) -> Experts:
        """Each rank has a slice of every expert, so the caller must sum their outputs."""
        count, _, hidden, size = sizes
        inner = Section(size)
        parts = {"gate_proj": [inner], "up_proj": [inner]}
        if self.has(f"{name}.gate_up_proj"):
            parts = {"gate_up_proj": [inner, inner]}
        gate_up = self._experts(name, parts, (count, 2 * size // len(parts), hidden), OUTPUTS)
        down = self._experts(name, {"down_proj": [inner]}, (count, hidden, size), INPUTS)
        own = sizes._replace(inner=self.share(inner).size)
        return Experts(self.kernels, own, gate_up, Gate(self.kernels, own.inner, activation), down)

    def embedding(self, name: str, vocab: int, hidden: int) -> Lookup:
        """It stays in its stored type, since a pass reads only a few of its rows."""
        lookup = self._lookup(name, self._table(name, vocab, hidden))
        return parallel.whole_lookup(self.ranks, Section(vocab), lookup, self.precision.dtype)

    def head(self, name: str, vocab: int, hidden: int) -> parallel.Function:
        head = linear.make_head(self.kernels, self._read(name, _by_token(vocab, hidden)))
        self._register(name, partial(head.load, 0))
        return self._as_head(head, name, vocab, hidden)

    def tied(
        self, name: str, vocab: int, hidden: int, *, soft: bool = False
    ) -> tuple[Lookup, parallel.Function, parallel.Function | None]:
        """An embedding, and the layers that share it: the head, and if `soft` its transpose."""
        table, ranks, tokens = self._table(name, vocab, hidden), self.ranks, Section(vocab)
        head, mix = linear.make_head(self.kernels, table), None
        self._register(name, lambda new: head.load(0, dequantize(new)))
        if soft:
            transpose = linear.SoftEmbedding(self.kernels, table)
            self._register(name, transpose.load)
            self.tensors += transpose.tensors()
            mix = parallel.whole_soft_embedding(ranks, tokens, transpose)
        self.tie(self.own_name(HEAD), self.own_name(name))
        lookup = linear.lookup_in(head) or self._lookup(name, table)
        lookup = parallel.whole_lookup(ranks, tokens, lookup, self.precision.dtype)
        return lookup, self._as_head(head, HEAD, vocab, hidden), mix

    def adopt(self, module: nn.Module, prefix: str = "") -> None:
        """Names the weights of one of transformers' modules, which has loaded them itself."""
        for name, own in module.state_dict().items():
            self.named[prefix + name] = NamedWeight(own.shape, writers=[partial(_copy, own)])
            self.tensors.append(own)

    def _as_head(
        self, head: linear.Linear, name: str, vocab: int, hidden: int
    ) -> parallel.Function:
        self.tensors += head.tensors()
        layers = {self.own_name(name).removesuffix(".weight"): _by_token(vocab, hidden)}
        own: Projection = head
        if self.adapters and self.adapters.covers(layers):
            own = self.adapters.wrap(head, layers, linear.ALONE)
        return parallel.whole_head(self.ranks, Section(vocab), own)

    def _linear(
        self, layers: Mapping[str, NamedWeight], has_bias: bool, neighbours: Neighbours
    ) -> Projection:
        matrices, input_map = self._read_fused(layers)
        sizes, bias = list(map(len, matrices)), None
        if has_bias:
            precision = self.precision
            bias = torch.empty(sum(sizes), dtype=precision.dtype, device=precision.device)
            for (name, weight), own in zip(layers.items(), bias.split(sizes), strict=True):
                self._fill_bias(own, f"{name}.bias", weight)
        stored = {self.own_name(name): weight for name, weight in layers.items()}
        adapters = self.adapters if self.adapters and self.adapters.covers(stored) else None
        fused = Neighbours(adds=neighbours.adds) if adapters else neighbours
        layer = linear.make_fused(self.kernels, matrices, bias, fused, input_map)
        self.tensors += layer.tensors()
        for name, first in zip(layers, accumulate(sizes, initial=0), strict=False):
            self._register(f"{name}.weight", partial(layer.load, first))
        return adapters.wrap(layer, stored, neighbours) if adapters else layer

    def _read_fused(
        self, layers: Mapping[str, NamedWeight]
    ) -> tuple[list[Matrix], InputMap | None]:
        """The parts stay quantized if one map of the inputs serves them all, or none is needed."""
        weights = list(layers.values())
        keeps_map = self.ranks.size == 1 or weights[0].axis == OUTPUTS
        matrices = [
            self._read(f"{k}.weight", own, keeps_map=keeps_map) for k, own in layers.items()
        ]
        if any(own.input_map != weights[0].input_map for own in weights):
            for index, own in enumerate(weights):
                if own.input_map:
                    matrices[index] = own.input_map.fold_into(matrices[index])
                    own.input_map = own.quantized_as = None
        return matrices, weights[0].input_map

    def _fill_bias(self, target: Tensor, name: str, matrix: NamedWeight) -> None:
        if matrix.axis == OUTPUTS:
            self._fill(target, name, NamedWeight(matrix.shape[:1], sections=matrix.sections))
        else:  # the ranks' outputs are summed, so only one may add it
            self._fill(target, name, NamedWeight(matrix.shape[:1]), float(self.ranks.rank == 0))

    def _fill(self, target: Tensor, name: str, weight: NamedWeight, scale: float = 1.0) -> None:
        write = partial(_copy, target, scale=scale)
        write(self._read(name, weight))
        self._register(name, write)

    def _experts(
        self,
        name: str,
        parts: Mapping[str, Sequence[Section]],
        shape: tuple[int, int, int],
        axis: int,
    ) -> ExpertMatrices:
        """Checkpoints store each part as a matrix per expert, or as one tensor of `shape`."""
        count, are_stacked = shape[0], {part: self.has(f"{name}.{part}") for part in parts}

        def matrices(part: str) -> Iterator[Matrix]:
            read = partial(self._read, is_copied=True)
            weight = partial(NamedWeight, axis=axis, sections=parts[part])
            if are_stacked[part]:
                return map(read(f"{name}.{part}", weight(shape)).__getitem__, range(count))
            return (read(f"{name}.{i}.{part}.weight", weight(shape[1:])) for i in range(count))

        layers = make_matrices(self.kernels, zip(*map(matrices, parts), strict=True))
        self.tensors += layers.tensors()

        def load_all(first: int, new: Matrix) -> None:
            for expert in range(count):
                layers.load(expert, first, new[expert])

        first = 0
        for part, sections in parts.items():
            if are_stacked[part]:
                self._register(f"{name}.{part}", partial(load_all, first))
            for i in range(0 if are_stacked[part] else count):
                self._register(f"{name}.{i}.{part}.weight", partial(layers.load, i, first))
            first += sum(self.share(section).size for section in sections)
        return layers

    def _table(self, name: str, vocab: int, hidden: int) -> Tensor:
        return dequantize(self._read(name, _by_token(vocab, hidden))).to(self.precision.device)

    def _lookup(self, name: str, table: Tensor) -> Lookup:
        self._register(name, partial(_copy, table))
        self.tensors.append(table)
        return partial(table.index_select, 0)

    def _read(
        self, name: str, weight: NamedWeight, *, is_copied: bool = False, keeps_map: bool = False
    ) -> Matrix:
        """This rank's slice, as it is stored, which may be quantized."""
        name = self.own_name(name)
        self.named[name] = weight
        if self.stored.is_quantized(name):
            return self._read_quantized(name, weight, keeps_map=keeps_map)
        is_sliced = self._is_sliced(weight)
        take = self.stored.borrow_matrix if is_copied else self.stored.take_matrix
        whole = self.stored.take_view(name) if is_sliced else take(name, weight.shape[-1])
        _check_shape(name, whole, weight)
        if isinstance(whole, Tensor) and not _is_plain(whole):
            raise StartupError(
                f"tensor {name} is {whole.dtype}, but only the weight of a layer can be "
                "quantized, and config.json must then have a quantization_config"
            )
        return self._copy_slice(name, whole) if is_sliced else whole

    def _read_quantized(self, name: str, weight: NamedWeight, *, keeps_map: bool) -> Matrix:
        """If it has an input map that the caller does not keep, it is dequantized."""
        is_sliced = self._is_sliced(weight)
        unread = self.stored.take_quantized(name, weight.shape[-1], as_view=is_sliced)
        _check_shape(name, unread.outline, weight)
        matrix = self._copy_slice(name, unread) if is_sliced else unread.read()
        if keeps_map or not unread.input_map:
            weight.quantized_as, weight.input_map = unread.outline.to(META), unread.input_map
            return matrix
        return matrix if isinstance(matrix, Tensor) else unread.input_map.fold_into(matrix)

    def _is_sliced(self, weight: NamedWeight) -> bool:
        return self.ranks.size > 1 and bool(weight.sections)

    def _copy_slice(self, name: str, whole: Matrix | Unread) -> Matrix:
        try:
            return self.named[name].slice(whole, self.ranks.rank, self.ranks.size).clone()
        except ValueError as error:
            raise StartupError(f"{self.ranks.size} ranks can't divide {name}: {error}") from None

    def _register(self, name: str, write: Writer) -> None:
        self.named[self.own_name(name)].writers.append(write)


def _by_token(vocab: int, hidden: int) -> NamedWeight:
    return NamedWeight((vocab, hidden), OUTPUTS, [Section(vocab)])


def _check_shape(name: str, whole: Matrix, weight: NamedWeight) -> None:
    if whole.shape != weight.shape:
        raise StartupError(
            f"tensor {name} has shape {list(whole.shape)}, not the config's "
            f"{list(weight.shape)}; {MISMATCH}"
        )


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
