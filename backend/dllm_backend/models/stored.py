"""A checkpoint's tensors under their own names. Each is handed out once."""

import contextlib
import ctypes
import logging
from collections.abc import Iterator

from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.kernels.linear.quantized import Matrix, dequantize
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.quantized import UNUSED, read_quantized, read_schemes

logger = logging.getLogger(__name__)

# Freed memory goes back after this many bytes, or this share of those read so far. That bounds the
# peak, and spares a large model from faulting in the memory of every tensor anew.
TRIM_EVERY_BYTES, TRIM_EVERY_SHARE = 16 << 20, 0.05
MISMATCH = "see that config.json belongs to these safetensors files, and that the family is right"
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._schemes = read_schemes(checkpoint)
        files = checkpoint.weight_files()
        self.folder, self._unread = files.folder, files.open()
        if self._schemes:
            self._unread = {
                k: v for k, v in self._unread.items() if k.rpartition(".")[2] not in UNUSED
            }
        self._total = len(self._unread)
        self._read_bytes, self._trim_at = 0, TRIM_EVERY_BYTES

    def holds(self, name: str) -> bool:
        return name in self._unread

    def holds_matrix(self, name: str) -> bool:
        return self.holds(name) or self.holds(f"{name}_packed")

    def take(self, name: str) -> Tensor:
        if name not in self._unread:
            raise StartupError(f"the checkpoint lacks the tensor {name}; {MISMATCH}")
        tensor: Tensor = self._unread.pop(name).get_tensor(name)
        self._report_progress()
        self._read_bytes = read = self._read_bytes + tensor.nbytes
        if read > self._trim_at:
            self._trim_at = read + max(TRIM_EVERY_BYTES, int(TRIM_EVERY_SHARE * read))
            _return_freed_memory()
        return tensor

    def take_matrix(self, name: str, inputs: int | None = None) -> Matrix:
        """With its scales, if it is quantized."""
        if self._schemes and self._is_quantized(name):
            layer = name.removesuffix(".weight")
            return read_quantized(self, layer, self._schemes.of(layer), inputs)
        return self.take(name)

    def take_all_dequantized(self) -> Iterator[tuple[str, Tensor]]:
        """For a network that does its own accounting."""
        weights = [name.removesuffix("_packed") for name in self._unread]
        for name in [name for name in weights if name.endswith(".weight")]:
            yield name, dequantize(self.take_matrix(name))
        for name in list(self._unread):
            yield name, self.take(name)

    def skip(self, *prefixes: str) -> None:
        """Accounts for tensors that we have no use for."""
        self._unread = {k: v for k, v in self._unread.items() if not k.startswith(prefixes)}

    def check_all_read(self) -> None:
        """It also lets go of the files."""
        _return_freed_memory()
        # Old checkpoints store the rotary frequencies, which the config already fixes.
        left = sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq"))
        if left:
            raise StartupError(
                f"the checkpoint has {len(left)} unexpected tensors, such as {left[0]}; {MISMATCH}"
            )
        self._unread = {}

    def _is_quantized(self, name: str) -> bool:
        if name not in self._unread:
            return self.holds(f"{name}_packed")
        is_float = self._unread[name].get_slice(name).get_dtype() in FLOAT_TYPES
        return name.endswith(".weight") and not is_float

    def _report_progress(self) -> None:
        done = self._total - len(self._unread)
        if self._total > 100 and done * 4 // self._total > (done - 1) * 4 // self._total:
            logger.info("loaded %d of %d tensors", done, self._total)


def _return_freed_memory() -> None:
    """Loading frees many temporaries, which glibc would keep resident."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
