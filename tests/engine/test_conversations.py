"""Each piece of a conversation reaches the prompt, or the request is refused.

The templates are the published ones that the package trl carries. CHECKPOINTS may name a folder of
checkpoints, whose own templates are then tried too.
"""

import enum
import json
import os
import random
import re
import sys
import typing
from collections import Counter
from pathlib import Path

import pydantic
import pytest
from transformers import PreTrainedTokenizerFast

import dllm_client
from dllm_backend.errors import InvalidRequest
from dllm_backend.inputs.conversation import read_messages
from dllm_backend.tokenizer.tokenizer import Tokenizer
from dllm_backend.tools.choice import Tool
from dllm_client.gateway.chat import ChatBody
from dllm_client.gateway.messages import MessagesBody
from dllm_client.gateway.responses import ResponsesBody
from support import agents, published
from support.engine import user

TRL = Path(sys.prefix, "trl/trl/chat_templates")
# SDAR's is Qwen3's, Dream's is Qwen2.5's, and LLaDA's is Llama 3's.
FAMILIES = ["diffusion_gemma", "nemotron_3_nano", "qwen3", "qwen2_5", "llama3", "smollm2"]
TEMPLATES = {
    name: TRL / f"{name}.jinja" for name in [*FAMILIES, "llama3_1", "qwen3_coder", "smolvlm"]
}
TEMPLATES["sections"] = agents.IN_SECTIONS
for config in Path(os.environ.get("CHECKPOINTS", "/nowhere")).glob("*/tokenizer_config.json"):
    if own := json.loads(config.read_text()).get("chat_template"):
        TEMPLATES[config.parent.name] = own
for file in Path(os.environ.get("CHECKPOINTS", "/nowhere")).glob("*/chat_template.jinja"):
    TEMPLATES[file.parent.name] = file
WAITS = [*user("Well?"), {"role": "assistant", "content": "I am waiting."}]
TOOLS = [agents.tool("weather", city={"type": "string"})]


@pytest.fixture(scope="module")
def tokenizer_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    published.write_tokenizer(folder, ["<s>", "</s>"], bos_token="<s>", eos_token="</s>")

    def make(name):
        pretrained, source = PreTrainedTokenizerFast.from_pretrained(folder), TEMPLATES[name]
        pretrained.chat_template = source if isinstance(source, str) else source.read_text()
        return Tokenizer(pretrained)

    return make


def prompt(tokenizer, messages, tools=None):
    options = {"tools": tools} if tools else {}
    return tokenizer.decode(tokenizer.encode_chat(read_messages(messages), options))


def call(name):
    return agents.called("weather", city=f"city-{name}.") | {"id": name}


def calling(*names, text=None):
    return {"role": "assistant", "content": text, "tool_calls": list(map(call, names))}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": f"result-{name}."}


def random_conversation(rng):
    """And whether it is one that no template has a reason to refuse."""
    numbers, is_usual = iter(range(1000)), True

    def says(role):
        texts = [f"text-{next(numbers)}." for _ in range(rng.choice([1, 1, 2]))]
        parts = [{"type": "text", "text": text} for text in texts]
        return {"role": role, "content": texts[0] if len(texts) == 1 else parts}

    messages = [says("system")] * rng.randrange(2)
    for _ in range(rng.randrange(1, 4)):
        messages.append(says("user"))
        for _ in range(rng.randrange(3)):
            names = [f"c{next(numbers)}" for _ in range(rng.randrange(1, 4))]
            messages.append(calling(*names, text=rng.choice([None, f"text-{next(numbers)}."])))
            messages += map(result, rng.sample(names, len(names)))
        messages.append(says("assistant"))
    messages.append(says("user"))
    while rng.random() < 0.45:
        is_usual, place = False, rng.randrange(len(messages) - 1)
        role = rng.choice(["human", "model", "System", "system", "developer", "user", "assistant"])
        match rng.randrange(4):
            case 0:
                del messages[place]
            case 1:
                messages.insert(place, messages.pop(rng.randrange(len(messages) - 1)))
            case _:
                messages.insert(place, says(role))
        if len(messages) < 3:
            break
    return messages, is_usual


def texts(message):
    content = message["content"] or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def through_chat(messages):
    return ChatBody.read(json.dumps({"messages": messages}).encode()).conversation()


def through_responses(messages):
    items = []
    for m in messages:
        if m["role"] == "tool":
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": m["tool_call_id"],
                    "output": m["content"],
                }
            )
        elif texts(m):
            parts = [{"type": "input_text", "text": text} for text in texts(m)]
            items.append({"role": m["role"], "content": parts})
        for own in m.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": own["id"], **own["function"]})
    return ResponsesBody.read(json.dumps({"input": items}).encode()).conversation()


def through_messages(messages):
    turns = []
    for m in messages:
        role, blocks = m["role"], [{"type": "text", "text": text} for text in texts(m)]
        if role == "tool":
            role = "user"
            blocks = [{"type": "tool_result", "tool_use_id": m["tool_call_id"], "content": blocks}]
        for own in m.get("tool_calls", ()):
            arguments = json.loads(own["function"]["arguments"])
            blocks.append(
                {"type": "tool_use", "id": own["id"], "name": "weather", "input": arguments}
            )
        turns.append({"role": role, "content": blocks})
    return MessagesBody.read(json.dumps({"messages": turns}).encode()).conversation()


APIS = [list, through_chat, through_responses, through_messages]


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_piece_reaches_the_prompt_or_the_request_is_refused(tokenizer_for, name, api):
    tokenizer, rng, seen = tokenizer_for(name), random.Random(name), Counter()
    for _ in range(120):
        messages, is_usual = random_conversation(rng)
        tools = rng.choice([TOOLS, None])
        try:
            text = prompt(tokenizer, api(messages), tools)
        except (InvalidRequest, dllm_client.InvalidRequest):
            assert not is_usual, messages
            seen["refused"] += 1
            continue
        seen["usual" if is_usual else "odd"] += 1
        calls = [own["id"] for m in messages for own in m.get("tool_calls", ())]
        pieces = [own for m in messages for own in texts(m)] + [f"city-{own}." for own in calls]
        assert [piece for piece in pieces if text.count(piece) != 1] == [], messages
        assert not tools or "The tool weather." in text
        if is_usual:
            for ordered in ([p for p in pieces if "text" in p], [f"result-{c}." for c in calls]):
                assert sorted(ordered, key=text.index) == ordered
    assert len(seen) == 3


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "diffusion_gemma", "nemotron_3_nano"])
def test_results_in_either_order_give_the_templates_own_prompt(tokenizer_for, name, api):
    tokenizer, opening = tokenizer_for(name), [*user("hi"), calling("a", "b", text="")]
    in_order = json.loads(json.dumps([*opening, result("a"), result("b")]))
    for own in in_order[1]["tool_calls"]:
        own["function"]["arguments"] = json.loads(own["function"]["arguments"])
    render = tokenizer.pretrained.apply_chat_template
    expected = render(in_order, tokenize=False, add_generation_prompt=True)
    for order in ("ab", "ba"):
        text = prompt(tokenizer, api([*opening, *map(result, order)]))
        assert text == expected


@pytest.mark.parametrize(
    ("name", "messages", "named"),
    [
        *(
            ("qwen3", [{"role": role, "content": "x"}], f"messages.1., whose role is '{role}'")
            for role in ("human", "model", "System")
        ),
        ("diffusion_gemma", [calling("a"), *user("x"), result("a")], "directly after its call"),
        ("diffusion_gemma", [result("a")], "directly after its call"),
        ("qwen3", [calling("a", "b"), result("b")], "the call 'a' has no result"),
        ("qwen3", [calling("a", "b"), *WAITS, result("b")], "the call 'a' has no result"),
        ("qwen3", [calling("a"), *user("x"), calling("b"), result("a")], "'b' has no result"),
        ("qwen3", [calling("a", "b"), result("x"), result("y")], "the call 'b' has no result"),
        ("qwen3", [{"role": "user", "content": "x", "images": ["y"]}], "images is not supported"),
        ("qwen3", [{"role": "assistant", "function_call": {"name": "f"}}], "use tool_calls"),
    ],
)
def test_what_would_be_lost_or_misplaced_is_named(tokenizer_for, name, messages, named):
    with pytest.raises(InvalidRequest, match=named):
        prompt(tokenizer_for(name), [*user("hi"), *messages])


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(
    "opening",
    [
        [calling("a"), *user("also"), calling("b")],
        [calling("a"), calling("b")],
        [calling("a", "b"), *WAITS],
        [calling("b", "abandoned"), *user("again"), calling("a", "b")],
    ],
)
def test_results_that_come_late_are_in_order_too(tokenizer_for, opening, order):
    text = prompt(tokenizer_for("qwen3"), [*user("hi"), *opening, *map(result, order)])
    assert text.index("result-a") < text.index("result-b")


@pytest.mark.parametrize("given_id", [None, "the same"])
def test_calls_without_ids_of_their_own_go_by_name_or_by_place(tokenizer_for, given_id):
    calls = [agents.called(name) | {"id": given_id} for name in "fg"]
    results = [
        {"role": "tool", "name": name, "tool_call_id": given_id, "content": f"from {name}"}
        for name in ("fg" if given_id else "gf")
    ]
    messages = [*user("hi"), {"role": "assistant", "tool_calls": calls}, *results]
    text = prompt(tokenizer_for("diffusion_gemma"), messages)
    assert re.findall(r"response:(\w).*?from (\w)", text) == [("f", "f"), ("g", "g")]


def test_tools_that_a_template_lists_only_sometimes_are_not_lost(tokenizer_for, monkeypatch):
    source = agents.HERMES.replace("tools or []", "(tools if messages[0].role == 'system' else [])")
    monkeypatch.setitem(TEMPLATES, "own", source.replace("(tools if", "((tools or []) if"))
    with pytest.raises(InvalidRequest, match="would leave out the tools"):
        prompt(tokenizer_for("own"), user("hi"), TOOLS)


def test_a_role_that_the_template_writes_and_a_refusal_are_kept(tokenizer_for):
    messages = [{"role": "pirate", "content": "Arr"}, {"role": "assistant", "refusal": "No."}]
    text = prompt(tokenizer_for("llama3"), messages)
    assert "pirate" in text and "Arr" in text and "No." in text


def test_nemotrons_calls_come_back_as_its_template_wrote_them(tokenizer_for):
    kinds = {
        "flag": ({"type": "boolean"}, False),
        "other": ({"$ref": "#/$defs/flag"}, True),
        "nothing": ({"type": ["integer", "null"]}, None),
        "no_text": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        "word": ({"type": "string"}, "None"),
        "or_word": ({"type": ["string", "integer"]}, "False"),
        "nested": ({"type": "array"}, [True, None, "None"]),
    }
    schema = {"properties": {key: own for key, (own, _) in kinds.items()}}
    tools = {"f": Tool(name="f", parameters=schema | {"$defs": {"flag": {"type": "boolean"}}})}
    arguments, tokenizer = {key: own for key, (_, own) in kinds.items()}, tokenizer_for(FAMILIES[1])
    history = [*user("hi"), {"role": "assistant", "tool_calls": [agents.called("f", **arguments)]}]
    body = prompt(tokenizer, history).split("<tool_call>")[1].split("</tool_call>")[0]
    assert "False" in body
    assert json.loads(tokenizer.dialect.syntax.parse(body, tools)[1]) == arguments


class Colour(enum.StrEnum):
    RED = "word-red"
    BLUE = "word-blue"


class Place(pydantic.BaseModel):
    """word-about"""

    word_street: str = pydantic.Field(pattern="word-pattern")
    word_floor: int | None = pydantic.Field(None, le=73519, description="word-storey")


class Tree(pydantic.BaseModel):
    word_children: list["Tree"] = []


class Cat(pydantic.BaseModel):
    word_purrs: typing.Literal["word-cat"]


class Order(pydantic.BaseModel):
    word_home: Place = pydantic.Field(description="word-where")
    word_work: Place | None = None
    word_colours: list[list[Colour]] | None = None
    word_either: Cat | Tree | int
    word_named: dict[str, typing.Literal[86420, "word-const"]]
    word_pair: tuple[typing.Literal["word-first"], typing.Literal[97531]]
    word_note: str = "word-default"


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "sections"] + ["one level"])
def test_the_model_sees_the_whole_of_a_schema(tokenizer_for, monkeypatch, name):
    shallow = "{% set f = t.function %}{{ f.name }} {{ f.description }} {{ f.parameters | list }}"
    monkeypatch.setitem(TEMPLATES, "one level", agents.HERMES.replace("{{ t | tojson }}", shallow))
    schema = Order.model_json_schema()
    schema["properties"]["word_listed"] = {"type": ["string", "null"], "enum": ["word-x", None]}
    schema["anyOf"] = [{"required": ["word_work"]}, {"maxProperties": 64208}]
    tools = [{"type": "function", "function": {"name": "order", "parameters": schema}}]
    text = prompt(tokenizer_for(name), user("hi"), tools)
    words = set(re.findall(r"word[-_][a-z]+|\d{5}", json.dumps(schema)))
    assert len(words) > 20 and [word for word in words if word not in text] == []


def test_gemma_gets_nested_parameters_as_its_template_writes_plain_ones(tokenizer_for):
    place = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    given = agents.tool(
        "f",
        a={"$ref": "#/$defs/P"},
        b={"anyOf": [{"$ref": "#/$defs/P"}, {"type": "null"}]},
        c={"type": ["integer", "null"], "title": "C"},
    )
    given["function"]["parameters"]["$defs"] = {"P": place}
    nullable = {"nullable": True}
    plain = agents.tool("f", a=place, b=place | nullable, c={"type": "integer"} | nullable)
    tokenizer = tokenizer_for("diffusion_gemma")
    options = {"tools": [plain], "tokenize": False, "add_generation_prompt": True}
    expected = tokenizer.pretrained.apply_chat_template(user("hi"), **options)
    assert prompt(tokenizer, user("hi"), [given]) == expected


def test_definitions_that_multiply_do_not_blow_the_prompt_up(tokenizer_for):
    def pair(level):
        return {"properties": {key: {"$ref": f"#/$defs/d{level}"} for key in "ab"}}

    schema = pair(0) | {"$defs": {f"d{level}": pair(level + 1) for level in range(60)}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert len(prompt(tokenizer_for("diffusion_gemma"), user("hi"), tools)) < 100_000
