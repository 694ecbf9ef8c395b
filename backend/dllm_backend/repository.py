"""What the models of one repository need to know of each other."""

import contextlib
import logging
from pathlib import Path

from dllm_backend.settings import Settings, load_settings, read_file

logger = logging.getLogger(__name__)

DEFAULT_NAME, SYNC_SUFFIX = "dllm", "_sync"
# These say which model it is. Given to all of a repository, they would make its models one.
IDENTITY = ("model", "revision", "tokenizer", "family", "chat_template", "served_model_name")


def settings_files(repository: Path) -> dict[str, Path]:
    """The model.json of each of our models, by name. Triton serves the highest version."""
    files = [file for file in repository.glob("*/*/model.json") if _is_ours(file.parent)]
    files.sort(key=lambda file: (file.parents[1].name, int(file.parent.name)))
    return {file.parents[1].name: file for file in files}


def load_model_settings(file: Path) -> Settings:
    """Variables apply to every model of the repository, unless they could make two the same."""
    files = settings_files(file.parents[2]).values()
    is_one_of_several = len(files) > 1 and any(map(_names_its_model, files))
    return load_settings(file, fixed=IDENTITY if is_one_of_several else ())


def forwarding_target(folder: Path, configured: str) -> str:
    """A pair that was copied under another name still has the first pair's target."""
    twin = folder.name.removesuffix(SYNC_SUFFIX)
    if (
        configured != DEFAULT_NAME
        or twin == configured
        or twin not in settings_files(folder.parent)
    ):
        return configured
    logger.warning("%s forwards to %s, though its target says %s", folder.name, twin, configured)
    return twin


def _is_ours(version: Path) -> bool:
    with contextlib.suppress(OSError):
        return version.name.isdecimal() and b"dllm_backend" in (version / "model.py").read_bytes()
    return False


def _names_its_model(file: Path) -> bool:
    with contextlib.suppress(ValueError):  # which that model reports when it loads
        return any(map(read_file(file).get, IDENTITY))
    return True
