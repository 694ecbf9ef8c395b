"""Writes a model repository: the packaged models, with the given settings."""

import json
import re
import shutil
from pathlib import Path

from dllm_backend.errors import StartupError
from dllm_backend.repository import DEFAULT_NAME, SYNC_SUFFIX
from dllm_backend.settings import PATH_SETTINGS, Settings
from dllm_backend.validation import brief

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the repository inside the package. A checkout has it at the top.
TEMPLATE = next(
    folder / "model_repository"
    for folder in (_PACKAGE, _PACKAGE.parents[1])
    if (folder / "model_repository").is_dir()
)
SETTINGS_FILE = Path("dllm/1/model.json")
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")  # it goes into paths and URLs


def write_repository(folder: Path, settings: Settings, name: str = DEFAULT_NAME) -> None:
    """Adds a pair of models to whatever the folder holds."""
    if not MODEL_NAME.fullmatch(name) or name.endswith(SYNC_SUFFIX):
        raise StartupError(
            f"--name is {brief(name)}: it must be up to 128 letters, digits, dots, hyphens and "
            f"underscores, start with a letter or a digit, and not end in {SYNC_SUFFIX}"
        )
    values = settings.model_dump(exclude_unset=True)
    for key, exists in PATH_SETTINGS.items():
        # tritonserver may run from anywhere.
        if values.get(key) and exists(path := Path(values[key]).expanduser()):
            values[key] = str(path.absolute())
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
