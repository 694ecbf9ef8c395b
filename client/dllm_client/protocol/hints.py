"""Hints for a misspelt name."""

import difflib
from collections.abc import Iterable


def nearest(name: str, valid: Iterable[str], likeness: float = 0.7) -> str | None:
    """None if no valid name is near. Case, and hyphens for underscores, make no distance."""
    names = {_plain(own): own for own in valid}
    found = difflib.get_close_matches(_plain(name[:80]), names, n=1, cutoff=likeness)
    return names[found[0]] if found else None


def hint(name: str, valid: Iterable[str]) -> str:
    return f"; the nearest valid one is {found!r}" if (found := nearest(name, valid)) else ""


def _plain(name: str) -> str:
    return name.lower().replace("-", "_").lstrip("_")
