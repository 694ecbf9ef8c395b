"""Finds algorithms, families and processors by walking packages, ours and plugins alike."""

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TypeVar

from dllm_backend.errors import StartupError

ENTRY_POINT_GROUP = "dllm_triton.plugins"
BUILT_IN = [f"dllm_backend.{own}" for own in ("algorithms", "models.families", "logits_processors")]

T = TypeVar("T")


class PluginCatalog:
    def __init__(self, plugins: Iterable[str] = ()) -> None:
        installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
        self._classes: dict[type, None] = {}
        for package in dict.fromkeys([*BUILT_IN, *plugins, *(e.module for e in installed)]):
            try:
                found = [cls for module in _walk(package) for cls in _named_classes(module)]
            except Exception as error:
                raise StartupError(f"plugin {package} can't be imported: {error!r}") from error
            if not found:
                raise StartupError(f"plugin {package} defines no class with a `name`")
            self._classes |= dict.fromkeys(found)

    def find(self, base: type[T]) -> dict[str, type[T]]:
        """The subclasses of `base`, by name."""
        found: dict[str, type[T]] = {}
        for cls in self._classes:
            name = vars(cls)["name"]
            if issubclass(cls, base) and found.setdefault(name, cls) is not cls:
                raise StartupError(
                    f"plugin {cls.__module__} takes the name {name!r}, "
                    f"which {found[name].__module__} has already"
                )
        return found


def _walk(name: str) -> Iterator[ModuleType]:
    yield (package := importlib.import_module(name))
    for module in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{name}."):
        if not module.name.endswith(".__main__"):
            yield from _walk(module.name)


def _named_classes(module: ModuleType) -> list[type]:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [cls for cls in classes if cls.__module__ == module.__name__ and "name" in vars(cls)]
