"""Tool calls and reasoning, in every syntax. A call that a template writes is the expected one."""

import json
import random

import jsonschema
import pytest

from dllm_backend import RequestError
from dllm_backend.inputs.prompts import PromptReader
from dllm_client.protocol import limits
from support import agents
from support.agents import called, tool
from support.engine import Engine, ask, user
from support.local_gateway import LocalUpstream, post
from support.scripted import script

WORD = {"type": "string", "maxLength": 3}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FREE = [tool("get-time"), tool("f", text={"type": "string"}, n=DIGIT, more={})]
ARGUMENTS = {"text": 'é "1", {a:\n\\', "n": 7, "more": {"k-1": [1.5, None, True, "x"], "e": {}}}
NODE = {
    "type": "object",
    "properties": {"v": DIGIT},
    "required": ["v"],
    "additionalProperties": False,
}
BOUNDED = [
    tool("none"),
    tool("pick", color={"type": "string", "enum": ["red", "1"]}, n=DIGIT, word=WORD),
    tool("opt", required=["b"], a={"type": "boolean"}, b=WORD, **{"c:d": DIGIT}),
    tool("list", items={"type": "array", "items": WORD, "minItems": 1, "maxItems": 2}),
    tool(
        "code",
        id={"type": "string", "pattern": "^[0-9]{2}$"},
        x={"anyOf": [WORD, {"type": "null"}]},
    ),
    tool("ref", node={"$ref": "#/$defs/node"}),
]
BOUNDED[-1]["function"]["parameters"]["$defs"] = {"node": NODE}


class Model:
    def __init__(self, engine, name):
        self.engine, self.name, self.tokenizer = engine, name, engine.build.tokenizer

    def request(self, messages, tools, stream=False, **parameters):
        return ask(messages, stream, **parameters) | {"tools": tools}

    def prompt(self, messages, tools=None, **parameters):
        return self.engine.build(self.request(messages, tools, **parameters)).samples[0].prompt

    def written(self, *calls):
        """The calls as the model's own template writes them."""
        messages = [*user("hi"), {"role": "assistant", "content": None, "tool_calls": list(calls)}]
        text = self.tokenizer.decode(self.prompt(messages))
        return text.split("assistant\n")[1].removesuffix("<|im_end|>\n<|im_start|>")

    def script(self, tokens, prompt_length):
        guesses = (
            {"algorithm": "scripted_guesses"} if self.name == "no tools in the template" else {}
        )
        return script(tokens, prompt_length, noise=self.name == "gemma") | guesses

    def upstream(self, text):
        """For the gateway, whose every request gets this answer."""
        tokens = self.tokenizer.encode(text + "<|im_end|>")
        return LocalUpstream(
            None, "dllm", "", engine=self.engine, scripting=lambda p: self.script(tokens, len(p))
        )

    def says(self, text, tools=FREE, stream=False, **parameters):
        """The parts of the answer, if the model writes this."""
        tokens = self.tokenizer.encode(text + "<|im_end|>") if isinstance(text, str) else text
        length = len(self.prompt(user("hi"), tools, **parameters))
        parameters = {"max_tokens": 400} | parameters | self.script(tokens, length)
        (key,) = self.engine.submit([self.request(user("hi"), tools, stream, **parameters)])
        (last,) = self.engine.wait([key])
        assert not isinstance(last, Exception), last
        parts = [m.data.samples[0] for m in self.engine.log if m.request_id == key]
        functions = [call["function"] for part in parts for call in part.tool_calls]
        calls = [(own["name"], json.loads(own["arguments"])) for own in functions]
        joined = ("".join(getattr(part, name) for part in parts) for name in ("reasoning", "text"))
        return *joined, calls, parts[-1].finish_reason


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    loaded = {}

    def load(name):
        if name not in loaded:
            folder = agents.make(tmp_path_factory.mktemp("agent"), name).folder
            options = {"plugins": ["support.scripted"], "max_total_tokens": 16384}
            loaded[name] = Model(Engine(folder, **options), name)
        return loaded[name]

    yield load
    for model in loaded.values():
        model.engine.__exit__()


@pytest.fixture(params=agents.DIALECTS)
def model(request, models):
    return models(request.param)


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_template_writes_comes_back_as_calls(model, stream):
    text = model.written(called("f", **ARGUMENTS), called("get-time"))
    calls = [("f", ARGUMENTS), ("get-time", {})]
    assert model.says(text, stream=stream) == ("", "", calls, "tool_calls")
    assert model.says(f"Before.\n{text}\n After.", stream=stream)[1:3] == ("Before.\nAfter.", calls)
    assert model.says(text, stream=stream, parallel_tool_calls=False)[1:] == (
        "",
        calls[:1],
        "tool_calls",
    )


def test_text_alone_is_unchanged_by_tools(model):
    text = " a < b, <tool_c and <think> too \n\n"
    assert model.says(text, stream=True, separate_reasoning=True) == ("", text, [], "stop")


def test_a_broken_unknown_or_cut_off_call_is_text(model):
    good, unknown = model.written(called("f", n=1)), model.written(called("g", n=1))
    broken = good.replace("1}", "1").replace("</parameter>", "").replace("</function>", "")
    for bad in (broken, unknown, good.replace("1", "NaN").replace("</function>", "")):
        _, text, calls, reason = model.says(bad, stream=True)
        assert (calls, reason) == ([], "stop") and "n" in text and "\ud800" not in text
    assert model.says(unknown + good)[2] == [("f", {"n": 1})]
    tokens = model.tokenizer.encode(good)
    _, text, calls, reason = model.says(tokens, max_tokens=len(tokens) - 3)
    assert (calls, reason) == ([], "length") and "f" in text


def test_any_tokens_give_the_same_parts_however_they_are_streamed(model):
    rng, encode = random.Random(0), model.tokenizer.encode
    call = encode(model.written(called("f", text="é")))
    pieces = [call, call, call[:-2], call[1:], encode(" \n"), encode("x<")]
    pieces += [[token] for token in range(304, 304 + len(model.tokenizer.added) - 4)]
    with_calls = 0
    for _ in range(12):
        tokens = [token for piece in rng.choices(pieces, k=4) for token in piece]
        options = {"separate_reasoning": True, "max_tokens": len(tokens)}
        whole = model.says(tokens, **options)
        assert model.says(tokens, stream=True, **options) == whole
        (whole[0] + whole[1]).encode()
        with_calls += bool(whole[2])
    assert with_calls


def test_required_and_named_calls_are_valid_on_random_weights(model):
    options = {"n": 3, "temperature": 4, "seed": 0, "max_tokens": 200, "parallel_tool_calls": False}
    options |= {"steps": 2} if model.name == "gemma" else {}
    choices = [{"type": "function", "function": {"name": t["function"]["name"]}} for t in BOUNDED]
    requests = [
        model.request(user("hi"), [t], tool_choice=c, **options)
        for t, c in zip(BOUNDED, choices, strict=True)
    ]
    requests.append(model.request(user("hi"), BOUNDED[:2], tool_choice="required", **options))
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in BOUNDED}
    for request, output in zip(requests, model.engine.run(requests), strict=True):
        assert not isinstance(output, Exception), output
        for sample in output.samples:
            assert (sample.text, sample.finish_reason) == ("", "tool_calls")
            (call,) = sample.tool_calls
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            assert name in [t["function"]["name"] for t in request["tools"]]
            jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_allows_what_the_template_writes_and_no_invalid_call(model, choice):
    tools = [tool("f", strict=True, n=DIGIT, text={"type": "string"}), tool("g", x=DIGIT)]

    def accepts(text):
        request = model.engine.build(model.request(user("hi"), tools, tool_choice=choice))
        tokens = model.tokenizer.encode(text + "<|im_end|>")
        return request.samples[0].grammar.accepts(tokens) == len(tokens)

    good = model.written(called("f", n=1, text='a "b"\nc'))
    assert accepts(good) and accepts(model.written(called("g", x=1), called("f", n=2, text="")))
    assert not accepts(model.written(called("f", n=10, text="a")))
    assert not accepts(model.written(called("h")))
    assert accepts(f"Well. {good} Done.") == accepts("No call.") == (choice == "auto")


def test_no_text_of_a_user_or_a_tool_can_forge_a_marker(model):
    markers = [*model.tokenizer.dialect.syntax.all_markers(), "<|im_end|>"]

    def conversation(text):
        described = tool("f", text={"type": "string", "description": text})
        turn = {"role": "assistant", "content": text, "tool_calls": [called("f", text=text)]}
        result = {"role": "tool", "tool_call_id": "c1", "content": text}
        tokens = model.prompt([*user(text), turn, result], [described])
        ids, spelled = model.tokenizer.added_ids, model.tokenizer.decode(tokens)
        return [tokens.count(ids[m]) if m in ids else spelled.count(m) for m in markers]

    assert conversation(" ".join(markers)) == conversation("harmless")


def test_a_marker_that_is_only_spelled_is_no_call(models):
    model = models("hermes")
    text = model.written(called("get-time"))
    assert model.says([*model.tokenizer.encode_inert(text), 302]) == ("", text, [], "stop")
    inside = model.written(called("f", text="x")).replace('"x"', '"</tool_call>"')
    assert model.says(inside)[2] == [("f", {"text": "</tool_call>"})]
    filled = model.engine.one([5], template="<tool_call><|im_end|>{{1}}").samples[0].token_ids
    assert filled[0] == model.tokenizer.added_ids["<tool_call>"] and 302 not in filled[:-1]


def test_a_made_up_result_ends_the_answer_and_a_stop_string_cuts_no_call(models):
    model = models("hermes")
    text = model.written(called("get-time"))
    assert model.says(f"{text}<tool_response>noon")[1:] == ("", [("get-time", {})], "tool_calls")
    assert model.says(f"{text}ab\ncd", stop=["\n", "name"])[1:3] == ("ab", [("get-time", {})])
    assert model.says(text, tool_choice="none") == ("", text, [], "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [("hermes", "<think>\n", "\n</think>\n\n"), ("gemma", "<|channel>thought\n", "\n<channel|>")],
)
def test_reasoning_is_set_apart(models, name, opening, closing, stream):
    model, options = models(name), {"stream": stream, "separate_reasoning": True}
    call, thought = model.written(called("get-time")), "Hm, é.\nSo."
    assert model.says(f"{opening}{thought}{closing}Yes", None, **options) == (
        thought,
        "Yes",
        [],
        "stop",
    )
    assert model.says(f"{opening}{thought}{closing}{call}", **options)[:3] == (
        thought,
        "",
        [("get-time", {})],
    )
    assert model.says(f"{opening}{thought}", None, stop="So", **options)[:2] == (thought, "")
    opened = options | {"chat_template_kwargs": {"opening": "@"}}
    template = model.tokenizer.pretrained.chat_template
    model.tokenizer.pretrained.chat_template = template.replace("{{ opening }}", opening)
    try:
        assert model.says(f"{thought}{closing}Yes", None, **opened)[:2] == (thought, "Yes")
    finally:
        model.tokenizer.pretrained.chat_template = template
    # Left in the text, a thought reads as it does without tools, and a call in it is none.
    musing = f"{opening}Maybe {call} No.{closing}Yes"
    assert model.says(musing, stream=stream) == model.says(musing, None)
    assert model.says(musing + call)[2] == [("get-time", {})]


def test_reasoning_goes_with_a_schema_or_a_required_call(models):
    model = models("hermes")
    think, end = (model.tokenizer.added_ids[marker] for marker in agents.THINK)
    options = {"separate_reasoning": True, "logit_bias": {think: 100, end: 25}, "max_tokens": 300}
    options |= {"n": 4, "temperature": 6, "seed": 0, "parallel_tool_calls": False}
    by_schema, by_tool, either = model.engine.run(
        [
            model.request(user("hi"), None, json_schema=NODE, stop="v", **options),
            model.request(user("hi"), BOUNDED[:1], tool_choice="required", **options),
            model.request(user("hi"), BOUNDED[:1], json_schema=NODE, **options | {"n": 16}),
        ]
    )
    for sample in by_schema.samples:
        jsonschema.validate(json.loads(sample.text), NODE)
    assert [(s.text, len(s.tool_calls)) for s in by_tool.samples] == [("", 1)] * 4
    assert all(any(s.reasoning for s in output.samples) for output in (by_schema, by_tool))
    assert {(bool(s.tool_calls), bool(s.text and json.loads(s.text))) for s in either.samples} == {
        (True, False),
        (False, True),
    }


@pytest.mark.parametrize("name", ["gemma", "tags"])
def test_notations_that_are_not_json_keep_to_their_own_for_usual_schemas(models, name):
    model, optional = models(name), {"type": ["string", "null"]}
    tools = [
        tool("f", a={"enum": ["1", "x"]}, b=optional if name == "gemma" else {"type": "string"})
    ]
    text = model.written(called("f", a="1", b="12"))
    (sample,) = model.engine.build(model.request(user("hi"), tools, tool_choice="required")).samples
    assert sample.grammar.accepts(tokens := model.tokenizer.encode(text)) == len(tokens)
    loose = [tool("f", a={"enum": ["1", "x"]}, b=optional)]
    assert model.says(text, loose)[2] == [("f", {"a": "1", "b": "12"})]
    twice = [tool("g", a=DIGIT, b={"$ref": "#/properties/a"})]
    assert model.prompt(user("hi"), twice, tool_choice="required")


def test_gemmas_text_beside_a_call_stands_before_it(models):
    turn = {"role": "assistant", "content": "Checking.", "tool_calls": [called("get-time")]}
    adapted = models("gemma").tokenizer.dialect.syntax.adapt([turn], {})
    assert [(m["content"], "tool_calls" in m) for m in adapted] == [
        ("Checking.", False),
        ("", True),
    ]


def test_a_template_without_tools_is_told_of_them(models):
    model = models("no tools in the template")
    turn = {"role": "assistant", "content": None, "tool_calls": [called("get-time")] * 2}
    results = [{"role": "tool", "content": text} for text in ("noon", "night")]
    text = model.tokenizer.decode(model.prompt([*user("hi"), turn, *results], FREE))
    assert "The tool get-time." in text and text.count("<|im_start|>user") == 2
    assert "noon\n</tool_response>\n<tool_response>\nnight" in text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": {"a": 1}}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] is"),
        ({"tools": [tool('a"b')]}, "name is"),
        ({"tools": [tool("a"), tool("a")]}, "two functions named a"),
        ({"tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tool_choice": {"type": "function", "function": {"name": "z"}}}, "names 'z'"),
        ({"tools": None, "tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "required", "min_tokens": 2}, "can't be combined with min_tokens"),
        ({"tools": [tool("a", strict=True, x={"type": "nonsense"})]}, "the tool a can't be used"),
        (
            {
                "tools": [
                    tool("a", strict=True, x={"type": "array", "items": WORD, "maxItems": "3"})
                ]
            },
            "the tool a",
        ),
        ({"messages": [{"role": "user", "content": "", "tool_calls": [{}]}]}, "only the assistant"),
        ({"messages": "raw text"}, "tools needs messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]}, "with a name"),
    ],
)
def test_bad_tools_are_refused_by_name(model, fields, named):
    with pytest.raises(RequestError, match=named) as refusal:
        model.engine.build(model.request(**{"messages": user("hi"), "tools": FREE} | fields))
    assert refusal.value.code == "INVALID_ARG"


@pytest.mark.parametrize("name", ["hermes", "tags", "gemma"])
def test_a_tool_may_have_the_most_optional_arguments(models, name, monkeypatch):
    monkeypatch.setattr(PromptReader, "_template_options", lambda *_: {})  # it is too long to show
    wide = tool("f", required=[], **{f"p{n}": DIGIT for n in range(limits.OPTIONAL_PROPERTIES)})
    model = models(name)
    request = model.request(user("hi"), [wide], tool_choice="required", max_tokens=60)
    (output,) = model.engine.run([request])
    assert not isinstance(output, RequestError), output


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        (
            "gemma",
            '{og:title:<|"|>a:b<|"|>,12:30:5,ids[]:[1,2]}',
            {"og:title": "a:b", "12:30": 5, "ids[]": [1, 2]},
        ),
        ("gemma", '{text:"a\nb"}', {"text": "a\nb"}),
        ("hermes", '"arguments": {"text": "a\n\tb"}', {"text": "a\n\tb"}),
        ("hermes", '"arguments": null', {}),
        ("hermes", '"arguments": ""', {}),
        ("hermes", '"parameters": {"n": 1}', {"n": 1}),
        ("hermes", '"arguments": {"n": 1e999}', None),
        ("hermes", '"arguments": {"text": "cut', None),
        ("sections", '{"text": "a\nb"}', {"text": "a\nb"}),
        ("sections", "null", {}),
        ("sections", "", {}),
    ],
)
def test_calls_as_models_really_write_them(models, name, written, arguments):
    model, whole = models(name), {"hermes": '"arguments": {}'}.get(name, "{}")
    text = model.written(called("f")).replace(whole, written)
    assert model.says(text)[2] == ([] if arguments is None else [("f", arguments)])


def test_a_grammar_allows_gemmas_bare_key_with_a_colon(models):
    model, tools = models("gemma"), [tool("f", strict=True, **{"og:title": DIGIT})]
    text = model.written(called("f", **{"og:title": 1}))
    assert "og:title:1" in text and model.says(text, tools)[2] == [("f", {"og:title": 1})]


THOUGHTS = [
    ("hermes", "<think>\n", "\n</think>\n\n"),
    ("gemma", "<|channel>thought\n", "<channel|>"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("name", "opening", "closing"), THOUGHTS)
def test_a_call_in_a_thought_that_is_never_closed(models, name, opening, closing, stream):
    model, options = models(name), {"stream": stream, "separate_reasoning": True}
    call = model.written(called("get-time"))
    text = f"{opening}So. {call}"
    assert model.says(text, **options) == ("So.", "", [("get-time", {})], "tool_calls")
    assert model.says(text, stream=stream, separate_reasoning=False)[2] == [("get-time", {})]
    # The model might have gone on to decide against it.
    cut = model.says(text + " Or", max_tokens=len(model.tokenizer.encode(text)), **options)
    assert "get-time" in cut[0] and cut[1:] == ("", [], "length")
    assert model.says(f"{text} No.{closing}Yes", **options)[1:] == ("Yes", [], "stop")
    assert model.says(text.replace("get-time", "other"), **options)[1:] == ("", [], "stop")


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize(("name", "opening", "closing"), THOUGHTS)
def test_chat_sets_a_thought_apart_however_it_came(models, name, opening, closing, is_asked):
    options = {"chat_template_kwargs": {"enable_thinking": True}} if is_asked else {}
    options |= {"messages": user("hi"), "max_tokens": 60}

    def answer(text, **more):
        reply = post(models(name).upstream(text), "chat", **options, **more)
        return [reply["choices"][0]["message"].get(key) for key in ("reasoning", "content")]

    assert answer(f"{opening}Hm.{closing}Yes") == ["Hm.", "Yes"]
    thought, content = answer(f'{opening}Hm.{closing}{{"v":1}}', json_schema=NODE)
    # Under a grammar, the model overrules the script at each pass's first open slot.
    assert (bool(thought), content[0]) == (is_asked, "{")


def test_a_thought_that_would_lose_its_markers_is_set_apart_by_default(models):
    assert models("gemma").says("<|channel>thought\nHm.<channel|>Yes", None)[:2] == ("Hm.", "Yes")
    assert models("hermes").says("<think>Hm.</think>Yes", None)[:2] == ("", "<think>Hm.</think>Yes")


def test_a_deferred_tool_is_described_where_it_is_loaded_and_can_be_called(models):
    model = models("hermes")
    upstream = model.upstream(model.written(called("late")))
    late = {"name": "late", "description": "Hidden.", "input_schema": {}, "defer_loading": True}
    request = {"tools": [{"name": "search", "input_schema": {}}, late], "max_tokens": 99}
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "late"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    turns = [*user("hi"), {"role": "assistant", "content": [use]}, *user([result])]
    post(upstream, "messages", messages=turns[:1], **request)
    assert post(upstream, "messages", messages=turns, **request)["content"][0]["name"] == "late"
    first, second = map(model.tokenizer.decode, upstream.prompts)
    assert second.startswith(first) and "Hidden." in second.removeprefix(first)
    assert "Hidden." not in first


def test_custom_tools_and_namespaces_come_back_in_their_own_form(models):
    model = models("hermes")
    upstream = model.upstream(
        model.written(called("files.patch", input="a\nb"), called("files.ls"))
    )
    members = [{"type": "custom", "name": "patch"}, {"type": "function", "name": "ls"}]
    tools = [{"type": "namespace", "name": "files", "description": "On disk.", "tools": members}]
    custom, plain = post(upstream, "responses", input="hi", tools=[*tools, {"type": "web_search"}])[
        "output"
    ]
    assert {
        "type": "custom_tool_call",
        "namespace": "files",
        "name": "patch",
        "input": "a\nb",
    }.items() <= custom.items()
    assert {"type": "function_call", "namespace": "files", "name": "ls"}.items() <= plain.items()
    prompt = model.tokenizer.decode(upstream.prompts[0])
    assert "On disk." in prompt and "web_search" not in prompt

    upstream = model.upstream(model.written(called("patch", input="a\nb")))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    (call,) = post(upstream, "chat", messages=user("hi"), tools=tools)["choices"][0]["message"][
        "tool_calls"
    ]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": "a\nb"})


@pytest.mark.parametrize("arguments", ['{"a": "cut', "null", "{}{}", "", "[1]", '{"a": "\\ud83d"}'])
def test_a_broken_call_in_the_history_does_not_end_the_conversation(model, arguments):
    call = called("f") | {"function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "cut inside \ud83d"}
    tokens = model.prompt([*user("hi"), {"role": "assistant", "tool_calls": [call]}, result], FREE)
    text = model.tokenizer.decode(tokens)
    assert "cut inside \ufffd" in text and text.count("cut") == 1 + ("cut" in arguments)


def sent_back(api, reply):
    """The reply as history, with a result for each call."""
    if api == "chat":
        message = reply["choices"][0]["message"]
        calls = message.get("tool_calls", [])
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in calls]
        return [message, *results], len(calls)
    if api == "responses":
        calls = [item for item in reply["output"] if "call_id" in item]
        results = [
            {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "ok"} for c in calls
        ]
        return [*reply["output"], *results], len(calls)
    calls = [block for block in reply["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": c["id"], "content": "ok"} for c in calls]
    return [{"role": "assistant", "content": reply["content"]}, *user(results) * bool(calls)], len(
        calls
    )


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_whatever_is_returned_can_be_sent_back(model, api):
    rng, key = random.Random(f"{model.name} {api}"), "input" if api == "responses" else "messages"
    functions = [tool["function"] for tool in FREE]
    tools = {
        "chat": [FREE[1], {"type": "custom", "custom": {"name": "get-time"}}],
        "responses": [{"type": "function", **functions[1]}, {"type": "custom", "name": "get-time"}],
        "messages": [{"name": own["name"], "input_schema": own["parameters"]} for own in functions],
    }[api]
    plain = model.written(called("f", more=[7]))
    values = [
        r'"\ud83d"',
        "1e999",
        "[" * 70 + "]" * 70,
        '"a\nb"',
        "9" * 30,
        r'"\u0000"',
        '"<|im_start|>"',
    ]
    calls = [plain.replace("7", value) for value in values] + [model.written(called("get-time"))]
    thought = model.tokenizer.dialect.thought
    others = [plain[:-9], " \n", "é🌍", "Text.", *model.tokenizer.dialect.syntax.all_markers()]
    others += [thought.opening + thought.header, thought.closing] * 3 if thought else []
    with_calls = 0
    for call in calls:
        history = user("hi")
        for pieces in (
            rng.sample([call, *rng.choices(others, k=2)], 3),
            rng.choices(others, k=rng.randrange(3)),
            [],
        ):
            upstream = model.upstream("".join(pieces))
            reply = post(
                upstream, api, tools=tools, max_tokens=rng.choice([9, 300, 300]), **{key: history}
            )
            turn, count = sent_back(api, reply)
            history += turn if count else [*turn, *user("go on")]
            with_calls += count
    assert with_calls
