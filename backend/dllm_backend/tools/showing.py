"""Ways to hand a tool to a chat template, so that the model sees the whole of its schema.

Most templates write a schema as JSON. Gemma's follows only a few keywords, and drops the others.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from dllm_backend.grammar import schemas
from dllm_backend.grammar.schemas import DEFINITIONS, Schema
from dllm_backend.tools.syntaxes.base import write_json

Function = dict[str, Any]  # its name, description and parameters
Way = Callable[[Function], Function]

MAX_INLINED, MAX_DEPTH = 256, 16  # references; definitions that use each other would multiply
NULL = {"type": "null"}
# It has a word in each place that a template might not reach.
PROBE: Function = {
    "name": "probe",
    "description": "probe_tool",
    "parameters": {
        "type": "object",
        "properties": {
            "a": {"anyOf": [{"$ref": "#/$defs/A"}, NULL]},
            "b": {"type": "string", "pattern": "probe_pattern"},
            "c": {"type": "array", "items": {"$ref": "#/$defs/A"}, "default": ["probe_default"]},
        },
        "$defs": {"A": {"type": "object", "properties": {"probe_key": {"enum": ["probe_word"]}}}},
    },
}
PROBE_WORDS = "probe_pattern", "probe_default", "probe_key", "probe_word"


def choose_way(render: Callable[[Function], str]) -> Way:
    """The first that loses nothing. `render` gives a prompt that has this one tool."""
    for way in (dict, simplified):
        text = render(way(PROBE))
        if all(word in text for word in PROBE_WORDS):
            return way
    lists_tools = PROBE["description"] in text
    return described if lists_tools else dict


def simplified(function: Function) -> Function:
    """With only type, properties, required, items, enum and nullable. The rest is described."""
    root = schemas.mapping(function.get("parameters"))
    if not root:
        return function
    whole = _inlined(root, root, (), itertools.count())
    if any("$ref" in part for part in schemas.parts(whole)):
        whole |= {key: root[key] for key in DEFINITIONS if key in root}
    parameters = _plain({"type": "object"} | whole)
    texts = function.get("description"), parameters.pop("description", None)
    return function | {"description": _sentences(*texts), "parameters": parameters}


def described(function: Function) -> Function:
    """For a template that can't follow even those."""
    schema = f"The JSON schema of its arguments: {write_json(function.get('parameters') or {})}"
    description = _sentences(function.get("description"), schema)
    return simplified(function) | {"description": description}


def _inlined(schema: Any, root: Schema, inside: tuple[object, ...], count: Iterator[int]) -> Any:
    """With each reference replaced by its definition, unless it leads back into itself."""
    if isinstance(schema, list):
        return [_inlined(item, root, inside, count) for item in schema]
    if not isinstance(schema, dict):
        return schema
    own = {}
    for key, value in schema.items():
        if key in schemas.DATA_KEYWORDS:
            own[key] = value
        elif key not in DEFINITIONS:
            is_named = key in schemas.NAMED_SCHEMAS and isinstance(value, dict)
            inner = _inlined(list(value.values()) if is_named else value, root, inside, count)
            own[key] = dict(zip(value, inner, strict=True)) if is_named else inner
    ref = own.get("$ref")
    target = schemas.resolve(root, ref)
    is_new = isinstance(target, dict) and ref not in inside and len(inside) < MAX_DEPTH
    if is_new and next(count) < MAX_INLINED:
        del own["$ref"]
        return _joined(_inlined(target, root, (*inside, ref), count), own)
    return own


def _joined(inner: Schema, outer: Schema) -> Schema:
    """One schema that says what both do."""
    texts = outer.get("description"), inner.get("description")
    description = {"description": _sentences(*texts)} if any(texts) else {}
    clashes = schemas.constraints(inner).keys() & schemas.constraints(outer).keys()
    if any(inner[key] != outer[key] for key in clashes):
        return outer | {
            "allOf": [inner, {"allOf": outer["allOf"]}] if "allOf" in outer else [inner]
        }
    return inner | outer | description


def _plain(schema: object, name: str = "") -> Schema:
    rest, is_nullable = _without_null(dict(schema) if isinstance(schema, dict) else {})
    if schema is False:
        rest["not"] = {}
    if "const" in rest and "enum" not in rest:
        rest["enum"] = [rest.pop("const")]
    kind = _type_of(rest)
    plain: Schema = {"type": kind} | ({"nullable": True} if is_nullable else {})
    if kind == "object":
        named = schemas.mapping(rest.pop("properties", None))
        plain["properties"] = {key: _plain(inner, key) for key, inner in named.items()}
        if isinstance(rest.get("required"), list):
            plain["required"] = rest.pop("required")
    elif kind == "array" and isinstance(rest.get("items"), dict):
        plain["items"] = _plain(rest.pop("items"))
    elif kind == "string" and isinstance(rest.get("enum"), list):
        plain["enum"] = rest.pop("enum")

    # These say nothing that the model can't see already.
    known = {"additionalProperties": False, "title": name.replace("_", " ").title()}
    description = rest.pop("description", None)
    rest = {k: v for k, v in rest.items() if k not in ("type", "$schema")}
    rest = {k: v for k, v in rest.items() if k not in known or v != known[k]}
    description = _sentences(description, rest and write_json(rest))
    return plain | ({"description": description} if description else {})


def _without_null(schema: Schema) -> tuple[Schema, bool]:
    """Also takes the place of a union that is left with one member."""
    is_nullable = schema.pop("nullable", None) is True
    if isinstance(kinds := schema.get("type"), list) and "null" in kinds and len(kinds) > 1:
        schema["type"], is_nullable = [kind for kind in kinds if kind != "null"], True
    for keyword in ("anyOf", "oneOf", "allOf"):
        if not isinstance(options := schema.get(keyword), list):
            continue
        others = [own for own in options if own != NULL or keyword == "allOf"]
        if len(others) == 1 and isinstance(others[0], dict):
            inner, is_inner_nullable = _without_null(dict(others[0]))
            is_nullable |= is_inner_nullable or len(options) > 1
            del schema[keyword]
            schema = _joined(inner, schema)
    return schema, is_nullable


def _type_of(schema: Schema) -> str:
    if kinds := schemas.types(schema):
        return "|".join(sorted(kinds))
    if "properties" in schema:
        return "object"
    words = schema.get("enum")
    are_words = isinstance(words, list) and all(isinstance(word, str) for word in words)
    return "string" if are_words else "array" if "items" in schema else "any"


def _sentences(*texts: object) -> str:
    return " ".join(str(text) for text in texts if text)
