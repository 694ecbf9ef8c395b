"""Who gets in, on each port, and what callers can learn of each other."""

import asyncio
import hashlib
import json
from contextlib import aclosing

import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from tritonclient.utils import InferenceServerException

from dllm_client import Client, InvalidRequest
from dllm_client.gateway.upstream import Catalog
from load.faulty_plugin import ENDLESS
from support.engine import user
from support.server import WEB, Server, eventually, run_cli
from support.wire import SPELL, WORDS, grpc_stream, tensors

KEY, OTHER = "first-sécret-key", "second-secret-key"
EXPLICIT = ["--", "--model-control-mode=explicit", "--load-model=*"]
FROM_A_PAGE = {"origin": "https://evil.example", "content-type": "text/plain"}
CHAT = {"messages": user("spell 1207")}


@pytest.fixture(scope="module")
def guarded():
    """Triton logs all that it can."""
    flags = ["--plugins=load.faulty_plugin", "--log-requests", "--open-api=trace", *EXPLICIT]
    variables = {"DLLM_API_KEY": f"{OTHER}\n"}  # as a secret made from a file is
    with Server(*flags, "--log-verbose=2", "--log-info=1", env=variables, openai=True) as server:
        yield server


@pytest.fixture(scope="module")
def two_keys():
    with Server("--api-key", KEY, "--api-key", OTHER, openai=True) as server:
        yield server


def chat(server, headers=None, **fields):
    url = f"{server.openai}/chat/completions"
    return WEB.post(url, content=json.dumps(CHAT | fields), headers=headers)


@pytest.mark.parametrize("key", [None, "wrong"])
def test_no_port_answers_without_the_key(guarded, key):
    fields, headers = ({"api_key": key}, {"x-api-key": key}) if key else ({}, {})
    for model, route in (
        ("dllm", "generate"),
        ("dllm", "generate_stream"),
        ("dllm_sync", "generate"),
    ):
        refused = guarded.post(route, model, messages=SPELL, **fields)
        assert refused.status_code == 400 and "unauthorized: " in refused.text
    with pytest.raises(InferenceServerException, match="unauthorized: "):
        grpc_stream(guarded, tensors(grpc, messages=SPELL), parameters=fields)
    for module, url in ((grpc, guarded.grpc), (http, guarded.http)):
        with (
            module.InferenceServerClient(url.partition("//")[2]) as client,
            pytest.raises(InferenceServerException, match="unauthorized: "),
        ):
            client.infer("dllm_sync", tensors(module, messages=SPELL), headers={**headers})
    assert chat(guarded, headers).status_code == 401
    assert guarded.is_ready() and guarded.metric("kv_tokens_total")


@pytest.mark.parametrize("header", [{"authorization": f"Bearer {OTHER}"}, {"x-api-key": OTHER}])
def test_stock_clients_send_it_in_a_header(guarded, header):
    for module, url in ((grpc, guarded.grpc), (http, guarded.http)):
        with module.InferenceServerClient(url.partition("//")[2]) as client:
            result = client.infer("dllm_sync", tensors(module, messages=SPELL), headers={**header})
        assert result.as_numpy("text_output")[0].decode() == WORDS
    assert chat(guarded, header | FROM_A_PAGE).json()["choices"][0]["message"]["content"] == WORDS
    assert WEB.get(f"{guarded.openai}/models", headers=header).json()["data"][0]["id"] == "dllm"


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_our_clients_send_it(guarded, transport, monkeypatch, tmp_path):
    url = getattr(guarded, transport)
    with Client(url) as client, pytest.raises(InvalidRequest, match="unauthorized"):
        client.generate("x")
    (tmp_path / "in.txt").write_text("spell 1207")
    files = ["--url", url, "--input", tmp_path / "in.txt", "--output", tmp_path / "out"]
    assert "unauthorized" in run_cli("generate", *files).stderr and not (tmp_path / "out").exists()
    for given in ({"api_key": OTHER}, {"headers": {"Authorization": f"Bearer {OTHER}"}}):
        with Client(url, **given) as client:
            assert client.generate(user("spell 1207")).text == WORDS
            before = guarded.metric("requests_total", "cancelled")
            next(client.stream("x", **ENDLESS))
            eventually(lambda b=before: guarded.metric("requests_total", "cancelled") > b)
    monkeypatch.setenv("DLLM_API_KEY", OTHER)
    with Client(url, headers={"authorization": "Bearer for a proxy"}) as client:
        assert client.generate(user("spell 1207")).text == WORDS
    assert run_cli("generate", *files).returncode == 0 and WORDS in (tmp_path / "out").read_text()


def test_the_key_is_in_no_command_line_and_no_log(guarded):
    assert guarded.post(messages=SPELL, api_key=OTHER).json()["text_output"] == WORDS
    assert chat(guarded, {"x-api-key": OTHER}).is_success
    for process in guarded.descendants():
        assert OTHER not in str(process.cmdline())
    eventually(lambda: '"outcome": "ok"' in guarded.log and "generate" in guarded.log)
    assert OTHER not in guarded.log


def test_with_a_key_only_its_holder_loads_and_unloads(guarded):
    digest = {"x-api-key-sha256": hashlib.sha256(OTHER.encode()).hexdigest()}
    for path in ("repository/models/dllm_sync/unload", "trace/setting"):
        assert WEB.post(f"{guarded.http}/v2/{path}", headers=FROM_A_PAGE).status_code == 403
    with (
        grpc.InferenceServerClient(guarded.grpc.removeprefix("grpc://")) as client,
        pytest.raises(InferenceServerException, match="restricted"),
    ):
        client.unload_model("dllm_sync")
    assert WEB.post(f"{guarded.http}/v2/repository/models/dllm/load", headers=digest).is_success
    assert WEB.get(f"{guarded.http}/v2/trace/setting", headers=digest).is_success
    assert WEB.get(f"{guarded.http}/v2/logging", headers=digest).status_code == 403


def test_tritons_administrative_apis_are_closed(server):
    paths = ["logging", "trace/setting", "models/dllm/trace/setting"]
    for path in [*paths, "systemsharedmemory/region/a/register", "cudasharedmemory/unregister"]:
        response = WEB.post(f"{server.http}/v2/{path}", content="{}", headers=FROM_A_PAGE)
        assert response.status_code == 403, path
    with grpc.InferenceServerClient(server.grpc.removeprefix("grpc://")) as client:
        names = ["get_log_settings", "get_trace_settings", "get_system_shared_memory_status"]
        for name in names:
            with pytest.raises(InferenceServerException, match="restricted"):
                getattr(client, name)()


def test_flags_open_what_they_name():
    flags = ["--open-api=logging", "--cors-origin=https://a.example", "--allowed-host=B.example"]
    with Server(*flags, "--", "--http-restricted-api=trace:mine=1", openai=True) as server:
        assert WEB.get(f"{server.http}/v2/logging").is_success
        assert WEB.get(f"{server.http}/v2/trace/setting", headers={"mine": "1"}).is_success
        assert chat(server, {"origin": "https://a.example", "host": "b.example:443"}).is_success
        assert chat(server, FROM_A_PAGE).status_code == 403
        assert "CudaDriverHelper" not in server.log


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        (FROM_A_PAGE, "--cors-origin"),
        ({"origin": "null"}, "--cors-origin"),
        ({"origin": "http://localhost:3000", "host": "localhost:8080"}, "--cors-origin"),
        ({"origin": "http://evil.example", "host": "evil.example"}, "--allowed-host"),
        ({"host": "localhost.evil.example"}, "--allowed-host"),
        ({"host": "evil.example@localhost"}, "--allowed-host"),
        ({"origin": "http://localhost:8080", "host": "localhost:8080"}, None),
        ({"host": "[::1]:8080"}, None),
    ],
)
def test_without_a_key_a_foreign_page_is_refused(server, headers, flag):
    response = chat(server, headers)
    assert response.status_code == (403 if flag else 200)
    assert not flag or flag in response.json()["error"]["message"]


def test_keys_and_salts_share_no_cache(two_keys):
    def cached(key, **fields):
        headers = {"x-api-key": key.encode()}
        usage = chat(two_keys, headers, messages=messages, max_tokens=1, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    messages = user("sort " + "a b " * 30)
    assert [cached(KEY), cached(OTHER), cached(KEY, cache_salt="x")] == [0, 0, 0]
    assert min(cached(KEY), cached(OTHER), cached(KEY, cache_salt="x")) > 0
    with Client(two_keys.grpc, api_key=OTHER) as client:
        assert client.generate(messages, max_tokens=1).stats.cached_tokens
        assert not client.generate(messages, max_tokens=1, cache_salt="x").stats.cached_tokens
        assert client.embed("x", cache_salt="x")
    body = {"messages": json.dumps(user("sort " + "c d " * 30)), "return_stats": True}
    answers = [two_keys.post(model="dllm_sync", api_key=k, **body) for k in (KEY, OTHER, KEY)]
    assert [json.loads(a.json()["stats"])["cached_tokens"] > 0 for a in answers] == [0, 0, 1]


def test_a_key_cannot_guard_a_model_of_another_kind(tmp_path):
    run_cli("export", tmp_path)
    (tmp_path / "resnet/1").mkdir(parents=True)
    server = Server("--model-repository", tmp_path, "--api-key", KEY)
    assert server.wait() == 1 and "can't guard" in server.log


def test_a_gateway_that_runs_alone_may_have_the_keys_in_another_order(two_keys):
    async def names(keys):
        async with aclosing(Catalog(two_keys.grpc, {}, keys)) as catalog:
            return await catalog.names()

    assert asyncio.run(names([OTHER, KEY])) == ["dllm"] and not asyncio.run(names([OTHER]))
