"""The schemas that people send. pydantic and jsonschema judge the answers."""

import enum
import json
import pathlib
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from dllm_backend import RequestError
from dllm_backend.grammar import schemas
from dllm_client.protocol import limits
from support.engine import Engine, ask

Digit = Annotated[int, pydantic.Field(ge=0, le=9)]
DIGIT, FLAG = {"type": "integer", "minimum": 0, "maximum": 9}, {"type": "boolean"}
OPTIONS = {"temperature": 30, "max_tokens": 300}


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    age: Digit | None


@pytest.mark.parametrize(
    "kind",
    [
        set[Color],
        frozenset[Literal[1, 2, 3]],
        dict[Color, Digit],
        dict[Literal["a", "b"], bool],
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
        pathlib.Path,
        pydantic.SecretStr,
        bytes,
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantics_types_are_always_valid(bundled, kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    schema |= {"maxLength": 6} if kind in (pathlib.Path, pydantic.SecretStr, bytes) else {}
    samples = bundled.one("x", json_schema=schema, n=6, seed=0, **OPTIONS).samples
    for sample in samples:
        adapter.validate_json(sample.text)
        jsonschema.validate(json.loads(sample.text), schema)
    assert len({sample.text for sample in samples}) > 1


def flags(**rules):
    properties = dict.fromkeys("abc", FLAG)
    return {"type": "object", "properties": properties, "additionalProperties": False} | rules


@pytest.mark.parametrize(
    ("schema", "is_ensured"),
    [
        (flags(dependencies={"a": ["c"], "b": {"required": ["a"]}}), True),
        (flags(dependentRequired={"a": ["b", "c"]}), True),
        (flags(**{"$schema": "http://json-schema.org/schema#"}), True),
        ({"type": "string", "format": "json-pointer", "maxLength": 5}, True),
        (
            {"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 4, "maxItems": 4},
            False,
        ),
        ({"oneOf": [DIGIT | {"maximum": 6}, DIGIT | {"minimum": 3}]}, False),
        (flags(**{"not": {"required": ["a"]}}), False),
        (flags(**{"if": {"required": ["a"]}, "then": {"required": ["b"]}}), False),
    ],
    ids=str,
)
def test_an_answer_that_ends_normally_validates(bundled, schema, is_ensured):
    ends = bundled.run([ask("x", json_schema=schema, seed=seed, **OPTIONS) for seed in range(32)])
    failed = [end for end in ends if isinstance(end, RequestError)]
    assert (not failed) == is_ensured and len(failed) < len(ends)
    assert all(end.code == "INVALID_ARG" and "the answer broke it" in str(end) for end in failed)
    validator = jsonschema.Draft7Validator if {"dependencies", "$schema"} & {*schema} else None
    for end in (end for end in ends if end not in failed):
        jsonschema.validate(json.loads(end.samples[0].text), schema, validator)


def test_a_rule_that_is_checked_afterwards_opens_no_file(bundled, tmp_path):
    (file := tmp_path / "schema.json").write_text("false")
    with pytest.raises(RequestError, match="json_schema can't be used"):
        bundled.one("x", json_schema=FLAG | {"not": {"$ref": file.as_uri()}})


def optional(count, start=0):
    return {"properties": {f"p{n}": {"type": "integer"} for n in range(start, start + count)}}


def test_the_most_optional_properties_work_and_more_are_refused_before_compiling(monkeypatch):
    most = {"type": "object", "additionalProperties": False} | optional(limits.OPTIONAL_PROPERTIES)
    with Engine("bundled:agent") as engine:
        output = engine.one("x", json_schema=most, max_tokens=40)
        assert output.samples[0].text.startswith("{")
        monkeypatch.setattr(schemas, "grammar_of", None)
        halves = {"allOf": [optional(600), optional(600, 600)]}
        for schema in (optional(7500), {"items": optional(1001)}, halves):
            with pytest.raises(
                RequestError, match=r"optional properties: at most 1000\. Group them"
            ):
                engine.one("x", json_schema=schema)
