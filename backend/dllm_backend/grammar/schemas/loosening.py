"""Rules that no grammar can ensure. They are taken out, and checked when the answer has ended."""

import json
from itertools import combinations

from dllm_backend.grammar.schemas.formats import CHECKED_AFTERWARDS
from dllm_backend.grammar.schemas.reading import Schema, also, constraints, followed

MAX_SET_MEMBERS = 8
BEYOND_GRAMMARS = {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
BEYOND_GRAMMARS |= {"not", "if", "then", "else", "propertyNames", "unevaluatedProperties"}
BEYOND_GRAMMARS |= {"dependencies", "dependentRequired", "dependentSchemas"}


def list_sets(part: Schema, root: Schema) -> None:
    """A set from a small enum needs no check: its subsets are listed, each in the enum's order."""
    items = followed(root, part.get("items"))
    values = items.get("enum", [False, True] if items.get("type") == "boolean" else None)
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    elif part.get("uniqueItems") and part.get("type") == "array" and isinstance(values, list):
        distinct = list({json.dumps(value): value for value in values}.values())
        if len(distinct) <= MAX_SET_MEMBERS and "prefixItems" not in part:
            sizes = range(len(distinct) + 1)
            also(part, {"enum": [list(own) for n in sizes for own in combinations(distinct, n)]})
            del part["uniqueItems"]


def _drop_keywords(part: Schema) -> None:
    for keyword in BEYOND_GRAMMARS & part.keys():
        del part[keyword]
    if str(part.get("format")) in CHECKED_AFTERWARDS:
        del part["format"]


def _allow_overlap(part: Schema) -> None:
    if "oneOf" in part and "anyOf" in part:
        also(part, {"anyOf": part.pop("oneOf")})
    elif "oneOf" in part:
        part["anyOf"] = part.pop("oneOf")


def _drop_counts(part: Schema) -> None:
    for keyword in ("minProperties", "maxProperties"):
        part.pop(keyword, None)


def _drop_beside_refs(part: Schema) -> None:
    """llguidance can't join a recursive reference with other rules."""
    if "$ref" in part:
        for keyword in constraints(part).keys() - {"$ref", "$id", "id"}:
            del part[keyword]


STAGES = _drop_keywords, _allow_overlap, _drop_counts, _drop_beside_refs
