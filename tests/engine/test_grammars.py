import json
import re

import jsonschema
import pytest

from dllm_backend import RequestError
from dllm_backend.grammar import schemas
from support import checkpoints, families
from support.engine import Engine, ask, user

WORD = {"type": "string", "maxLength": 4}
SMALL = {"type": "integer", "minimum": -9, "maximum": 99}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)} | {
        "additionalProperties": False
    }


SCHEMAS = [
    WORD,
    SMALL,
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"enum": ["red", "green", 7, None]},
    {"const": {"a": [1, "é"]}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "integer", "minimum": 100, "maximum": 999, "multipleOf": 7},
    {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 3},
    {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    {"type": "array", "items": {"type": "array", "items": SMALL, "maxItems": 2}, "maxItems": 2},
    record(name=WORD, age=SMALL),
    record(a=record(b=record(c={"type": "boolean"}))),
    record(名=WORD) | {"required": []},
    {"anyOf": [record(x=SMALL), WORD]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 8}]},
    record(p={"$ref": "#/$defs/n"}, q={"$ref": "#/$defs/n"}) | {"$defs": {"n": SMALL}},
]


def check_valid(engine, schemas, n, **options):
    options = {"n": n, "temperature": 1, "seed": 0, "max_tokens": 160} | options
    outputs = engine.run([ask(user("Answer in JSON."), json_schema=s, **options) for s in schemas])
    for schema, output in zip(schemas, outputs, strict=True):
        assert len(output.samples) == n
        for sample in output.samples:
            assert sample.finish_reason == "stop"
            jsonschema.validate(
                json.loads(sample.text), schema, format_checker=jsonschema.FormatChecker()
            )
    return outputs


def test_200_of_200_are_valid_on_random_weights(engine):
    outputs = check_valid(engine, SCHEMAS, 10, temperature=4)
    assert len({sample.text for output in outputs for sample in output.samples}) > 100


def test_200_of_200_are_valid_on_smollm():
    with Engine(checkpoints.SMOLLM, max_total_tokens=16384) as engine:
        check_valid(engine, SCHEMAS, 10, diffusion_canvas_length=2)


@pytest.mark.parametrize(
    ("make", "algorithms"),
    [
        (families.llada22, ["joint_threshold", "joint_threshold_indel", "entropy_bound", "factor"]),
        (families.nemotron, ["fast_diffuser", "self_speculation", "jacobi"]),
        (families.fast_dllm, ["low_confidence"]),
        (families.dream, ["fixed_steps"]),
        (families.diffusion_gemma, ["renoise"]),
    ],
)
def test_every_algorithm_and_layout_keeps_to_a_grammar(tmp_path, make, algorithms):
    folder = make(tmp_path).folder
    (folder / "generation_config.json").write_text('{"eos_token_id": [0]}')
    with Engine(folder, overlap=True) as engine:
        for algorithm in algorithms:
            check_valid(engine, SCHEMAS[6::4], 1, algorithm=algorithm)


def test_regex_and_choice_beside_a_free_request(engine):
    choices = ["yes", "yes, but", 'a "quoted" \\ one\n', "🌍"]
    alone = engine.one([5], max_tokens=12)
    free, matched, chosen = engine.run(
        [
            ask([5], max_tokens=12),
            ask([5], regex=r"\d{3}-[a-f]{2,6}", n=8, temperature=1, seed=1),
            ask([5], choice=choices, n=32, temperature=9, seed=1),
        ]
    )
    assert free.samples == alone.samples
    assert all(re.fullmatch(r"\d{3}-[a-f]{2,6}", sample.text) for sample in matched.samples)
    assert {sample.text for sample in chosen.samples} == set(choices)


def test_a_grammar_survives_preemption(sdar):
    requests = [ask([5 + i] * 9, regex="[0-9]{60}", max_tokens=64) for i in range(6)]
    with Engine(sdar.folder, max_total_tokens=128, overlap=True) as engine:
        crowded = engine.tokens(requests)
        assert engine.stats.preemptions_total > 0
        assert crowded == [engine.tokens([request])[0] for request in requests]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"regex": "(a"}, "regex can't be used"),
        ({"json_schema": {"type": "nonsense"}}, "json_schema can't be used"),
        ({"json_schema": {"type": "string", "pattern": "^(?!a)"}}, "look-around"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, "json_schema can't be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ({"choice": []}, "choice"),
        ({"regex": "a", "choice": ["a"]}, "can't be combined"),
        ({"regex": "a", "ignore_eos": True}, "regex can't be combined with ignore_eos"),
        ({"regex": "a", "diffusion_max_steps": 1}, "diffusion_max_steps"),
    ],
)
def test_a_grammar_that_cannot_be_kept_is_refused(bundled, parameters, named):
    with pytest.raises(RequestError, match=named) as refusal:
        bundled.one("x", **parameters)
    assert refusal.value.code == "INVALID_ARG"


def with_pattern(pattern):
    return record(a={"type": "boolean"}) | {"patternProperties": {pattern: {"type": "boolean"}}}


def test_a_pattern_that_leaves_no_further_key_leads_to_no_dead_end(bundled):
    exhausted, nothing = with_pattern("^a$"), {"enum": []}
    bare, named = exhausted | {"properties": {}, "required": []}, {"required": ["a"]}
    schemas = [
        exhausted,
        exhausted | {"additionalProperties": nothing},
        exhausted | {"patternProperties": {"^a$": {"const": True}, "^b$": nothing}},
        exhausted | {"maxProperties": 1},
        {"type": "array", "items": with_pattern("^(a)$"), "maxItems": 2},
        {"allOf": [bare, {"$ref": "#/$defs/n"}], "$defs": {"n": named}},
        bare | {"anyOf": [named]},
        record(é=SMALL, b=SMALL) | {"patternProperties": {"^[éb]$": {"minimum": 50}}},
        with_pattern("^b$"),
        with_pattern("^[ab]$"),
    ]
    check_valid(bundled, schemas, 8, temperature=20, max_tokens=600)


@pytest.mark.parametrize("make", [checkpoints.sdar, checkpoints.llama, families.diffusion_gemma])
def test_a_dead_end_fails_its_request_and_no_pass(tmp_path, monkeypatch, caplog, make):
    monkeypatch.setattr(schemas, "list_exhaustible_patterns", lambda schema: None)
    options = {"json_schema": with_pattern("^a$"), "temperature": 20, "max_tokens": 60}
    with Engine(make(tmp_path).folder) as engine:
        ends = engine.run([ask("x", seed=seed, **options) for seed in range(12)])
    failed = [end for end in ends if isinstance(end, RequestError)]
    assert 0 < len(failed) < 12 and all("json_schema can't be used" in str(e) for e in failed)
    assert all(json.loads(end.samples[0].text) for end in ends if end not in failed)
    assert "a pass over" not in caplog.text


def test_property_names_that_restrict_nothing_are_accepted(bundled):
    free = [{"type": "string"}, {"type": "string", "title": "key"}, {"minLength": 0}, {}, True]
    schemas = [record(a=record(b=SMALL) | {"propertyNames": names}) for names in free]
    constant = {"propertyNames": {"type": "string"}}
    check_valid(bundled, [*schemas, {"const": constant}, record(propertyNames=constant | WORD)], 2)
    with pytest.raises(RequestError, match="the answer broke it"):
        bundled.one("x", json_schema=record(long=SMALL) | {"propertyNames": {"maxLength": 2}})
