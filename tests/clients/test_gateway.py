import json
import os
import subprocess

import httpx
import openai
import pytest

from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import COMMAND, WEB, Server, dead_proxy, eventually, free_ports, run_cli

CHAT = {"model": "dllm", "messages": user("spell 123456")}
WORDS = "one hundred twenty three thousand four hundred fifty six"


@pytest.fixture
def api(server):
    # The strict mode holds each response against OpenAI's own types.
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=server.openai, api_key="none", **options) as client:
        yield client


def test_models(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("dllm").id]
    with pytest.raises(openai.NotFoundError, match="this server has 'dllm'"):
        api.chat.completions.create(**CHAT | {"model": "other"})


def test_chat(api):
    whole = api.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2, user="someone")
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (WORDS, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (10, 10)
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 10
    assert bytes(choice.logprobs.content[1].bytes) == b" hundred"

    parts = [{"type": "text", "text": "spell 12"}, {"type": "text", "text": "3456"}]
    messages = [{"role": "developer", "content": "Be brief."}, *user(parts)]
    (cut,) = api.chat.completions.create(
        model="dllm", messages=messages, max_completion_tokens=2
    ).choices
    assert (cut.message.content, cut.finish_reason) == ("one hundred", "length")
    (stopped,) = api.chat.completions.create(
        **CHAT, stop=" three", extra_body={"threshold": 1}
    ).choices
    assert stopped.message.content == "one hundred twenty"


def test_a_stream_adds_up_to_the_whole(api):
    options = CHAT | {"n": 3, "seed": 4, "temperature": 2, "max_tokens": 30}
    whole = api.chat.completions.create(**options)
    *chunks, last = api.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]


def test_completions(api, server):
    prompts = [f"<|user|>{task}<|assistant|>" for task in ("sort c a b", "spell 40")]
    whole = api.completions.create(model="dllm", prompt=prompts, n=2, logprobs=1)
    assert [(c.index, c.text) for c in whole.choices] == list(
        enumerate(["a b c"] * 2 + ["forty"] * 2)
    )
    assert whole.choices[0].logprobs.text_offset == [len(prompts[0]) + n for n in (0, 1, 3, 5)]
    # OpenAI's own type for these chunks forbids the null finish_reason that its API sends.
    with openai.OpenAI(base_url=server.openai, api_key="none") as lenient:
        chunks = lenient.completions.create(model="dllm", prompt=prompts[0], stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "a b c"
    assert api.completions.create(model="dllm", prompt=[5, 6], max_tokens=1).usage.total_tokens == 3


def test_response_format(api):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "type": "object"}
    schema |= {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": schema}}
    answer = api.chat.completions.create(**CHAT, response_format=form).choices[0].message.content
    assert json.loads(answer) in ({"ok": True}, {"ok": False})
    answer = api.chat.completions.create(
        **CHAT, response_format={"type": "json_object"}, max_tokens=4
    )
    assert answer.choices[0].message.content.startswith("{")


def test_embeddings(api, server):
    plain = api.embeddings.create(model="dllm", input=["ab", "c"], encoding_format="float")
    with openai.OpenAI(base_url=server.openai, api_key="none") as lenient:
        packed = lenient.embeddings.create(model="dllm", input="c")  # asks for base64
    assert packed.data[0].embedding == pytest.approx(plain.data[1].embedding, abs=1e-5)
    assert plain.usage.prompt_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image_url"),
        ({"messages": [{"role": "function", "content": "1"}]}, "use tools"),
        ({"messages": "hi"}, "messages"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": None}}}, "a schema"),
        ({"extra_body": {"treshold": 1}}, "treshold"),
    ],
)
def test_refusals_have_openais_shape(api, fields, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        api.chat.completions.create(**CHAT | fields, stream=stream)
    assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("completions", b"{", 400),
        ("completions", b"[]", 400),
        ("completions", b"[" * 100_000, 400),
        ("completions", b'{"prompt": "\\ud800"}', 400),
        ("completions", b'{"prompt": "x", "\\ud800": 1}', 400),
        ("completions", b'{"prompt": [[]]}', 400),
        ("completions", b" " * 5_000_000, 413),
        ("embeddings", b"{}", 400),
        ("assistants", b"{}", 404),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_bodies(server, path, body, status):
    response = WEB.post(f"{server.openai}/{path}", content=body)
    assert (response.status_code, bool(response.json()["error"]["message"])) == (status, True)


def test_an_error_inside_a_stream_is_raised(api):
    stream = api.chat.completions.create(
        **CHAT, stream=True, extra_body=ENDLESS | {"timeout_s": 0.5}
    )
    with pytest.raises(openai.APIError, match="deadline"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels(server, api, stream):
    before = server.metric("requests_total", "cancelled")
    if stream:
        api.chat.completions.create(**CHAT, stream=True, extra_body=ENDLESS).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            api.chat.completions.create(**CHAT, extra_body=ENDLESS, timeout=0.5)
    eventually(lambda: server.metric("requests_total", "cancelled") == before + 1)
    server.wait_until_idle()


def test_the_gateway_alone_with_a_key(server):
    (port,) = free_ports(1)
    command = [
        COMMAND,
        "gateway",
        "--url",
        server.grpc,
        "--port",
        str(port),
        "--served-model-name=a/b",
    ]
    base = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, env=os.environ | {"DLLM_API_KEY": "right"}) as process:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=6), timeout=120) as web:
                assert web.get(f"{base}/health").is_success
                assert web.get(f"{base}/v1/models").status_code == 401
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=f"{base}/v1", api_key="wrong").models.list()
            assert WEB.get(f"{base}/v1/models", headers={"x-api-key": "right"}).is_success
            api = openai.OpenAI(base_url=f"{base}/v1", api_key="right")
            assert api.models.retrieve("a/b").id == "a/b"
            assert api.chat.completions.create(**CHAT | {"model": "a/b"}).model == "a/b"
        finally:
            process.terminate()
    assert process.returncode == 0


def test_the_drawn_token_is_among_the_top_logprobs(api):
    options = {"model": "dllm", "prompt": "x", "temperature": 20, "seed": 0, "max_tokens": 16}
    figures = api.completions.create(**options, logprobs=1).choices[0].logprobs
    pairs = zip(figures.top_logprobs, figures.tokens, strict=True)
    assert [top[token] for top, token in pairs] == figures.token_logprobs
    assert max(map(len, figures.top_logprobs)) == 2


def test_continuing_the_assistants_message(api):
    messages = [*user("spell 1207"), {"role": "assistant", "content": "one thousand"}]
    for more in ({}, {"add_generation_prompt": False}):
        answer = api.chat.completions.create(
            model="dllm", messages=messages, extra_body={"continue_final_message": True} | more
        )
        assert answer.choices[0].message.content == " two hundred seven"


def test_browsers_of_the_named_origins_get_through_and_no_proxy_is_dialled():
    site, allows = "https://chat.example", "access-control-allow-origin"
    flags = "--cors-origin", "https://Chat.example:443/", "--cors-origin", "http://localhost:3000"
    preflight = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization,x-stainless-os",
    }
    with Server(*flags, "--api-key=right", env=dead_proxy(), openai=True) as server:
        route = f"{server.openai}/chat/completions"
        for origin, expected in ((site, site), ("https://other.example", None)):
            headers, key = {"origin": origin}, {"authorization": "Bearer right"}
            asked = WEB.options(route, headers=headers | preflight)
            assert (asked.is_success, asked.headers.get(allows)) == (bool(expected), expected)
            for status, body, more in ((200, CHAT, key), (400, {}, key), (401, CHAT, {})):
                response = WEB.post(route, json=body, headers=headers | more)
                assert (response.status_code, response.headers.get(allows)) == (status, expected)


def test_cors_is_off_unless_asked_for_and_a_bad_origin_is_refused(server):
    response = WEB.get(f"{server.openai}/models", headers={"origin": "https://chat.example"})
    assert "access-control-allow-origin" not in response.headers
    assert "is not an origin" in run_cli("gateway", "--cors-origin", "chat.example").stderr
    assert "--openai-port is not set" in run_cli("serve", "--cors-origin", "*").stderr
