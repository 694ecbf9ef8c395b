"""Agents' own clients against the gateway, on the bundled model that calls tools."""

import json

import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from dllm_client import Client
from load.faulty_plugin import ENDLESS
from support import agents
from support.agents import ARITHMETIC
from support.engine import user
from support.server import WEB

ASKED, ARGUMENTS = "add 12 and 30", {"a": 12, "b": 30}
FLAT = [{"type": "function", **tool["function"]} for tool in ARITHMETIC]
ANTHROPICS = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in FLAT]
STRICT = {"max_retries": 0, "api_key": "none", "_strict_response_validation": True}


class Verdict(pydantic.BaseModel, extra="forbid"):
    ok: bool


@pytest.fixture
def api(agent_server):
    with openai.OpenAI(base_url=agent_server.openai, **STRICT) as client:
        yield client


@pytest.fixture
def claude(agent_server):
    with anthropic.Anthropic(base_url=agent_server.openai.removesuffix("/v1"), **STRICT) as client:
        yield client


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_our_client_gets_calls_and_reasoning(agent_server, transport):
    options = {"separate_reasoning": True, "chat_template_kwargs": {"enable_thinking": True}}
    with Client(getattr(agent_server, transport)) as client:
        answer = client.generate(user(ASKED), tools=ARITHMETIC, n=2, **options)
    for sample in answer.samples:
        assert (sample.reasoning, sample.text, sample.finish_reason) == (
            "use add",
            "",
            "tool_calls",
        )
        assert [json.loads(call["function"]["arguments"]) for call in sample.tool_calls] == [
            ARGUMENTS
        ]


@pytest.mark.parametrize("model", ["dllm", "dllm_sync"])
def test_the_tensors(agent_server, model):
    body = {"messages": json.dumps(user(ASKED)), "tools": json.dumps(ARITHMETIC)}
    flags = {"return_tool_calls": True, "return_finish_reason": True}
    answer = agent_server.post(model=model, **body, **flags).json()
    (call,) = json.loads(answer["tool_calls"])
    assert call["function"] == {"name": "add", "arguments": json.dumps(ARGUMENTS)}
    assert (answer["text_output"], answer["finish_reason"]) == ("", "tool_calls")


def test_chat(api):
    request = {"model": "dllm", "messages": user(ASKED), "tools": ARITHMETIC}
    (whole,) = api.chat.completions.create(**request, store=True, top_p=0, temperature=1).choices
    with api.chat.completions.stream(**request, reasoning_effort="low") as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (whole.message.content, streamed.message.reasoning_content) == (None, "use add")
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(call.function.arguments)) == (
            "tool_calls",
            ARGUMENTS,
        )
    request["messages"] += [
        whole.message,
        {"role": "tool", "tool_call_id": call.id, "content": "42"},
    ]
    assert api.chat.completions.create(**request).choices[0].message.content == "forty two"


def test_a_model_that_knows_no_tools_still_chats_and_can_be_made_to_call(server):
    request = {"model": "dllm", "messages": user("spell 1207")}
    with openai.OpenAI(base_url=server.openai, **STRICT) as api:
        (plain,) = api.chat.completions.create(**request, tools=ARITHMETIC).choices
        tools = [openai.pydantic_function_tool(Verdict)]
        named = {"type": "function", "function": {"name": "Verdict"}}
        (forced,) = api.chat.completions.parse(**request, tools=tools, tool_choice=named).choices
    assert plain.message.content == "one thousand two hundred seven"
    assert isinstance(forced.message.tool_calls[0].function.parsed_arguments, Verdict)


def test_responses(api):
    request = {"model": "dllm", "tools": FLAT, "reasoning": {"effort": "high"}}
    whole = api.responses.create(input=ASKED, **request)
    with api.responses.stream(input=ASKED, **request) as stream:
        numbers = [event.sequence_number for event in stream]
        assert numbers == list(range(len(numbers)))
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, call = response.output
        assert (thought.content[0].text, json.loads(call.arguments)) == ("use add", ARGUMENTS)
        assert response.usage.output_tokens_details.reasoning_tokens == 2

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "1234"}
    with api.responses.stream(model="dllm", input=[*user(ASKED), *whole.output, result]) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(deltas)
    assert "".join(deltas) == "one thousand two hundred thirty four"

    parsed = api.responses.parse(model="dllm", input="spell 3", text_format=Verdict)
    assert isinstance(parsed.output_parsed, Verdict)
    cut = api.responses.create(model="dllm", input="spell 1207", max_output_tokens=2)
    assert (cut.output_text, cut.incomplete_details.reason) == ("one thousand", "max_output_tokens")


def test_messages(claude):
    request = {"model": "dllm", "max_tokens": 64, "messages": user(ASKED), "tools": ANTHROPICS}
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    whole = claude.messages.create(**request, **thinking, tool_choice={"type": "any"})
    with claude.messages.stream(**request, **thinking) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, call = message.content
        assert (thought.thinking, call.input, message.stop_reason) == (
            "use add",
            ARGUMENTS,
            "tool_use",
        )
        assert message.usage.output_tokens == whole.usage.output_tokens > 10

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "42"}],
    }
    request["messages"] += [{"role": "assistant", "content": streamed.content}, *user([result])]
    with claude.messages.stream(**request) as stream:
        assert "".join(stream.text_stream) == "forty two"
        usage = stream.get_final_message().usage
    counted = claude.messages.count_tokens(
        **{k: v for k, v in request.items() if k != "max_tokens"}
    )
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_how_a_message_ends(claude):
    def ending(messages=(), **options):
        request = {"model": "dllm", "max_tokens": 9, "messages": [*user("spell 1207"), *messages]}
        message = claude.messages.create(**request | options)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(stop_sequences=["x", " two"]) == ("one thousand", "stop_sequence", " two")
    assert ending(max_tokens=1) == ("one", "max_tokens", None)
    assert ending(max_tokens=9000) == ("one thousand two hundred seven", "end_turn", None)
    begun = {"role": "assistant", "content": "one thousand"}
    assert ending([begun], stop_sequences=["x"]) == (" two hundred seven", "end_turn", None)


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_a_framework_completes_a_loop_of_two_tools(agent_server, kind):
    provider = OpenAIProvider(agent_server.openai, api_key="none")
    if kind is AnthropicModel:
        provider = AnthropicProvider(
            base_url=agent_server.openai.removesuffix("/v1"), api_key="none"
        )
    agent, log = pydantic_ai.Agent(kind("dllm", provider=provider)), []

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        log.append(("add", a, b))
        return a + b

    @agent.tool_plain
    def multiply(a: int, b: int) -> int:
        log.append(("multiply", a, b))
        return a * b

    assert agent.run_sync(f"{ASKED} then multiply by 5").output == "two hundred ten"
    assert log == [("add", 12, 30), ("multiply", 42, 5)]


def test_each_apis_errors_have_its_shape(api, claude):
    too_long, request = "x" * 5000, {"model": "dllm", "max_tokens": 9}
    for call in (
        lambda: api.chat.completions.create(**request, messages=user(too_long)),
        lambda: api.completions.create(model="dllm", prompt="x", max_tokens=5000),
        lambda: api.responses.create(model="dllm", input=too_long, stream=True),
        lambda: api.embeddings.create(model="dllm", input=too_long),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            call()
        assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude.messages.create(**request, messages=user(too_long))
    assert refusal.value.body["type"] == "error" and refusal.value.response.headers["x-request-id"]
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.messages.create(**request | {"model": "other"}, messages=user("x"))


def test_an_error_inside_a_stream_is_raised(server):
    api = openai.OpenAI(base_url=server.openai, **STRICT)
    claude = anthropic.Anthropic(base_url=server.openai.removesuffix("/v1"), **STRICT)
    late = {"model": "dllm", "stream": True, "extra_body": ENDLESS | {"timeout_s": 0.5}}
    with pytest.raises(openai.APIError, match="deadline"):
        list(api.responses.create(input="x", **late))
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        list(claude.messages.create(messages=user("x"), max_tokens=9, **late))


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("responses", {"input": "x", "previous_response_id": "r"}, "is not stored"),
        ("responses", {"input": "x", "tools": [{"type": "fuction"}]}, "tools[0] is of the kind"),
        ("responses", {"input": "x", "tool_choice": {"type": "web_search"}}, "is not run here"),
        ("responses", {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ("responses", {"input": user([{"type": "input_file"}])}, "input_file"),
        ("responses", {"input": "x", "n": 2}, "n is not supported"),
        ("responses", {}, "input is missing"),
        (
            "responses",
            {"input": "x", "text": {"format": {"schema": {}}}},
            "text.format.type is missing",
        ),
        ("completions", {"prompt": "x", "response_format": {"json_schema": {}}}, "type is missing"),
        ("messages", {"messages": user("x"), "logprobs": 1}, "logprobs is not supported"),
        ("messages", {"messages": user([{"type": "document"}])}, "document"),
        ("messages", {"messages": user("x"), "tool_choice": {"type": "any"}}, "needs tools"),
        ("messages", {"messages": user("x"), "container": "c"}, "container"),
        ("decisions", {"input": "x", "questions": []}, "questions"),
        (
            "chat/completions",
            {"messages": user("x"), "reasoning_effort": "much"},
            "reasoning_effort",
        ),
        ("completions", {"prompt": "x", "max_tokens": 0}, "max_tokens is 0"),
    ],
)
def test_refusals_name_their_cause(agent_server, path, body, named):
    response = WEB.post(f"{agent_server.openai}/{path}", json=body, headers={"x-request-id": "r1"})
    assert (response.status_code, response.headers["x-request-id"]) == (400, "r1")
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize("own", [{"regex": "("}, {"choice": ["a"]}])
def test_a_text_grammar_beside_a_required_tool_is_refused(agent_server, own):
    body = {
        "messages": [{"role": "user", "content": "add 1 and 2"}],
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "tool_choice": "required",
    }
    reply = WEB.post(f"{agent_server.openai}/chat/completions", json=body | own)
    assert reply.status_code == 400 and f"{next(iter(own))} can't apply" in reply.text


def test_results_in_either_order_give_one_prompt(agent_server):
    def tokens(order):
        calls = [agents.called("add", a=n, b=n) | {"id": f"c{n}"} for n in (1, 2)]
        results = [{"role": "tool", "tool_call_id": f"c{n}", "content": str(2 * n)} for n in order]
        messages = [*user("add 1 and 1"), {"role": "assistant", "tool_calls": calls}, *results]
        return WEB.post(agent_server.openai.replace("v1", "tokenize"), json={"messages": messages})

    assert tokens([2, 1]).json()["tokens"] == tokens([1, 2]).json()["tokens"]
    assert "the call 'c1' has no result" in tokens([2]).json()["error"]["message"]
