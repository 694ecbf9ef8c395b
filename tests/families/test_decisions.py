"""Questions about one input: what they share, and a decision model's own prompt."""

import math
import shutil

import pytest
import torch

from dllm_backend import Settings, StartupError, load
from dllm_client import InvalidRequest
from support import families
from support.cases import FAMILIES
from support.checkpoints import MASK
from support.engine import Engine
from support.local_gateway import LocalUpstream, post
from support.published import edit

SEALED = "state_sees_no_questions"
STATE = "one two three four five six seven eight nine ten " * 4
NOUL = {"type": "noul", "instructions": "Late?"}


def upstream_of(engine):
    return LocalUpstream(None, "dllm", "", engine=engine)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decision")
    return families.nemotron_decision(folder, decision_attention_layout=SEALED)


@pytest.fixture(scope="module")
def decider(checkpoint):
    with Engine(checkpoint.folder) as engine:
        yield upstream_of(engine)


def asking(state, number):
    question = {"state": state, "kind": "noul", "instructions": "?" * number, "options": []}
    return {"sampling_parameters": {"decision": question}}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prefix_cache": False},
        {"chunked_prefill_size": 16, "overlap": True},
        {"max_total_tokens": 256, "max_batch_tokens": 256},
    ],
    ids=str,
)
def test_a_sealed_state_is_computed_once_and_exactly(checkpoint, settings):
    """The states differ only in their last words, which their first pages can see."""
    requests = [asking(STATE + end, number) for end in ("a", "b") for number in range(6)]
    with Engine(checkpoint.folder, **settings) as engine:
        outputs = engine.run(requests)
        built = [engine.build(request) for request in requests]
    for request, output in zip(built, outputs, strict=True):
        ids = torch.tensor([*request.samples[0].prompt, MASK])
        sealed = ids.tolist().index(families.STATE_END) + 1
        mask = torch.zeros(1, 1, len(ids), len(ids))
        mask[..., :sealed, sealed:] = -math.inf
        expected = checkpoint.model(ids[None], mask).logits[0, -1].log_softmax(0)
        for token, logprob in output.samples[0].logprobs[0].alternatives:
            assert logprob == pytest.approx(float(expected[token]), abs=1e-4)
    hits = sum(output.stats.cached_tokens > sealed - 16 for output in outputs)
    assert hits == (10 if settings.get("prefix_cache", True) else 0)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"a2d", "dream", "llada"}))
def test_questions_share_their_input_wherever_the_layout_has_a_cache(tmp_path, family):
    questions = [{"type": "predicate", "instructions": f"{n} or {n * 37}?"} for n in range(6)]
    with Engine(FAMILIES[family](tmp_path / "model").folder) as engine:
        state = len(engine.build.tokenizer.encode(STATE))
        usage = post(upstream_of(engine), "decisions", input=STATE, questions=questions)["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] > 5 * (state - 16 - 16)


def test_questions_about_a_cached_state_share_a_pass(checkpoint):
    with Engine(checkpoint.folder, max_batch_tokens=512) as engine:
        engine.run([asking(STATE * 7, 0)])
        sizes, submit = [], engine.worker.submit
        engine.worker.submit = lambda batch, **k: (sizes.append(len(batch)), submit(batch, **k))[1]
        engine.run([asking(STATE * 7, number) for number in range(4)])
    assert sizes == [2, 2]


def test_a_lone_call_is_a_state_with_its_arguments(decider):
    def read(arguments):
        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
        question = {"type": "predicate", "instructions": "x"}
        return post(decider, "decisions", input=[call], questions=[question])["answers"]

    assert read('{"a": 1}') != read('{"a": 2}')


def test_both_apis_ask_another_model_the_same(bundled):
    choices = [{"value": "a", "description": "x"}, {"value": "b"}]
    questions = [
        {"type": "predicate", "instructions": "Late?"},
        {"type": "choice", "instructions": "Who?", "choices": choices},
        {"type": "score", "instructions": "Mood?", "levels": [{"label": "x"}, {"label": "y"}]},
    ]
    upstream = upstream_of(bundled)
    late, team, mood = post(upstream, "decisions", input="[1]", questions=questions)["answers"]
    questions = {
        "late": NOUL,
        "team": {"type": "choice", "instructions": "Who?", "criteria": {"a": "x", "b": None}},
        "mood": {"type": "score", "instructions": "Mood?", "criteria": ["x", "y"]},
        "lone": {"type": "choice", "criteria": {"a": None}},
    }
    found = post(upstream, "systemone", state=[1], questions=questions)["answers"]
    assert found["late"]["noul"] == pytest.approx(late["probability"], rel=1e-3)
    shares = {own["value"]: own["probability"] for own in team["probabilities"]}
    assert found["team"]["probabilities"] == pytest.approx(shares, rel=1e-3)
    assert found["mood"]["score"] == pytest.approx(mood["score"], rel=1e-3)
    assert (found["lone"]["choice"], found["lone"]["confidence"]) == ("a", 1)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"questions": dict.fromkeys("abcdefghijklmnopq", NOUL)}, "17 items: this model takes 16"),
        ({"questions": {"a": {"type": "choice", "criteria": dict.fromkeys("abcdefg")}}}, "2 to 6"),
        ({"questions": {"a": {"type": "score", "criteria": [1]}}}, "2 to 5"),
        ({"questions": {"a": {"type": "noul"}}}, "needs instructions or criteria"),
        ({"questions": {"a": NOUL | {"criterion": {}}}}, "criterion is not supported"),
        ({"state": "x" * 600}, "this model takes 500"),
        ({"state": [math.nan]}, "state is .* not JSON compliant"),
        ({"questions": {"a": {"type": "score", "criteria": [math.inf, 1]}}}, "not JSON compliant"),
        ({"state": "\ud800"}, "lone surrogate"),
        ({"state": None}, "state is missing"),
        ({"temperature": 2}, "temperature is not supported"),
        ({"max_tokens": 2}, "unknown parameter 'max_tokens'"),
        ({"read_kwargs": {"packing": True}}, "read_kwargs must be"),
        ({"read_kwargs": {"decision_attention_layout": "x"}}, "decision_attention_layout is 'x'"),
    ],
)
def test_a_bad_question_is_refused_by_name(decider, body, named):
    with pytest.raises(InvalidRequest, match=named):
        post(decider, "systemone", **{"state": "x", "questions": {"a": NOUL}} | body)


def test_an_image_is_refused(decider):
    parts = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    question = {"type": "predicate", "instructions": "x"}
    with pytest.raises(InvalidRequest, match="takes only text"):
        post(decider, "decisions", input=[{"role": "user", "content": parts}], questions=[question])


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("decision.json", None, "has no decision.json"),
        ("decision.json", {"max_questions": 0}, "decision.json .* max_questions is 0"),
        ("decision.json", {"noul_options": ["true", "false"]}, "noul_options"),
        ("decision.json", {"temperature": {"noul": 0}}, "temperature"),
        ("decision.json", {"labels": {"noul": ["N", "Y!?"]}}, "labels of noul"),
        ("decision_template.jinja", None, "decision_template.jinja .* can't be used"),
        ("decision_template.jinja", "{{ decision_content }}", "must end in its only mask"),
        ("config.json", {"state_end_token_id": None}, "state_end_token_id in config.json"),
        ("config.json", {"state_end_token_id": 99}, "state_end_token_id in config.json"),
        ("config.json", {"decision_attention_layout": "x"}, "decision_attention_layout"),
        ("config.json", {"is_causal": True}, "is_causal"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_its_weights(checkpoint, tmp_path, file, changes, named):
    shutil.copytree(checkpoint.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    if isinstance(changes, dict):
        edit(tmp_path / file, **changes)
    elif changes:
        (tmp_path / file).write_text(changes)
    else:
        (tmp_path / file).unlink()
    with pytest.raises(StartupError, match=named):
        load(Settings(model=str(tmp_path)))
