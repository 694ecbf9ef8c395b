"""The algorithms that the served family can use, and a request's choice among them."""

from collections.abc import Collection, Mapping
from typing import Any

from dllm_backend.algorithms.base import Algorithm, CanvasKind
from dllm_backend.errors import InvalidRequest
from dllm_backend.validation import brief, parse_fields


class AlgorithmRegistry:
    """A parameter comes from the request, else the server, the family or the algorithm."""

    def __init__(
        self,
        known: Mapping[str, type[Algorithm]],
        family: str,
        kinds: Collection[CanvasKind],
        family_defaults: Mapping[str, Mapping[str, Any]],
        default: str,
        config: Mapping[str, Any],
    ) -> None:
        self.parameter_names = {name for cls in known.values() for name in cls.model_fields}
        self._family = family
        self._defaults = {
            cls: dict(family_defaults.get(name, {}))
            for name, cls in known.items()
            if cls.canvas_kind in kinds and _required(cls) <= set(family_defaults.get(name, ()))
        }
        self._defaults[self._find(default)] |= config
        self.default = self._build(self._find(default), {})

    def choose(self, name: object, parameters: Mapping[str, Any]) -> Algorithm:
        if name is None and not parameters:
            return self.default
        return self._build(type(self.default) if name is None else self._find(name), parameters)

    def describe(self) -> dict[str, dict[str, Any]]:
        """Each one's parameters, as JSON schemas with this server's defaults. Its own is first."""
        described = {}
        for cls in dict.fromkeys([type(self.default), *self._defaults]):
            schemas, values = (
                cls.model_json_schema()["properties"],
                self._build(cls, {}).model_dump(),
            )
            described[cls.name] = {
                k: _with_bounds(schemas[k]) | {"default": values[k]} for k in values
            }
        return described

    def _find(self, name: object) -> type[Algorithm]:
        for cls in self._defaults:
            if name in (cls.name, cls.__name__, *cls.aliases):  # SGLang's spellings among them
                return cls
        usable = ", ".join(cls.name for cls in self._defaults)
        raise InvalidRequest(f"algorithm is {brief(name)}: {self._family} models can use {usable}")

    def _build(self, cls: type[Algorithm], parameters: Mapping[str, Any]) -> Algorithm:
        return parse_fields(cls, {**self._defaults[cls], **parameters}, f"{cls.name} parameter")


def _with_bounds(schema: Mapping[str, Any]) -> dict[str, Any]:
    """pydantic leaves its own names on the bounds of a type that has a validator."""
    names = {"ge": "minimum", "gt": "minimum", "le": "maximum", "lt": "maximum"}
    return {names.get(key, key): value for key, value in schema.items()}


def _required(cls: type[Algorithm]) -> set[str]:
    return {name for name, field in cls.model_fields.items() if field.is_required()}
