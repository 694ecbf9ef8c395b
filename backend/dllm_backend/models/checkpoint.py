"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from dllm_backend.errors import StartupError

logger = logging.getLogger(__name__)

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
WEIGHT_INDEX = "model.safetensors.index.json"
SINGLE_WEIGHT_FILE = "model.safetensors"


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
        return cls(name, revision, _download(name, revision, SMALL_FILES + ["*.py"] * with_code))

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

    def weight_files(self) -> list[Path]:
        weight_map = self.read_json(WEIGHT_INDEX, optional=True).get("weight_map", {})
        names = sorted(set(weight_map.values())) or [SINGLE_WEIGHT_FILE]
        folder = self.folder
        if (
            not all((folder / n).is_file() for n in names)
            and folder != Path(self.name).expanduser()
        ):
            logger.info("downloading the weights of %s", self.name)
            folder = _download(self.name, self.revision, names)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"{self.name} has no {name}; only safetensors weights load")
        return [folder / name for name in names]


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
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
