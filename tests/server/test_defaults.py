"""What clients usually send, under default settings: a right answer or a refusal."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import agents, checkpoints
from support.engine import user
from support.server import WEB, Server, eventually

TEMPLATES = Path(sys.prefix, "trl/trl/chat_templates")
CALLS = {"role": "assistant", "tool_calls": [agents.called("add", a=1, b=2)]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "3"}


def post(server, route, **body):
    return WEB.post(f"{server.openai}/{route}", json=body)


def test_a_low_temperature_gives_robertas_greedy_answer():
    question = {"prompt": "The history of Rome is", "max_tokens": 12, "seed": 0}
    with Server("--model", checkpoints.ROBERTA, openai=True) as server:
        for sampling in ({"temperature": 0.01}, {"temperature": 1, "top_k": 1}):
            (choice,) = post(server, "completions", **question, **sampling).json()["choices"]
            assert choice["text"] == " a story of love, war, betrayal, and triumph."
        (example,) = eventually(lambda: re.findall(r"  (curl .*)", server.log))  # it can't chat
        assert json.loads(subprocess.check_output(example, shell=True))["text_output"]


@pytest.mark.parametrize(
    ("template", "conversations"),
    [
        ("qwen3", [[{"role": role, "content": "x"}] for role in ("human", "model", "System")]),
        ("diffusion_gemma", [[CALLS, *user("and?"), RESULT]]),
    ],
)
def test_what_a_published_template_would_leave_out_is_refused(template, conversations):
    def chat(*more):
        return post(server, "chat/completions", messages=[*user("hi"), *more], max_tokens=1)

    with Server("--chat-template", TEMPLATES / f"{template}.jinja", openai=True) as server:
        assert chat(CALLS, RESULT).status_code == 200
        for messages in conversations:
            refused = chat(*messages)
            assert refused.status_code == 400 and "would leave out messages[" in refused.text


@pytest.mark.parametrize("stop", ["", [""]])
def test_an_empty_stop_string_is_none(server, stop):
    (choice,) = post(server, "chat/completions", messages=user("spell 12"), stop=stop).json()[
        "choices"
    ]
    assert choice["message"]["content"] == "twelve"


def test_too_many_optional_properties_are_refused_with_the_limit(server):
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(7500)}}
    refused = post(server, "completions", prompt="x", json_schema=schema)
    assert refused.status_code == 400 and "7500 optional properties: at most 1000" in refused.text
