"""How a part of the check hands its figures over."""

import json
import os
from pathlib import Path

_figures: dict[str, object] = {}


def note(name: str, value: object, *, prints: bool = True) -> None:
    """Saves the figure at once, since the part may be stopped."""
    _figures[name] = value
    if prints:
        print(f"{name}: {json.dumps(value)}")
    if file := os.environ.get("GPU_CHECK_FIGURES"):
        (partial := Path(f"{file}.partial")).write_text(json.dumps(_figures), "utf-8")
        partial.replace(file)
