"""The algorithms that the served family can use, and a request's choice among them."""

from collections.abc import Mapping
from typing import Any

from dllm_backend.algorithms.base import Algorithm, CanvasKind
from dllm_backend.discovery import find_subclasses
from dllm_backend.validation import brief, parse_fields


class AlgorithmMenu:
    def __init__(
        self, family: str, canvas_kind: CanvasKind, default: str, config: Mapping[str, Any]
    ) -> None:
        known = find_subclasses("dllm_backend.algorithms", Algorithm)
        self._family = family
        self._usable = {n: cls for n, cls in known.items() if cls.canvas_kind == canvas_kind}
        self.parameter_names = {name for cls in known.values() for name in cls.model_fields}
        self.default = self._build(self._find(default), config)

    def choose(self, name: object, parameters: Mapping[str, Any]) -> Algorithm:
        """The server's configuration applies only to the algorithm that it was written for."""
        cls = type(self.default) if name is None else self._find(name)
        if cls is not type(self.default):
            return self._build(cls, parameters)
        return (
            self._build(cls, {**dict(self.default), **parameters}) if parameters else self.default
        )

    def _find(self, name: object) -> type[Algorithm]:
        for cls in self._usable.values():
            if name in (cls.name, cls.__name__):  # the class names are SGLang's spellings
                return cls
        raise ValueError(
            f"algorithm is {brief(name)}: {self._family} models can use {', '.join(self._usable)}"
        )

    @staticmethod
    def _build(cls: type[Algorithm], parameters: Mapping[str, Any]) -> Algorithm:
        return parse_fields(cls, parameters, f"{cls.name} parameter")
