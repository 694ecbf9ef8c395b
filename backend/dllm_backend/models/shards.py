"""The weight files that count, and which of them each tensor comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dllm_backend.errors import StartupError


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

    def open(self) -> dict[str, Any]:
        """Each tensor's name, with the open file to read it from."""
        found: dict[str, Any] = {}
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
        """What a loader that reads every file, and not the index, could wrongly take."""
        for file, shard in self._shards().items():
            for name in shard.keys():  # noqa: SIM118
                if self.shard_of.get(name, file) != file:
                    return f"{name} in {file}"
        return None

    def _shards(self) -> dict[str, Any]:
        shards = {}
        for name in self.names:
            try:
                # Read, not mapped: mapped pages would stay resident beside the packed copies.
                shards[name] = safe_open(self.folder / name, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise StartupError(
                    f"{name} is damaged or truncated, so fetch it again: {error}"
                ) from None
        return shards
