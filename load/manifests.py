"""Checks the custom resources in deploy/ against the schemas in their projects' CRD files."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from load.environment import ROOT

MANIFESTS = ROOT / "deploy/inference-extension/pool.yaml", ROOT / "deploy/kserve/runtime.yaml"


def documents(files: Iterable[Path]) -> list[Any]:
    return [own for file in files for own in yaml.load_all(file.read_bytes(), Loader) if own]


class Loader(yaml.CSafeLoader):  # type: ignore[misc]
    """CRDs have a bare `=` in their enums, which YAML 1.1 gives a type of its own."""


Loader.add_constructor("tag:yaml.org,2002:value", Loader.construct_scalar)


def _strict(schema: Any) -> Any:
    """Kubernetes would drop a misspelled field without a word."""
    if not isinstance(schema, dict):
        return schema
    own = schema | {key: _strict(schema[key]) for key in schema.keys() & {"items"}}
    if "properties" in schema:
        own["properties"] = {name: _strict(inner) for name, inner in schema["properties"].items()}
        own.setdefault("additionalProperties", False)
    return own


def faults(manifests: list[Any], definitions: list[Any]) -> Iterator[str]:
    schemas = {
        (f"{spec['group']}/{version['name']}", spec["names"]["kind"]): version["schema"]
        for spec in (own["spec"] for own in definitions)
        for version in spec["versions"]
    }
    for manifest in manifests:
        if not (schema := schemas.get((manifest["apiVersion"], kind := manifest["kind"]))):
            yield f"{kind}: no file defines it"
            continue
        validator = jsonschema.Draft4Validator(_strict(schema["openAPIV3Schema"]))
        yield from (
            f"{kind} {own.json_path}: {own.message}" for own in validator.iter_errors(manifest)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crds", nargs="+", type=Path)
    if found := list(faults(documents(MANIFESTS), documents(parser.parse_args().crds))):
        sys.exit("\n".join(found))
    print("They are valid.")
