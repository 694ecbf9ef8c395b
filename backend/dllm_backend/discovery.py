"""Finds algorithms and families by walking a package, so that adding one is adding a file."""

import importlib
import pkgutil
from typing import TypeVar

T = TypeVar("T")


def find_subclasses(package_name: str, base: type[T]) -> dict[str, type[T]]:
    """The package's subclasses of `base` that set a `name`, by that name."""
    package = importlib.import_module(package_name)
    found: dict[str, type[T]] = {}
    for module in pkgutil.walk_packages(package.__path__, f"{package_name}."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, type) and issubclass(value, base) and "name" in vars(value):
                found[vars(value)["name"]] = value
    return found
