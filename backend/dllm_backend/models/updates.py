"""New values for a loaded model's weights. All are checked first, and then written one by one."""

import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dllm_backend.kernels.linear.quantized import Matrix, dequantize
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.stored import StoredTensors, return_freed_memory
from dllm_backend.models.weights import Weights
from dllm_backend.validation import brief


class Update(ABC):
    """`check` raises ValueError or StartupError, and changes nothing."""

    targets: dict[str, str]  # the weight that each given name is for

    def check(self, weights: Weights) -> None:
        self.targets = {}
        first_names: dict[str, str] = {}
        copies = []  # a trainer's state has a tied weight under each of its names
        for name in self._names():
            if (target := weights.find(name)) is None:
                continue
            weights.check(target, self._outline(name, weights.named[target].shape))
            if (first := first_names.setdefault(target, name)) == name:
                self.targets[name] = target
            else:
                copies.append((first, name, weights.named[target].shape))
        if not self.targets:
            raise ValueError("it has none of the model's weights")
        for *names, shape in copies:
            self._rewind()
            one, other = (dequantize(self._read(str(name), shape)) for name in names)
            if not torch.equal(one, other):
                raise ValueError(f"{names[0]} and {names[1]} differ, and this model ties them")

    def apply(self, weights: Weights, load: Callable[[str, Matrix], None]) -> None:
        """`load` writes one weight, on every rank."""
        self._rewind()
        for name, target in self.targets.items():
            load(target, self._read(name, weights.named[target].shape))
        return_freed_memory()

    @abstractmethod
    def _names(self) -> Iterable[str]: ...

    @abstractmethod
    def _outline(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """Its shape and format, without its values if those would have to be read."""

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> Matrix: ...

    def _rewind(self) -> None:  # noqa: B027
        """Lets each tensor be read once more."""


class FolderUpdate(Update):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = StoredTensors(checkpoint)

    def _names(self) -> Iterator[str]:
        return self._stored.names()

    def _outline(self, name: str, shape: tuple[int, ...]) -> Matrix:
        return self._stored.take_outline(name, shape[-1] if shape else None)

    def _read(self, name: str, shape: tuple[int, ...]) -> Matrix:
        return self._stored.borrow_matrix(name, shape[-1] if shape else None)

    def _rewind(self) -> None:
        self._stored.rewind()


class TensorUpdate(Update):
    """A generator may make each tensor as it goes, or use one buffer for all. So what it yields
    waits in a temporary file, unless that is a module's own parameter.
    """

    def __init__(self, pairs: Any) -> None:
        self._tensors: dict[str, Tensor] = {}  # with no values, if those are in the file
        self._offsets: dict[str, int] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        pairs = pairs.items() if isinstance(pairs, Mapping) else pairs
        if not isinstance(pairs, Iterable):
            raise ValueError(f"it is {brief(pairs)}, and no folder or (name, tensor) pairs")
        for pair in pairs:
            name, tensor = _named_tensor(pair)
            if name in self._tensors:
                raise ValueError(f"it has {brief(name)} twice")
            is_held = isinstance(pairs, Collection) or isinstance(tensor, nn.Parameter)
            self._tensors[name] = tensor.detach() if is_held else self._spill(name, tensor.detach())

    def _spill(self, name: str, tensor: Tensor) -> Tensor:
        self._offsets[name] = self._file.tell()
        self._file.write(_bytes_of(tensor.cpu().contiguous()))
        return tensor.to("meta")

    def _names(self) -> Iterable[str]:
        return self._tensors

    def _outline(self, name: str, shape: tuple[int, ...]) -> Matrix:
        return self._tensors[name]

    def _read(self, name: str, shape: tuple[int, ...]) -> Matrix:
        tensor = self._tensors[name]
        if name in self._offsets:
            self._file.seek(self._offsets[name])
            self._file.readinto(_bytes_of(tensor := torch.empty(shape, dtype=tensor.dtype)))
        return tensor


def _named_tensor(pair: object) -> tuple[str, Tensor]:
    match pair:
        case str(name), np.ndarray() as array:
            return name, torch.as_tensor(np.ascontiguousarray(array))
        case str(name), Tensor() as tensor:
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if not is_plain or tensor.is_meta:
                raise ValueError(f"{brief(name)} is sharded, sparse or empty; send its full tensor")
            return name, tensor
    raise ValueError(f"it holds {brief(pair)}, which is no pair of a name and a tensor")


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
