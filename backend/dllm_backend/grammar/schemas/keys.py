"""Rewrites the rules about an object's keys."""

import json

from dllm_backend.grammar.schemas.reading import (
    Schema,
    also,
    constraints,
    followed,
    mapping,
    parts,
    properties,
)

TRUE_OF_ANY_NAME = [("type", "string"), ("type", ["string"]), ("minLength", 0)]
MAX_DEPENDENCIES = 4  # each doubles the grammar


def drop_free_names(part: Schema) -> None:
    names = part.get("propertyNames")
    is_free = all(item in TRUE_OF_ANY_NAME for item in constraints(names).items())
    if names is True or (isinstance(names, dict) and is_free):
        del part["propertyNames"]


def list_names(part: Schema, root: Schema) -> None:
    """A dictionary whose keys are an enum, or keep to a pattern."""
    if properties(part) or "patternProperties" in part:
        return
    names, value = followed(root, part.get("propertyNames")), part.get("additionalProperties", True)
    match {key: inner for key, inner in names.items() if (key, inner) not in TRUE_OF_ANY_NAME}:
        case {"enum": list(words), **others} if not others:
            part["properties"] = {word: value for word in words if isinstance(word, str)}
        case {"pattern": str(pattern), **others} if not others:
            part["patternProperties"] = {pattern: value}
        case _:
            return
    part["additionalProperties"] = False
    del part["propertyNames"]


def expand_dependencies(part: Schema, root: Schema) -> None:
    """Either a key is absent, or what depends on it holds."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(rules := part.get(keyword), dict) and len(rules) <= MAX_DEPENDENCIES:
            for key, rule in part.pop(keyword).items():
                follows = {"required": rule} if isinstance(rule, list) else rule
                also(part, {"anyOf": [{"properties": {key: False}}, follows]})


def list_exhaustible_patterns(root: Schema) -> None:
    """Once a pattern's keys are all written, llguidance would still allow a comma."""
    every = list(parts(root))
    names = {
        json.dumps(name, ensure_ascii=False).encode(errors="replace")
        for part in every
        for name in _names(part)
    }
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
