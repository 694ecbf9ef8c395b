"""What the Responses API keeps between calls, and what agents need in all three APIs."""

import asyncio
import json

import anthropic
import openai
import pytest

from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.responses.store import Store
from load.faulty_plugin import ENDLESS
from support.agents import ARITHMETIC
from support.engine import user
from support.server import WEB, Server

FLAT = [{"type": "function", **tool["function"]} for tool in ARITHMETIC]
STRICT = {"max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def keyed():
    with Server("--model=bundled:agent", "--api-key=a", "--api-key=b", openai=True) as server:
        yield server


@pytest.fixture
def api(keyed):
    with openai.OpenAI(base_url=keyed.openai, api_key="a", **STRICT) as client:
        yield client


def result_of(response, output):
    return {
        "type": "function_call_output",
        "call_id": response.output[-1].call_id,
        "output": output,
    }


def test_a_conversation_goes_on_by_id_or_by_reference(api):
    request = {"model": "dllm", "tools": FLAT}
    asked = user("add 12 and 30 then multiply by 5")
    with api.responses.stream(input=asked, **request) as stream:
        first = stream.get_final_response()
    results = [result_of(first, "42")]
    second = api.responses.create(input=results, previous_response_id=first.id, **request)
    assert (second.output[0].name, second.previous_response_id) == ("multiply", first.id)
    results.append(result_of(second, "210"))

    by_id = api.responses.create(input=results[1:], previous_response_id=second.id, **request)
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": second.output[0].id}]
    by_reference, whole = (
        api.responses.create(input=[*asked, one, results[0], two, results[1]], **request)
        for one, two in (references, first.output + second.output)
    )
    for response in (by_id, by_reference):
        assert response.output_text == "two hundred ten"
        assert response.usage.input_tokens == whole.usage.input_tokens
    assert api.responses.retrieve(by_id.id) == by_id


@pytest.mark.parametrize("how", ["not stored", "another key", "deleted"])
def test_what_is_gone_gives_a_clear_error(api, how):
    made = api.responses.create(model="dllm", input="spell 3", store=how != "not stored")
    if how == "deleted":
        api.responses.delete(made.id)
    api = api.with_options(api_key="b") if how == "another key" else api
    with pytest.raises(openai.BadRequestError, match="is not stored") as refusal:
        api.responses.create(model="dllm", input="spell 4", previous_response_id=made.id)
    assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError, match=f"{made.output[0].id}.*Send the item itself"):
        api.responses.create(model="dllm", input=[{"id": made.output[0].id}, *user("spell 4")])
    with pytest.raises(openai.NotFoundError, match="is not stored"):
        api.responses.retrieve(made.id)


def test_the_store_is_bounded_and_keeps_what_is_in_use():
    def response(name, size=1000):
        item = {"id": f"item {name}", "type": "message", "role": "assistant", "content": "x" * size}
        return {"id": name, "output": [item]}

    store = Store(max_bytes=50_000)
    store.save(response("in use"), [])
    for number in range(100):
        store.save(response(str(number)), [])
        assert asyncio.run(store.history("in use"))
    store.save(response("too large", 60_000), [])
    assert sum(map(len, store._entries.values())) < 50_000 and store.response("99")
    for gone in ("0", "too large"):
        with pytest.raises(ApiError, match="is not stored"):
            asyncio.run(store.history(gone))


def test_references_can_not_multiply_a_large_item(api):
    made = api.responses.create(model="dllm", input="spell 3")
    with pytest.raises(openai.BadRequestError, match="the stored input comes to"):
        api.responses.create(model="dllm", input=[{"id": made.output[0].id}] * 40_000)


@pytest.mark.parametrize("stream", [False, True])
def test_truncation_drops_the_oldest_turns(server, stream):
    old = [*user("x" * 1500), {"role": "assistant", "content": "y"}]
    body = {"input": [*old * 4, *user("spell 21")], "stream": stream, "max_output_tokens": 2}
    refusal = WEB.post(f"{server.openai}/responses", json=body).json()["error"]
    assert "This model's maximum context length is 4096 tokens" in refusal["message"]
    reply = WEB.post(f"{server.openai}/responses", json=body | {"truncation": "auto"})
    usage = json.loads(reply.text.split("data: ")[-1])
    assert 1500 < usage.get("response", usage)["usage"]["input_tokens"] < 4096
    body |= {"input": "x" * 5000, "truncation": "auto"}
    assert WEB.post(f"{server.openai}/responses", json=body).status_code == 400


def test_a_stream_that_fails_says_so_in_its_response(server):
    body = {"input": "x", "stream": True, "timeout_s": 0.5} | ENDLESS
    lines = WEB.post(f"{server.openai}/responses", json=body).text.splitlines()
    failed = json.loads([line for line in lines if line.startswith("data:")][-2][5:])
    event = openai.types.responses.ResponseFailedEvent.model_validate(failed)
    assert event.response.status == "failed" and "deadline" in event.response.error.message


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses"])
def test_an_answer_with_no_limit_may_fill_the_context(server, route):
    key = {"completions": "prompt", "responses": "input"}.get(route)
    body = ({key: "x"} if key else {"messages": user("x")}) | {"ignore_eos": True, "threshold": 0}
    assert WEB.post(f"{server.openai}/{route}", json=body).json()["usage"]["total_tokens"] == 4096


def test_vllms_parameters(server):
    def chat(text, **parameters):
        return WEB.post(
            f"{server.openai}/chat/completions", json={"messages": user(text)} | parameters
        ).json()

    def content(text, **parameters):
        return chat(text, **parameters)["choices"][0]["message"]["content"]

    assert content("spell 1207", stop=" two", include_stop_str_in_output=True) == "one thousand two"
    assert (
        content("spell 1207", stop=" two", include_stop_str_in_output=True, tools=ARITHMETIC)
        == "one thousand two"
    )
    for given in (
        {"choice": ["odd", "even"], "disable_any_whitespace": False},
        {"regex": "odd|even"},
        {"grammar": 'start: "odd" | "even"'},
        {"grammar": 'root ::= "odd" | "even"'},
    ):
        assert content("parity 7", structured_outputs=given) == "odd"
    assert content("parity 7", structured_outputs={"json": {"enum": [5]}}) == "5"
    for bad in ({"structural_tag": "x"}, {"regex": "a", "choice": ["a"]}, {}, {"grammar": "("}, 3):
        assert "structured_outputs" in chat("x", structured_outputs=bad)["error"]["message"]

    length = chat("spell 21")["usage"]["prompt_tokens"]
    long = "x" * 5000 + "spell 21"
    assert (
        chat(long, truncate_prompt_tokens=length, max_tokens=1)["usage"]["prompt_tokens"] == length
    )
    assert chat(long, truncate_prompt_tokens=-1, max_tokens=8)["usage"]["prompt_tokens"] == 4088
    body = {
        "prompt": "x" * 5000 + "<|user|>spell 21<|assistant|>",
        "truncate_prompt_tokens": length,
    }
    assert (
        WEB.post(f"{server.openai}/completions", json=body).json()["choices"][0]["text"]
        == "twenty one"
    )
    cut, short = (
        WEB.post(f"{server.openai}/embeddings", json=body).json()["data"][0]["embedding"]
        for body in ({"input": "ab" + "x" * 5000, "truncate_prompt_tokens": 2}, {"input": "ab"})
    )
    assert cut == pytest.approx(short, abs=1e-5)


SYSTEM = "You are a careful agent. " * 40


def chat_turns(keyed):
    api, messages = (
        openai.OpenAI(base_url=keyed.openai, api_key="a"),
        [{"role": "system", "content": SYSTEM}],
    )
    for turn in range(10):
        messages += user(f"add {turn} and 30")
        for choice in ("required", "auto"):
            reply = api.chat.completions.create(
                model="dllm", messages=messages, tools=ARITHMETIC, tool_choice=choice, max_tokens=40
            )
            messages.append(message := reply.choices[0].message)
            messages += [
                {"role": "tool", "tool_call_id": c.id, "content": "42"}
                for c in message.tool_calls or ()
            ]
            yield reply.usage.prompt_tokens_details.cached_tokens, reply.usage.total_tokens


def response_turns(keyed):
    api, last, new = openai.OpenAI(base_url=keyed.openai, api_key="a"), None, []
    for turn in range(10):
        new += user(f"add {turn} and 30")
        for choice in ("required", "auto"):
            reply = api.responses.create(
                model="dllm",
                instructions=SYSTEM,
                input=new or "go on",
                tools=FLAT,
                tool_choice=choice,
                previous_response_id=last,
                max_output_tokens=40,
            )
            last, calls = reply.id, [item for item in reply.output if item.type == "function_call"]
            new = [
                {"type": "function_call_output", "call_id": c.call_id, "output": "42"}
                for c in calls
            ]
            yield reply.usage.input_tokens_details.cached_tokens, reply.usage.total_tokens


def message_turns(keyed):
    api, messages = anthropic.Anthropic(base_url=keyed.openai.removesuffix("/v1"), api_key="a"), []
    tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in FLAT]
    for turn in range(10):
        messages += user(f"add {turn} and 30")
        for choice in ("any", "auto"):
            texts = f"x-anthropic-billing-header: cc_version=2; cch={turn}{choice};", SYSTEM
            system = [{"type": "text", "text": text} for text in texts]
            reply = api.messages.create(
                model="dllm",
                system=system,
                messages=messages,
                tools=tools,
                tool_choice={"type": choice},
                max_tokens=40,
            )
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": "42"} for c in calls]
            messages += [{"role": "assistant", "content": reply.content}, *user(results or "go on")]
            cached = reply.usage.cache_read_input_tokens
            yield cached, cached + reply.usage.input_tokens + reply.usage.output_tokens


@pytest.mark.parametrize("turns", [chat_turns, response_turns, message_turns])
def test_each_of_twenty_turns_takes_the_earlier_ones_from_the_cache(keyed, turns):
    cached, totals = zip(*turns(keyed), strict=True)
    shares = [own / earlier for own, earlier in zip(cached[1:], totals, strict=False)]
    print(f"from {min(shares):.3f} to {max(shares):.3f} of {totals[0]} to {totals[-1]} tokens")
    assert len(shares) == 19 and min(shares) >= 0.9, shares
