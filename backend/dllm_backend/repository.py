"""A model repository: writing one, and what its models need to know of each other."""

import contextlib
import json
import logging
import re
import shutil
from pathlib import Path

from dllm_backend.errors import StartupError
from dllm_backend.settings import (
    Settings,
    load_settings,
    read_file,
    with_whole_paths,
)
from dllm_backend.validation import brief

logger = logging.getLogger(__name__)

DEFAULT_NAME, SYNC_SUFFIX = "dllm", "_sync"
# These say which model it is. Given to all of a repository, they would make its models one.
IDENTITY = ("model", "revision", "tokenizer", "family", "chat_template", "served_model_name")
# A wheel carries the repository inside the package. A checkout has it at the top.
_HOMES = Path(__file__).parent, Path(__file__).parents[2]
TEMPLATE = next(filter(Path.is_dir, (own / "model_repository" for own in _HOMES)))
SETTINGS_FILE = Path("dllm/1/model.json")
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")  # it goes into paths and URLs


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
    is_copy = configured == DEFAULT_NAME and twin != configured
    if not is_copy or twin not in settings_files(folder.parent):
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


def write_repository(folder: Path, settings: Settings, name: str = DEFAULT_NAME) -> None:
    """Adds a pair of models to whatever the folder holds."""
    if not MODEL_NAME.fullmatch(name) or name.endswith(SYNC_SUFFIX):
        raise StartupError(
            f"--name is {brief(name)}: it must be up to 128 letters, digits, dots, hyphens and "
            f"underscores, start with a letter or a digit, and not end in {SYNC_SUFFIX}"
        )
    # tritonserver may run from anywhere.
    values = with_whole_paths(settings).model_dump(exclude_unset=True)
    copies = {TEMPLATE / (DEFAULT_NAME + end): folder / (name + end) for end in ("", SYNC_SUFFIX)}
    try:
        for copy in filter(Path.exists, copies.values()):
            raise StartupError(f"{copy} exists; remove it, or choose another --name or folder")
        for model, copy in copies.items():
            shutil.copytree(model, copy, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / name / "1/model.json").write_text(json.dumps(values, indent=2) + "\n", "utf-8")
        config = folder / (name + SYNC_SUFFIX) / "config.pbtxt"
        text = config.read_text("utf-8").replace(f'value: "{DEFAULT_NAME}"', f'value: "{name}"')
        config.write_text(text, "utf-8")
    except OSError as error:
        raise StartupError(f"can't write {folder}: {error.strerror or error}") from None
