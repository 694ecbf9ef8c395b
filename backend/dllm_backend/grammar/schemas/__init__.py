"""Turns a JSON schema into one that llguidance can follow, and checks what that leaves open."""

import json
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.grammar.schemas import formats, keys, loosening
from dllm_backend.grammar.schemas.reading import (
    Schema,
    constraints,
    count_optional,
    followed,
    has_only_named_refs,
    inside,
    members,
    parts,
    properties,
    resolve,
    types,
    words,
)
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.validation import brief
from dllm_client.protocol import limits

__all__ = [
    "Prepared",
    "constraints",
    "followed",
    "grammar_of",
    "has_only_named_refs",
    "inside",
    "members",
    "prepare",
    "properties",
    "resolve",
    "types",
    "words",
]

# Unbounded whitespace lets a model pad its way to `max_tokens`.
JSON_WHITESPACE = r"[\x20\x0A]{1,2}"


@dataclass(frozen=True, slots=True)
class Prepared:
    schema: Schema  # for the grammar
    validator: Any = None  # of the schema as it was given, if the grammar allows more than that

    @property
    def needs_check(self) -> bool:
        return self.validator is not None

    def fault_in(self, text: str) -> str | None:
        """For a text that the grammar has accepted."""
        try:
            if self.validator:
                self.validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return brief(str(error).partition("\n")[0])
        return None


def prepare(given: Schema, field: str) -> Prepared:
    """Each stage is tried only if the one before leaves a schema that llguidance refuses."""
    if (most := max(map(count_optional, parts(given)))) > limits.OPTIONAL_PROPERTIES:
        raise InvalidRequest(
            f"{field} has an object with {most} optional properties: at most "
            f"{limits.OPTIONAL_PROPERTIES}. Group them into nested objects, make them required, or "
            "describe them all with additionalProperties"
        )
    schema = deepcopy(given)
    keys.list_exhaustible_patterns(schema)
    for part in list(parts(schema)):
        keys.drop_free_names(part)
    if _compiles(schema):
        return Prepared(schema)

    schema.pop("$schema", None)  # it may name no draft that llguidance knows
    # These allow no value that the schema forbids.
    for rewrite in (
        formats.as_pattern,
        keys.list_names,
        keys.expand_dependencies,
        loosening.list_sets,
    ):
        for part in list(parts(schema)):
            rewrite(part, schema)
    if _compiles(schema):
        return Prepared(schema)

    for loosen in loosening.STAGES:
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
