"""Damaged bodies and batch files get the right answer or a refusal that names a cause."""

import json
import os
import random
from collections import Counter

import pytest

from dllm_client import InvalidRequest
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.tasks import line_fields
from support.server import WEB

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 200))
ASKED, ANSWER = "spell 21", "twenty one"
VALUES = [None, True, 0, -1, 1.5, 2**70, "", "x", "\ud800", [], [[]], [None], {}, {"type": "x"}]
SHARED = {"model": "dllm", "stream": False, "metadata": {"a": "b"}, "user": "me", "top_k": 0}


def turns(kind):
    return [{"role": "user", "content": [{"type": kind, "text": ASKED}]}]


# A body, and where its answer's text is.
ROUTES = {
    "chat/completions": (
        {"messages": turns("text"), "response_format": {"type": "text"}, "tools": []},
        lambda reply: reply["choices"][0]["message"]["content"],
    ),
    "completions": (
        {"prompt": [f"<|user|>{ASKED}<|assistant|>"], "stream_options": {"include_usage": False}},
        lambda reply: reply["choices"][0]["text"],
    ),
    "responses": (
        {"input": turns("input_text"), "text": {"format": {"type": "text"}}, "include": []},
        lambda reply: reply["output"][0]["content"][0]["text"],
    ),
    "messages": (
        {"messages": turns("text"), "max_tokens": 16, "thinking": {"type": "disabled"}},
        lambda reply: reply["content"][0]["text"],
    ),
}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def damaged(body, rng):
    body = json.loads(json.dumps(body))
    owner, key = rng.choice(list(places(body)))
    if rng.random() < 0.2:
        del owner[key]
    else:
        owner[key] = rng.choice(VALUES)
    return body


@pytest.mark.parametrize("route", ROUTES)
def test_gateway_bodies(server, route):
    (own, text_of), rng, seen = ROUTES[route], random.Random(0), Counter()
    for _ in range(EXAMPLES):
        body = damaged(SHARED | own, rng)
        content = json.dumps(body | {"seed": 1})
        response = WEB.post(f"{server.openai}/{route}", content=content)
        if response.is_error:
            assert response.status_code in (400, 404), (body, response.text)
            assert 0 < len(response.json()["error"]["message"]) < 600
            seen["refused"] += 1
        elif ASKED in content and body.get("stream") is not True:
            assert text_of(response.json()).strip() == ANSWER, body
            seen["right"] += 1
    assert min(seen["right"], seen["refused"]) > EXAMPLES / 10


@pytest.mark.parametrize(
    "route", ["embeddings", "decisions", "systemone", "../tokenize", "../detokenize"]
)
def test_the_other_routes_never_fail_by_their_own_fault(server, route):
    question = {"type": "choice", "instructions": "x", "choices": [{"value": "a"}, {"value": "b"}]}
    own = {
        "embeddings": {"input": ["a", "b"], "encoding_format": "float"},
        "decisions": {"input": turns("input_text"), "questions": [question]},
        "systemone": {
            "state": {"a": [1]},
            "questions": {
                "a": {"type": "noul", "instructions": "x", "criteria": {"true": "y"}},
                "b": {"type": "score", "criteria": ["low", {"high": 1}]},
                "c": {"type": "choice", "criteria": {"x": None, "y": "z"}},
            },
        },
        "../tokenize": {"messages": turns("text"), "add_generation_prompt": True},
        "../detokenize": {"tokens": [5, 6]},
    }[route]
    rng, seen = random.Random(0), Counter()
    for _ in range(EXAMPLES // 2):
        body = json.dumps(damaged({"model": "dllm", "user": "me"} | own, rng))
        status = WEB.post(f"{server.openai}/{route}", content=body).status_code
        assert status in (200, 400, 404), body
        seen[status] += 1
    assert min(seen[200], seen[400]) > EXAMPLES / 20


def test_batch_files(tmp_path):
    """One damaged line costs no other, in any encoding and with any line ending."""
    rng, read = random.Random(0), 0
    letters = ["a", " ", "é", "世", "\u2028", "\x85", '"', ",", "\\", "\n", "\r", "{", "\U0001f600"]
    for _ in range(5 * EXAMPLES):
        prompts = ["".join(rng.choices(letters, k=rng.randrange(6))) for _ in range(4)]
        rows = [json.dumps({"prompt": p}, ensure_ascii=rng.random() < 0.5) for p in prompts]
        broken = rng.randrange(4)
        cut = rng.randrange(1, len(rows[broken]))
        rows[broken] = rows[broken][:cut] + rng.choice(["", *letters[:9]]) + rows[broken][cut + 1 :]
        text = rng.choice(["\n", "\r\n", "\r"]).join(rows) + rng.choice(["", "\n", "\r\n\r\n"])
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
        (path := tmp_path / "prompts.jsonl").write_bytes(text.encode(encoding))
        lines = read_lines(path)
        assert [line.number for line in lines] == [1, 2, 3, 4]
        for index, line in enumerate(lines):
            try:
                assert line_fields(line) == json.loads(rows[index])
                read += 1
            except InvalidRequest:
                assert index == broken
    assert read > 15 * EXAMPLES
