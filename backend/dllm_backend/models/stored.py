"""A checkpoint's tensors under their own names. Each is handed out once."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import Matrix, dequantize
from dllm_backend.models.checkpoint import Checkpoint, TensorFile
from dllm_backend.models.quantized.layers import (
    CODES,
    PACKED,
    PARTS,
    UNUSED,
    read_quantized,
    read_stacked,
)
from dllm_backend.models.quantized.schemes import read_schemes
from dllm_backend.models.quantized.unread import Unread

logger = logging.getLogger(__name__)

# Freed memory goes back after this many bytes, or this share of those read so far. That bounds the
# peak, and spares a large model from faulting in the memory of every tensor anew.
TRIM_EVERY_BYTES, TRIM_EVERY_SHARE = 16 << 20, 0.05
MISMATCH = "see that config.json belongs to these safetensors files, and that the family is right"
DERIVED = "rotary_emb.inv_freq", "embeddings.position_ids"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._schemes = read_schemes(checkpoint)
        files = checkpoint.weight_files()
        self.checkpoint, self.folder, self._unread = checkpoint, files.folder, files.open()
        if self._schemes:
            self._unread = {k: v for k, v in self._unread.items() if not UNUSED.search(k)}
        self._all, self._total = self._unread.copy(), len(self._unread)
        self._files = set(self._all.values())
        self._stored_as: dict[str, str] = {}
        self._skipped: tuple[str, ...] = ()
        self._read_bytes, self._trim_at = 0, TRIM_EVERY_BYTES

    def holds(self, name: str) -> bool:
        return name in self._unread

    def holds_matrix(self, name: str) -> bool:
        return self.holds(name) or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        if not self._schemes:
            return False
        if not name.endswith(".weight"):
            return self.holds(f"{name}_scale_inv")  # a stack of experts
        if name not in self._unread:
            return any(self.holds(name.removesuffix("weight") + end) for end in PACKED)
        return self._unread[name].get_slice(self._key(name)).get_dtype() not in FLOAT_TYPES

    def take(self, name: str) -> Tensor:
        return self._count(self._take_file(name).get_tensor(self._key(name)))

    def take_matrix(self, name: str, inputs: int | None = None) -> Matrix:
        """With its scales, if it is quantized. One that needs an InputMap is dequantized."""
        if not self.is_quantized(name):
            return self.take(name)
        unread = self.take_quantized(name, inputs)
        return unread.input_map.fold_into(unread.read()) if unread.input_map else unread.read()

    def take_quantized(self, name: str, inputs: int | None, *, as_view: bool = False) -> Unread:
        """With `as_view`, its codes stay in the file, as by `take_view`."""
        assert self._schemes
        layer, take_codes = name.removesuffix(".weight"), self.take_view if as_view else self.take
        schemes = self._schemes.for_layer(layer)
        if layer == name:
            codes, scales = take_codes(name), self.take(f"{name}_scale_inv")
            return read_stacked(name, codes, scales, schemes, inputs)
        parts = {
            own: (take_codes if own in CODES else self.take)(f"{layer}.{own}")
            for own in PARTS
            if self.holds(f"{layer}.{own}")
        }
        return read_quantized(layer, parts, schemes, inputs)

    def borrow_matrix(self, name: str, inputs: int | None) -> Matrix:
        """For a caller that copies it at once, and keeps nothing of it."""
        if self.is_quantized(name):
            return self.take_matrix(name, inputs)
        return self._count(self._take_file(name).borrow(self._key(name)))

    def take_view(self, name: str) -> Tensor:
        """For a caller that copies a part of it. The rest is never read."""
        return self._count(self._take_file(name).view(self._key(name)))

    def take_outline(self, name: str, inputs: int | None) -> Matrix:
        """Its shape and its kind of type, without reading it unless it is quantized."""
        if self.is_quantized(name):
            return self.take_matrix(name, inputs)
        stored = self._unread.pop(name).get_slice(name)
        dtype = torch.float32 if stored.get_dtype() in FLOAT_TYPES else torch.uint8
        return torch.empty(stored.get_shape(), dtype=dtype, device="meta")

    def names(self) -> Iterator[str]:
        """Matrices come first, so that a caller who takes each never sees their scales."""
        split = (name.rpartition(".") for name in self._unread)
        names = [layer + dot + ("weight" if end in PACKED else end) for layer, dot, end in split]
        yield from [name for name in names if name.endswith(".weight")]
        others = sorted(name for name in self._unread if not name.endswith(".weight"))
        yield from filter(self.holds, others)

    def rewind(self) -> None:
        self._unread = self._all.copy()

    def take_all_dequantized(self) -> Iterator[tuple[str, Tensor]]:
        """For a network that does its own accounting."""
        return ((name, dequantize(self.take_matrix(name))) for name in self.names())

    def merge_ties(self, prefix: str, own_prefix: str, keep: tuple[str, ...] = ()) -> None:
        """A tied tensor may be stored under either name or both. Those ending in `keep` differ."""
        for name, own in self._pairs(prefix, own_prefix, keep):
            # transformers' FP8 drops a tied copy's codes, and leaves its scales unfilled.
            is_stray = name.removesuffix("_scale_inv") not in self._all
            if own not in self._unread:
                self._unread[own], self._stored_as[own] = self._unread[name], name
            elif not is_stray and not self._are_same(name, own):
                raise StartupError(
                    f"the tensors {name} and {own} differ, and this model ties them; save it again "
                    "with the two tied, and quantized alike"
                )
            del self._unread[name]

    def differ(self, prefix: str, other: str) -> bool:
        """Whether both are stored, and are not the same."""
        pairs = self._pairs(prefix, other)
        return bool(self._pairs(other, prefix)) and not all(self._are_same(*own) for own in pairs)

    def skip(self, *prefixes: str) -> None:
        """Accounts for tensors that we have no use for."""
        self._skipped += prefixes
        self._unread = {k: v for k, v in self._unread.items() if not k.startswith(prefixes)}

    def is_unused(self, name: str) -> bool:
        """Old checkpoints also store rotary frequencies and positions, which the config fixes."""
        return name.startswith(self._skipped) or name.endswith(DERIVED)

    def return_memory(self) -> None:
        for file in self._files:
            file.unmap()
        return_freed_memory()

    def check_all_read(self) -> None:
        """It also lets go of the files."""
        self.return_memory()
        left = sorted(name for name in self._unread if not self.is_unused(name))
        # Some quantizers give every layer a bias, which is 0 where the model has none.
        left = [name for name in left if not name.endswith(".bias") or self.take(name).any()]
        if left:
            raise StartupError(
                f"the checkpoint has {len(left)} unexpected tensors, such as {left[0]}; {MISMATCH}"
            )
        self._unread, self._all, self._files = {}, {}, set()

    def _pairs(self, prefix: str, other: str, keep: tuple[str, ...] = ()) -> list[tuple[str, str]]:
        names = (k for k in self._unread if k.startswith(prefix) and not k.endswith(keep))
        return [(name, other + name.removeprefix(prefix)) for name in names]

    def _are_same(self, *names: str) -> bool:
        if not all(map(self.holds, names)):
            return False
        one, other = (self._unread[name].borrow(self._key(name)) for name in names)
        is_same = one.shape == other.shape and torch.equal(one, other.to(one.dtype))
        self.return_memory()
        return is_same

    def _key(self, name: str) -> str:
        return self._stored_as.get(name, name)

    def _take_file(self, name: str) -> TensorFile:
        if name not in self._unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}; {MISMATCH}")
        file = self._unread.pop(name)
        self._report_progress()
        return file

    def _count(self, tensor: Tensor) -> Tensor:
        self._read_bytes = read = self._read_bytes + tensor.nbytes
        if read > self._trim_at:
            self._trim_at = read + max(TRIM_EVERY_BYTES, int(TRIM_EVERY_SHARE * read))
            self.return_memory()
        return tensor

    def _report_progress(self) -> None:
        done = self._total - len(self._unread)
        if self._total > 100 and done * 4 // self._total > (done - 1) * 4 // self._total:
            logger.info("loaded %d of %d tensors", done, self._total)


def return_freed_memory() -> None:
    """Loading frees many temporaries, which glibc would keep resident."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
