"""A checkpoint's files, in a folder or on the Hugging Face hub, and which holds each tensor."""

import json
import logging
import mmap
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dllm_backend.errors import StartupError
from dllm_backend.models.progress import LoggedProgress
from dllm_backend.validation import brief

logger = logging.getLogger(__name__)

MADV_POPULATE_READ = 22
MAPPED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
MAPPED_TYPES |= {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32}
MAPPED_TYPES |= {"I8": torch.int8, "U8": torch.uint8}
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
CONFIG_FILES = ["config.json", "generation_config.json"]
TOKENIZER_SETTINGS = ["tokenizer_config.json", "chat_template.jinja"]
VOCABULARY_FILES = ["tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"]
# Without one of these a model would load, but answer differently. Other missing files raise errors.
ESSENTIAL_FILES = [*CONFIG_FILES, *TOKENIZER_SETTINGS, "tokenizer.json"]
ESSENTIAL_FILES += ["adapter_config.json", "hf_quant_config.json"]
WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"


class TensorFile:
    """It stays the file that was opened, even if another takes its name."""

    def __init__(self, path: Path) -> None:
        self._held = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._held)
        # Read, not mapped, so that a tensor which is kept does not change with the file.
        reader: Any = safe_open(f"/dev/fd/{self._held}", "pt", backend="pread")
        self.keys, self.get_tensor, self.get_slice = (
            reader.keys,
            reader.get_tensor,
            reader.get_slice,
        )

    def view(self, name: str) -> Tensor:
        """Only the parts that are used get read, where `get_slice` would read all of it."""
        entry, (start, end) = self._header[name], self._span(name)
        dtype = MAPPED_TYPES.get(entry["dtype"])
        if dtype is None or start % dtype.itemsize or start == end:
            return cast(Tensor, self.get_tensor(name))
        mapped = memoryview(self._pages)[start:end]
        return torch.frombuffer(mapped, dtype=dtype).view(entry["shape"])

    def borrow(self, name: str) -> Tensor:
        """Spares a copy, for a caller that makes its own of the whole."""
        start, end = self._span(name)
        first = start - start % mmap.PAGESIZE
        # One call is quicker than page faults, but needs Linux 5.14 and a tensor with values.
        with suppress(OSError, ValueError):
            self._pages.madvise(MADV_POPULATE_READ, first, end - first)
        return self.view(name)

    def unmap(self) -> None:
        """Or the pages of borrowed tensors would stay resident."""
        if "_pages" in vars(self):
            self._pages.madvise(mmap.MADV_DONTNEED)

    def _span(self, name: str) -> list[int]:
        return [self._data_start + offset for offset in self._header[name]["data_offsets"]]

    @cached_property
    def _pages(self) -> mmap.mmap:
        return mmap.mmap(self._held, 0, access=mmap.ACCESS_COPY)

    @cached_property
    def _data_start(self) -> int:
        return 8 + int.from_bytes(self._pages[:8], "little")

    @cached_property
    def _header(self) -> Any:
        """safetensors has checked it already, but does not tell where a tensor lies."""
        return json.loads(self._pages[8 : self._data_start])


@dataclass(frozen=True)
class WeightFiles:
    folder: Path
    names: list[str]
    shard_of: Mapping[str, str]  # the index's weight_map, which decides between copies

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def open(self) -> dict[str, TensorFile]:
        """Each tensor's name, with the open file to read it from."""
        found: dict[str, TensorFile] = {}
        stored: set[str] = set()
        for file, shard in self._shards().items():
            stored.update(names := shard.keys())
            counted = [name for name in names if self.shard_of.get(name, file) == file]
            if twice := found.keys() & counted:
                raise StartupError(
                    f"the tensor {min(twice)} is in {file} and in another file; "
                    "add it to the index's weight_map, to say which counts"
                )
            found |= dict.fromkeys(counted, shard)
        if misplaced := stored - found.keys():
            raise StartupError(
                f"the index's weight_map puts the tensor {min(misplaced)} in "
                f"{self.shard_of[min(misplaced)]}, but only another file has it; fetch them again"
            )
        return found

    def stale_copy(self) -> str | None:
        """A duplicate tensor that a loader which ignores the index could take by mistake."""
        for file, shard in self._shards().items():
            for name in shard.keys():  # noqa: SIM118
                if self.shard_of.get(name, file) != file:
                    return f"{name} in {file}"
        return None

    def _shards(self) -> dict[str, TensorFile]:
        shards = {}
        for name in self.names:
            try:
                shards[name] = TensorFile(self.folder / name)
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{name} is damaged or truncated, so fetch it again: {error}"
                ) from None
        return shards


@dataclass(frozen=True)
class Checkpoint:
    name: str
    revision: str | None
    folder: Path

    @classmethod
    def open(
        cls, name: str, revision: str | None = None, *, with_code: bool = False
    ) -> "Checkpoint":
        """Fetches all but the weights, so that an unsupported model is refused before those."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision:
                raise StartupError(f"revision is {revision!r}, but {name} is a folder")
            return cls(name, None, folder)
        if name.startswith(("/", ".", "~")):
            raise StartupError(f"model folder {name} does not exist")
        wanted = SMALL_FILES + ["*.py"] * with_code
        return cls(name, revision, _download(name, revision, wanted, ESSENTIAL_FILES))

    def read_json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_bytes())
        except FileNotFoundError:
            if optional:
                return {}
            raise StartupError(f"{self.name} has no {file}") from None
        except ValueError as error:
            raise StartupError(f"{file} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{file} of {self.name} must hold a JSON object")
        return content

    def token_ids(self, file: str, key: str) -> list[int]:
        content = self.read_json(file, optional=True)
        value = content.get(key)
        if value is None and isinstance(content.get("text_config"), dict):
            value = content["text_config"].get(key)  # of a model that takes images too
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise StartupError(
                f"{key} in {file} is {brief(value)}: write a token id there, or a list of them"
            )
        return ids

    @property
    def published_name(self) -> str:
        """A path or id that ends in the model's name, even for `.` or a snapshot in a hub cache."""
        if not self._is_local:
            return self.name
        folder = Path(os.path.abspath(self.folder))
        return str(folder.parents[1] if folder.parent.name == "snapshots" else folder)

    def weight_files(self) -> WeightFiles:
        """In transformers' order: the file that the config names, the single file, the index."""
        named = self.read_json("config.json", optional=True).get("transformers_weights")
        choices = [str(named)] if named else [SINGLE_WEIGHT_FILE, WEIGHT_INDEX]
        folder = self._with_files(choices[:1])
        chosen = next((name for name in choices if (folder / name).is_file()), None)
        if chosen is None or not chosen.endswith((".safetensors", ".safetensors.index.json")):
            raise StartupError(
                f"{self.name} has no {' or '.join(choices)}: only safetensors weights load, "
                "which transformers' save_pretrained writes"
            )
        if chosen.endswith(".safetensors"):
            return WeightFiles(folder, [chosen], {})
        shard_of = self.read_json(chosen).get("weight_map")
        if not isinstance(shard_of, dict) or {*map(type, shard_of.values())} != {str}:
            raise StartupError(f"weight_map in {chosen} must give each tensor's file")
        names = sorted(set(shard_of.values()))
        folder = self._with_files(names)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(
                    f"{self.name} has no {name}, which weight_map in {chosen} names; fetch it again"
                )
        return WeightFiles(folder, names, shard_of)

    def has_weights(self) -> bool:
        return bool(self._present([WEIGHT_INDEX])) or self.fetch(SINGLE_WEIGHT_FILE).is_file()

    def fetch(self, file: str) -> Path:
        """Where the file is, if the checkpoint has it."""
        return self._with_files([file]) / file

    def part(self, folder: str) -> "Checkpoint":
        """One of its folders, whose files must have been fetched."""
        return Checkpoint(str(self.folder / folder), None, self.folder / folder)

    def config_files(self) -> list[Path]:
        return self._present([*CONFIG_FILES, "preprocessor_config.json", "processor_config.json"])

    def tokenizer_files(self) -> list[Path]:
        vocabulary = self._present(["tokenizer.json"]) or self._present(VOCABULARY_FILES)
        return vocabulary + self._present(TOKENIZER_SETTINGS)

    def _present(self, names: list[str]) -> list[Path]:
        return [self.folder / name for name in names if (self.folder / name).is_file()]

    @property
    def _is_local(self) -> bool:
        return self.folder == Path(self.name).expanduser()

    def _with_files(self, names: list[str]) -> Path:
        if self._is_local or all((self.folder / name).is_file() for name in names):
            return self.folder
        logger.info("looking for %s of %s on the hub", brief(names), self.name)
        return _download(self.name, self.revision, names, names)


def _download(name: str, revision: str | None, wanted: list[str], needed: list[str]) -> Path:
    """Where the hub can't be reached, a cache that has the `needed` files will do."""
    download = partial(snapshot_download, name, revision=revision, tqdm_class=LoggedProgress)
    try:
        try:
            return Path(download(allow_patterns=wanted))
        except hub_errors.LocalEntryNotFoundError as error:
            if not hasattr(error, "snapshot_path"):  # nothing of it is cached
                raise
            return Path(download(allow_patterns=needed, local_files_only=True))
    except hub_errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub and set HF_TOKEN"
    except hub_errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        cause = (
            "there is no such folder, and no such model on the hub (a private one needs HF_TOKEN)"
        )
    except hub_errors.LocalEntryNotFoundError as error:
        reason = _first_line(error.__cause__ or error)
        cause = f"it is not a folder or in the cache, and the hub did not supply it ({reason})"
    except Exception as error:  # the hub client lets its HTTP library's own errors through
        cause = f"the download failed ({_first_line(error)})"
    raise StartupError(f"can't load model {name!r}: {cause}")


def _first_line(error: BaseException) -> str:
    return next((line for line in str(error).splitlines() if line), type(error).__name__)
