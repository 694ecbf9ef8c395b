"""Several models in one repository, behind TLS, with their requests in the log."""

import json
import re
import shutil
import ssl
import subprocess

import httpx
import pytest

from dllm_backend import Settings, StartupError
from dllm_backend.repository import load_model_settings, write_repository
from dllm_client import Client, InvalidRequest
from load.server import running
from support.cases import KIN
from support.engine import Engine, ask, user
from support.server import COMMAND, ROOT, WEB, Server, eventually, free_ports, run_cli

# Only the agent's vocabulary has this marker as one token.
MARKER = "<tool_call>"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out cert.pem"
    command += " -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """The first release's export, and one of today's. DLLM_MODEL would make them the same."""
    folder = tmp_path_factory.mktemp("several")
    shutil.copytree(ROOT / "tests/stored/repository-0.1", folder, dirs_exist_ok=True)
    flags = ["--model=bundled:agent", "--served-model-name=org/agent", "--log-requests"]
    assert run_cli("export", folder, "--name=agent", *flags).returncode == 0
    command, (port,) = [COMMAND, "serve", "--model-repository", folder], free_ports(1)
    arguments = ["--openai-port", port, "--", "--model-control-mode=explicit", "--load-model=*"]
    with Server(*arguments, command=command, env={"DLLM_MODEL": "bundled:agent"}) as server:
        eventually(lambda: "dllm-triton ready" in server.log)
        server.folder, server.gateway = folder, f"http://127.0.0.1:{port}"
        yield server


def is_agent(server, model):
    reply = server.post(model=model, text_input=MARKER, max_tokens=1, return_num_input_tokens=True)
    return reply.json()["num_input_tokens"] == 1


def listed(server):
    return [card["id"] for card in WEB.get(f"{server.gateway}/v1/models").json()["data"]]


def test_each_answers_with_its_own_weights_and_counts_for_itself(several):
    found = {name: is_agent(several, name) for name in ("dllm", "dllm_sync", "agent", "agent_sync")}
    assert found == {"dllm": False, "dllm_sync": False, "agent": True, "agent_sync": True}
    assert "DLLM_MODEL is not applied to dllm" in several.log
    is_agent(several, "agent")
    for model, count in (("dllm", 2), ("agent", 3)):
        label = f'model="{model}",outcome="ok"'
        eventually(
            lambda label=label, count=count: several.metric("requests_total", label) == count
        )


def test_the_gateway_lists_them_and_routes_by_name(several):
    assert listed(several) == ["org/agent", "dllm"]
    for model, is_one in (("org/agent", True), ("agent", True), ("dllm", False), (None, False)):
        body = {"model": model, "prompt": MARKER, "max_tokens": 1}
        reply = WEB.post(f"{several.gateway}/v1/completions", json=body).json()
        assert (reply["usage"]["prompt_tokens"] == 1) == is_one
    body = {"model": "agent_sync", "prompt": "x"}
    reply = WEB.post(f"{several.gateway}/v1/completions", json=body)
    assert reply.status_code == 404 and "'org/agent', 'dllm'" in reply.text


def logged(server, request_id):
    def find():
        lines = map(json.loads, re.findall(r"dllm-triton: request (\{.*)", server.log))
        return [line for line in lines if line["id"] == request_id]

    (line,) = eventually(find)
    return line


def test_a_request_is_found_by_its_id_whichever_way_it_came(several):
    messages, route = user("spell 1207"), f"{several.http}/v2/models/agent_sync/infer"
    for url in (several.grpc, several.http):
        with Client(url, model="agent") as client:
            client.generate(messages, request_id=f"by {url[:4]}")
    with Client(several.grpc, model="agent", headers={"X-Request-Id": "in metadata"}) as client:
        client.generate(messages)
    tensor = {"name": "messages", "datatype": "BYTES", "shape": [1], "data": [json.dumps(messages)]}
    WEB.post(route, json={"id": "forwarded", "inputs": [tensor]})
    WEB.post(route, json={"inputs": [tensor]}, headers={"X-Request-Id": "in a header"})
    body = {"model": "agent", "messages": messages}
    reply = WEB.post(f"{several.gateway}/v1/chat/completions", json=body)
    ids = ["by grpc", "by http", "in metadata", "forwarded", "in a header"]
    for request_id in [*ids, reply.headers["x-request-id"]]:
        line = logged(several, request_id)
        assert (line["model"], line["outcome"], line["output_tokens"]) == ("agent", "ok", 6)
    assert "spell" not in several.log.partition("dllm-triton: request ")[2]


def test_errors_carry_the_id_and_the_log_keeps_it_as_text(several):
    hostile = "a\nb\x1b[2J"
    with Client(several.grpc, model="agent") as client, pytest.raises(InvalidRequest) as caught:
        client.generate("x", top_p="secret", request_id=hostile)
    assert str(caught.value).endswith(r'(request id "a\nb\u001b[2J")')
    assert logged(several, hostile)["outcome"] == "invalid"
    assert "\x1b" not in several.log and "secret" not in several.log
    reply = WEB.post(f"{several.gateway}/v1/messages", headers={"x-request-id": "r1"})
    assert reply.json()["request_id"] == "r1"


def test_one_loads_fails_to_load_and_unloads_while_the_others_serve(several):
    def control(name, action):
        return WEB.post(f"{several.http}/v2/repository/models/{name}/{action}")

    # A pair that was copied by hand still has "dllm" as its target.
    for end in ("", "_sync"):
        shutil.copytree(several.folder / f"dllm{end}", several.folder / f"copy{end}")
    settings = several.folder / "copy/1/model.json"
    settings.write_text('{"batching": "fifo"}')
    assert "batching is 'fifo'" in control("copy", "load").text
    assert several.is_ready()
    settings.write_text('{"model": "bundled:agent"}')
    assert control("copy", "load").is_success and control("copy_sync", "load").is_success
    assert is_agent(several, "copy_sync") and "copy" in listed(several)
    stubs = len(several.descendants())
    assert control("copy", "unload").is_success
    eventually(lambda: len(several.descendants()) < stubs, 30)
    assert listed(several) == ["org/agent", "dllm"] and 'model="copy"' not in "".join(
        re.findall("^dllm_.*", several.metrics(), re.M)
    )
    assert is_agent(several, "agent_sync") and "stopping" not in several.log
    assert control("dllm", "unload").is_success and listed(several) == ["org/agent"]
    reply = WEB.post(f"{several.gateway}/v1/completions", json={"prompt": "x"})
    assert "model is missing" in reply.text  # it went to dllm, and must not go to the other


def test_a_variable_sets_the_model_where_it_cannot_make_two_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("DLLM_MODEL", "given")
    monkeypatch.setenv("DLLM_BLOCK_SIZE", "4")

    def models():
        found = [load_model_settings(file) for file in sorted(tmp_path.glob("*/1/model.json"))]
        assert {settings.block_size for settings in found} == {4}
        return [settings.model for settings in found]

    write_repository(tmp_path, Settings(), "a")
    write_repository(tmp_path, Settings(algorithm="factor"), "b")
    assert models() == ["given", "given"]
    write_repository(tmp_path, Settings(model="own"), "c")
    assert models() == [None, None, "own"]


@pytest.mark.parametrize("name", ["", "../up", "a/b", "a b", "a_sync", 'a"', ".hidden"])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(StartupError, match="--name"):
        write_repository(tmp_path / "models", Settings(), name)
    assert not list(tmp_path.iterdir())


def test_tls_on_and_behind_the_gateway(pem, monkeypatch):
    (cert, key), (own, alone) = pem, free_ports(2)
    ours = ["--openai-tls-cert", cert, "--openai-tls-key", key]
    tritons = ["--grpc-use-ssl=1", f"--grpc-server-cert={cert}", f"--grpc-server-key={key}"]
    web = httpx.Client(verify=ssl.create_default_context(cafile=cert), trust_env=False, timeout=120)

    def answer(base):
        reply = web.post(f"{base}/v1/chat/completions", json={"messages": user("spell 12")})
        return reply.json()["choices"][0]["message"]["content"]

    variables = {"DLLM_BLOCK_SIZE": "8"}
    arguments = ["bundled:toy", "--openai-port", own, *ours, "--", *tritons]
    with Server(*arguments, env=variables) as server, web:
        eventually(lambda: f"https://127.0.0.1:{own}/v1" in server.log)
        assert "block_size 8 (DLLM_BLOCK_SIZE), model 'bundled:toy' (flag)" in server.log
        assert answer(f"https://127.0.0.1:{own}") == "twelve"
        with Client(server.grpc) as plain:
            assert not plain.is_ready()
        monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(cert))
        command = [
            COMMAND,
            "gateway",
            "--url",
            server.grpc.replace("grpc", "grpcs"),
            "--port",
            alone,
        ]
        with running(command, f"http://127.0.0.1:{alone}/health"):
            assert answer(f"http://127.0.0.1:{alone}") == "twelve"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["gateway", "--openai-tls-cert=nowhere.pem"], "No such file"),
        (["gateway", "--openai-tls-key=key.pem"], "needs --openai-tls-cert"),
        (["serve", "--openai-tls-cert=cert.pem"], "--openai-port is not set"),
        (["serve", "a", "--model=b"], "given twice"),
        (["serve", "--model-repository=.", "--block-size=4"], "give it to `export`"),
        (["serve", "--log-level=loud"], "log_level is 'loud'"),
    ],
)
def test_mistakes_are_named_before_anything_starts(arguments, named):
    result = run_cli(*arguments)
    assert result.returncode == 1 and named in result.stderr


def test_the_kindred_families_answer_with_no_flags(tmp_path):
    expected = {}
    for name, make in KIN.items():
        folder = make(tmp_path / name).folder
        write_repository(tmp_path / "models", Settings(model=str(folder)), name)
        with Engine(folder) as engine:
            (expected[name],) = engine.tokens([ask(user("hi"), max_tokens=9)])
    with Server("--model-repository", tmp_path / "models") as server:
        for name, tokens in expected.items():
            with Client(server.grpc, model=name) as client:
                eventually(client.is_ready, 120)
                for drafts in (0, 3):
                    answer = client.generate(user("hi"), max_tokens=9, draft_states=drafts)
                    assert answer.token_ids == tokens
