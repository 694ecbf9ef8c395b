"""Turns a JSON schema into one that llguidance can follow, and checks what that leaves open.

`prepare` first tries rewrites that allow no value that the schema forbids. Then it drops the rules
that no grammar can ensure, and those are checked when the answer has ended.
"""

import json
import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.validation import brief
from dllm_client.protocol import limits

Schema = dict[str, Any]

# Unbounded whitespace lets a model pad its way to `max_tokens`.
JSON_WHITESPACE = r"[\x20\x0A]{1,2}"

# String formats that llguidance knows. Others become a stricter one of these, or a pattern.
KNOWN_FORMATS = {"date-time", "date", "time", "duration", "uuid"}
KNOWN_FORMATS |= {"email", "hostname", "ipv4", "ipv6", "uri"}
STRICTER_FORMATS = {"url": "uri", "iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
STRICTER_FORMATS |= {"ip-address": "ipv4", "host-name": "hostname"}

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2})"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_REFERENCE = (
    r"([a-z][a-z0-9+.-]*://[A-Za-z0-9.-]+(:[0-9]{1,5})?/)?"
    rf"/?({_URI_PART}+/)*{_URI_PART}*(\?({_URI_PART}|[/:?])*)?(#({_URI_PART}|[/:?])*)?"
)
FORMAT_PATTERNS = {
    **{
        f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for n in range(1, 9)
    },
    "byte": _BASE64,
    "base64": _BASE64,
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "ipv4interface": rf"({_OCTET}\.){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])",
}
FORMATS_CHECKED_AFTERWARDS = {"regex", "uri-template"}

TRUE_OF_ANY_NAME = [("type", "string"), ("type", ["string"]), ("minLength", 0)]
MAX_DEPENDENCIES = 4  # each doubles the grammar

MAX_SET_MEMBERS = 8
BEYOND_GRAMMARS = {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"}
BEYOND_GRAMMARS |= {"not", "if", "then", "else", "propertyNames", "unevaluatedProperties"}
BEYOND_GRAMMARS |= {"dependencies", "dependentRequired", "dependentSchemas"}

DEFINITIONS = ("$defs", "definitions")
DATA_KEYWORDS = ("const", "enum", "default", "examples", "dependentRequired")
NAMED_SCHEMAS = "properties", "patternProperties", "dependencies", "dependentSchemas", *DEFINITIONS
ANNOTATIONS = {"title", "description", "$comment", "default", "examples", "deprecated", "$schema"}
NAMED_REF = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


@dataclass(frozen=True, slots=True)
class Prepared:
    schema: Schema  # for the grammar
    validator: Any = None  # of the schema as it was given, if the grammar allows more than that

    @property
    def needs_check(self) -> bool:
        return self.validator is not None

    def fault_in(self, text: str) -> str | None:
        """Why a text that the grammar has accepted breaks the schema, or None."""
        try:
            if self.validator:
                self.validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return brief(str(error).partition("\n")[0])
        return None


def prepare(given: Schema, field: str) -> Prepared:
    """Each stage is tried only if the one before leaves a schema that llguidance refuses."""
    optional = max(map(count_optional, parts(given)))
    if optional > limits.OPTIONAL_PROPERTIES:
        raise InvalidRequest(
            f"{field} has an object with {optional} optional properties: at most "
            f"{limits.OPTIONAL_PROPERTIES}. Group them into nested objects, make them required, or "
            "describe them all with additionalProperties"
        )
    schema = deepcopy(given)
    list_exhaustible_patterns(schema)
    for part in list(parts(schema)):
        drop_free_names(part)
    if _compiles(schema):
        return Prepared(schema)

    schema.pop("$schema", None)  # it may name no draft that llguidance knows
    # These allow no value that the schema forbids.
    for rewrite in (rewrite_format, list_names, expand_dependencies, list_sets):
        for part in list(parts(schema)):
            rewrite(part, schema)
    if _compiles(schema):
        return Prepared(schema)

    for loosen in LOOSENING_STAGES:
        for part in list(parts(schema)):
            loosen(part)
        if _compiles(schema):
            return Prepared(schema, _validator(given, field))
    raise InvalidRequest(f"{field} can't be used: {_fault(schema)}")


def grammar_of(schema: Schema) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(
        json.dumps(schema),
        defaults={"whitespace_pattern": JSON_WHITESPACE},
        overrides={"lenient": False, "coerce_one_of": False},  # or it could break the schema
    )


def _compiles(schema: Schema) -> bool:
    return _fault(schema) is None


def _fault(schema: Schema) -> str | None:
    from llguidance import LLMatcher

    stop_if_cancelled()
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar_of(schema))
    return ascii(" ".join(messages[0].split())[:300]) if is_error else None


def _validator(schema: Schema, field: str) -> Any:
    import jsonschema_rs

    try:
        return jsonschema_rs.validator_for(
            schema,
            validate_formats=True,
            retriever=_fetch_nothing,
            pattern_options=jsonschema_rs.RegexOptions(),  # which takes linear time
        )
    except ValueError as error:
        reason = brief(str(error).partition("\n")[0])
        raise InvalidRequest(f"{field} can't be used: {reason}") from None


def _fetch_nothing(address: str) -> Any:
    raise ValueError("a $ref must stay within its schema")


def rewrite_format(part: Schema, root: Schema) -> None:
    """A format that we don't know either, such as `path`, is dropped, as the standard allows."""
    if (
        not isinstance(name := part.get("format"), str)
        or name in KNOWN_FORMATS | FORMATS_CHECKED_AFTERWARDS
    ):
        return
    del part["format"]
    if name in STRICTER_FORMATS:
        part["format"] = STRICTER_FORMATS[name]
    elif name == "ipvanyaddress":
        add_rule(part, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    elif name in FORMAT_PATTERNS:
        add_rule(part, {"pattern": f"^{FORMAT_PATTERNS[name]}$"})


def drop_free_names(part: Schema) -> None:
    names = part.get("propertyNames")
    is_free = all(item in TRUE_OF_ANY_NAME for item in constraints(names).items())
    if names is True or (isinstance(names, dict) and is_free):
        del part["propertyNames"]


def list_names(part: Schema, root: Schema) -> None:
    """Rewrites a `propertyNames` that is an enum or a pattern as (pattern) properties."""
    if properties(part) or "patternProperties" in part:
        return
    names = followed(root, part.get("propertyNames"))
    value = part.get("additionalProperties", True)
    match {key: inner for key, inner in names.items() if (key, inner) not in TRUE_OF_ANY_NAME}:
        case {"enum": list(listed), **others} if not others:
            part["properties"] = {word: value for word in listed if isinstance(word, str)}
        case {"pattern": str(pattern), **others} if not others:
            part["patternProperties"] = {pattern: value}
        case _:
            return
    part["additionalProperties"] = False
    del part["propertyNames"]


def expand_dependencies(part: Schema, root: Schema) -> None:
    """Rewrites each dependency as: either its key is absent, or its rule holds."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(rules := part.get(keyword), dict) and len(rules) <= MAX_DEPENDENCIES:
            for key, rule in part.pop(keyword).items():
                follows = {"required": rule} if isinstance(rule, list) else rule
                add_rule(part, {"anyOf": [{"properties": {key: False}}, follows]})


def list_exhaustible_patterns(root: Schema) -> None:
    """Turns a pattern that matches only names in the schema into plain properties.

    Otherwise llguidance would allow a comma after the last possible key, which is a dead end.
    """
    every = list(parts(root))
    quoted = (json.dumps(name, ensure_ascii=False) for part in every for name in _names(part))
    names = {name.encode(errors="replace") for name in quoted}
    for part in every:
        patterns = mapping(part.get("patternProperties"))
        for pattern in list(patterns) if isinstance(part.get("properties", {}), dict) else ():
            if matches := _all_matches(pattern, names):
                value, named = patterns.pop(pattern), part.setdefault("properties", {})
                for name in matches:
                    named[name] = {"allOf": [named.get(name, True), value]}


def _names(schema: Schema) -> list[object]:
    required = schema.get("required")
    return [*properties(schema), *(required if isinstance(required, list) else ())]


def _all_matches(pattern: str, names: set[bytes]) -> list[str] | None:
    """The keys that the pattern matches, if all are among `names`, which are written as JSON."""
    from llguidance import LLMatcher, LLTokenizer

    if "^" not in pattern or "$" not in pattern:
        return None
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matches, stack = [], [(b"", matcher, names)]
    while stack:
        written, matcher, candidates = stack.pop()
        if written in candidates:
            matches.append(json.loads(written))
            continue
        allowed = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if matcher.is_error():
            return None  # compiling the whole schema will say why
        for byte in (byte for byte in reversed(range(256)) if allowed >> byte & 1):
            longer, branch = written + bytes([byte]), matcher.deep_copy()
            if not (left := {name for name in candidates if name.startswith(longer)}):
                return None
            branch.consume_token(byte)
            stack.append((longer, branch, left))
    return matches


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
            subsets = [list(own) for size in sizes for own in combinations(distinct, size)]
            add_rule(part, {"enum": subsets})
            del part["uniqueItems"]


def _drop_keywords(part: Schema) -> None:
    for keyword in BEYOND_GRAMMARS & part.keys():
        del part[keyword]
    if str(part.get("format")) in FORMATS_CHECKED_AFTERWARDS:
        del part["format"]


def _allow_overlap(part: Schema) -> None:
    if "oneOf" in part and "anyOf" in part:
        add_rule(part, {"anyOf": part.pop("oneOf")})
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


LOOSENING_STAGES = _drop_keywords, _allow_overlap, _drop_counts, _drop_beside_refs


# The functions below accept malformed schemas, since it is compiling that reports those.


def parts(value: object) -> Iterator[Schema]:
    """The schema and all its subschemas. Constants and property names are not taken for them."""
    if isinstance(value, list):
        for item in value:
            yield from parts(item)
    elif isinstance(value, dict):
        yield value
        for key, inner in value.items():
            if key not in DATA_KEYWORDS:
                yield from parts(list(mapping(inner).values()) if key in NAMED_SCHEMAS else inner)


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
    """(name, schema, is required) per property. None if the object has other constraints."""
    own, named = constraints(schema), properties(schema)
    required = own.pop("required", [])
    is_closed = own.pop("additionalProperties", True) is False
    if own.pop("type", None) != "object" or own.keys() - {"properties"} or not (named or is_closed):
        return None
    if not isinstance(required, list) or not set(map(str, required)) <= named.keys():
        return None
    return [(key, inner, key in required) for key, inner in named.items() if inner is not False]


def words(schema: object) -> list[str]:
    """The strings of a schema that is only an `enum` or `const` of strings. Otherwise empty."""
    own = constraints(schema)
    listed = [own.pop("const")] if "const" in own else own.pop("enum", None)
    is_plain = own in ({}, {"type": "string"}) and isinstance(listed, list)
    return listed if is_plain and all(isinstance(word, str) for word in listed) else []


def types(schema: object) -> set[str]:
    """The JSON types that the schema names, itself or in an `anyOf`."""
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
    """Whether every $ref names a definition, so that `inside` keeps a subschema's meaning."""
    return all(resolve(root, part["$ref"]) is not None for part in parts(root) if "$ref" in part)


def inside(root: Schema, part: object) -> Schema:
    """A subschema as a standalone schema, with the root's definitions if it needs them."""
    own = part if isinstance(part, dict) else {"allOf": [part]}
    has_refs = any("$ref" in inner for inner in parts(own))
    return own | {key: root[key] for key in DEFINITIONS if key in root and has_refs}


def add_rule(schema: Schema, rule: Schema) -> None:
    """Adds it to the schema's `allOf`."""
    if isinstance(others := schema.setdefault("allOf", []), list):
        others.append(rule)
