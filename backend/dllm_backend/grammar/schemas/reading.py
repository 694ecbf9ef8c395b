"""Questions about a schema. It may be malformed: compiling it is what reports that."""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
HOLD_DATA = ("const", "enum", "default", "examples", "dependentRequired")
HOLD_NAMES = ("properties", "patternProperties", "dependencies", "dependentSchemas", *DEFINITIONS)
ANNOTATIONS = {"title", "description", "$comment", "default", "examples", "deprecated", "$schema"}
NAMED_REF = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


def parts(value: object) -> Iterator[Schema]:
    """A constant, or a property's name, is never taken for a schema or a keyword."""
    if isinstance(value, list):
        for item in value:
            yield from parts(item)
    elif isinstance(value, dict):
        yield value
        for key, inner in value.items():
            if key not in HOLD_DATA:
                yield from parts(list(mapping(inner).values()) if key in HOLD_NAMES else inner)


def mapping(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def properties(schema: object) -> Schema:
    return mapping(mapping(schema).get("properties"))


def count_optional(schema: Schema) -> int:
    """Its properties that may be left out, with those that an `allOf` adds."""
    others = schema.get("allOf")
    merged = [schema, *map(mapping, others if isinstance(others, list) else ())]
    lists = [own["required"] for own in merged if isinstance(own.get("required"), list)]
    required = {str(name) for names in lists for name in names}
    return len({name for own in merged for name in properties(own)} - required)


def constraints(schema: object) -> Schema:
    """Its keywords, less those that say nothing about a value."""
    return {k: v for k, v in mapping(schema).items() if k not in (*ANNOTATIONS, *DEFINITIONS)}


def members(schema: object) -> list[tuple[str, object, bool]] | None:
    """For an object that is no more than its properties: each, with whether it is required."""
    own, named = constraints(schema), properties(schema)
    required, is_closed = own.pop("required", []), own.pop("additionalProperties", True) is False
    if own.pop("type", None) != "object" or own.keys() - {"properties"} or not (named or is_closed):
        return None
    if not isinstance(required, list) or not set(map(str, required)) <= named.keys():
        return None
    return [(key, inner, key in required) for key, inner in named.items() if inner is not False]


def words(schema: object) -> list[str]:
    """The texts that it allows, if it is no more than a list of those."""
    own = constraints(schema)
    listed = [own.pop("const")] if "const" in own else own.pop("enum", None)
    is_plain = own in ({}, {"type": "string"}) and isinstance(listed, list)
    return listed if is_plain and all(isinstance(word, str) for word in listed) else []


def types(schema: object) -> set[str]:
    """Those that it names, itself or in an `anyOf`."""
    own = mapping(schema)
    named, options = own.get("type", []), own.get("anyOf")
    found = set(map(str, named if isinstance(named, list) else [named]))
    return found.union(*map(types, options if isinstance(options, list) else ()))


def resolve(root: Schema, ref: object) -> object:
    match = NAMED_REF.fullmatch(str(ref))
    return mapping(root.get(match[1])).get(match[2]) if match else None


def followed(root: Schema, schema: object) -> Schema:
    """The constraints of a schema, or of the one that it only refers to."""
    own = constraints(schema)
    return constraints(resolve(root, own["$ref"])) if own.keys() == {"$ref"} else own


def has_only_named_refs(root: Schema) -> bool:
    """Then a part of it means the same when taken out with `inside`."""
    return all(resolve(root, part["$ref"]) is not None for part in parts(root) if "$ref" in part)


def inside(root: Schema, part: object) -> Schema:
    """A part as a schema of its own."""
    own = part if isinstance(part, dict) else {"allOf": [part]}
    has_refs = any("$ref" in inner for inner in parts(own))
    return own | {key: root[key] for key in DEFINITIONS if key in root and has_refs}


def also(schema: Schema, rule: Schema) -> None:
    """Adds a rule that must hold besides."""
    if isinstance(others := schema.setdefault("allOf", []), list):
        others.append(rule)
