"""No Docker engine runs in CI. So the files are validated, and the scripts and the proxy run."""

import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import anthropic
import openai as sdk
import pytest
from packaging.requirements import Requirement

from dllm_client import Client
from dllm_client.protocol import limits
from load.faulty_plugin import ENDLESS
from load.fleet import cached_share, haproxy, router
from load.manifests import MANIFESTS, documents
from load.server import running
from support import pictures
from support.engine import user
from support.server import COMMAND, ROOT, WEB, Server, eventually, free_ports

DEPLOY, TOOLS = ROOT / "deploy", Path(sys.executable).parent
MAX_BODY_BYTES = 64 << 20


@pytest.mark.parametrize(
    "command",
    [
        ["hadolint", ROOT / "Dockerfile"],
        ["check-jsonschema", "--builtin-schema", "vendor.compose-spec", DEPLOY / "compose.yaml"],
        ["kubernetes-validate", "--strict", *DEPLOY.glob("kubernetes/*.yaml")],
    ],
    ids=lambda command: command[0],
)
def test_files_are_valid(command):
    result = subprocess.run([TOOLS / command[0], *command[1:]], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "WARN" not in result.stdout


def test_the_entrypoint_caps_bodies_and_needs_the_images_own_server(tmp_path):
    def run(*arguments):
        command = [DEPLOY / "image/entrypoint.sh", *arguments]
        return subprocess.run(
            command, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, capture_output=True, text=True
        )

    assert "no tritonserver" in run().stderr
    for name in ("tritonserver", "dllm-triton"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s|" "$@"')
        (tmp_path / name).chmod(0o755)
    cap = "--|--http-max-input-size=67108864|"
    assert run().stdout == f"serve|--host|0.0.0.0|{cap}"
    assert (
        run("--model", "a b", "--", "--x").stdout == f"serve|--host|0.0.0.0|--model|a b|{cap}--x|"
    )


def test_the_health_check(server):
    for port, is_healthy in ((server.ports["http"], True), (free_ports(1)[0], False)):
        result = subprocess.run(
            DEPLOY / "image/health.sh", env=os.environ | {"HEALTH_PORT": str(port)}
        )
        assert (result.returncode == 0) == is_healthy


def test_two_replicas_behind_haproxy(server):
    with (
        Server("--plugins=load.faulty_plugin", "--shutdown-delay=3", openai=True) as second,
        haproxy(server.ports, second.ports) as (urls, openai),
    ):
        for url in urls:
            check_balance_and_streaming(url, [server, second])
        check_gateways(openai, urls)
        route = f"{urls[0]}/v2/models/dllm/generate"
        assert WEB.post(route, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413
        assert WEB.post(route, content=iter([b"{}"])).status_code == 411
        assert WEB.post(f"{urls[0]}/v2/logging", json={}).status_code == 403
        check_that_a_stop_loses_nothing(urls, second)


def test_the_router_sends_a_conversation_back_to_its_cache():
    with (
        Server(openai=True) as one,
        Server(openai=True) as other,
        router(one.ports, other.ports) as port,
    ):
        assert cached_share(port, seed=0) >= 0.85
        eventually(lambda: all(own.metric("requests_total", '"ok"') >= 64 for own in (one, other)))
        client = sdk.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        asked = {"model": "dllm", "messages": user("spell 123456"), "max_tokens": 32}
        chunks = client.chat.completions.create(stream=True, **asked)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text.endswith("four hundred fifty six")
        with pytest.raises(sdk.BadRequestError, match="threshold"):  # so our parameters pass
            client.chat.completions.create(extra_body={"threshold": "high"}, **asked)
        assert client.responses.create(model="dllm", input="spell 7").output_text == "seven"
        claude = anthropic.Anthropic(base_url=f"http://127.0.0.1:{port}", api_key="unused")
        assert claude.messages.create(**asked).content[0].text == text
        other.stop()
        assert cached_share(port, seed=1, conversations=4, turns=2) > 0


def test_the_manifests_name_the_gateways_port_and_its_metrics(server):
    files = [DEPLOY / "kubernetes/deployment.yaml", DEPLOY / "inference-extension/picker.yaml"]
    deployment, picker, pool, _, runtime, _ = documents([*files, *MANIFESTS])
    pod = deployment["spec"]["template"]
    assert pool["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    for own, port in (
        (pod["spec"], pool["spec"]["targetPorts"][0]["number"]),
        (runtime["spec"], runtime["spec"]["containers"][0]["ports"][0]["containerPort"]),
    ):
        assert own["containers"][0]["args"][-2:] == ["--openai-port", str(port)]

    def gauges():
        text = WEB.get(server.openai.replace("/v1", "/metrics")).text
        return [float(re.search(rf"^{engine[key]}{{.*}} (\S+)$", text, re.M)[1]) for key in keys]

    (engine,) = picker["plugins"][-1]["parameters"]["engineConfigs"]
    keys = "queuedRequestsSpec", "runningRequestsSpec", "kvUsageSpec"
    with Client(server.grpc) as client, closing(client.stream("x", **ENDLESS)) as stream:
        next(stream)
        eventually(lambda: (found := gauges())[:2] == [0, 1] and 0 < found[2] < 1)
    eventually(lambda: gauges() == [0, 0, 0])


def test_photos_pass_through_haproxy(tmp_path):
    photo = pictures.saved(pictures.noise(4032, 3024), "JPEG", quality=96)
    assert len(photo) > limits.INPUT_BYTES
    options = {"max_tokens": 1, "steps": 1}
    with (
        Server("--model", pictures.gemma(tmp_path).folder, openai=True) as server,
        haproxy(server.ports, server.ports) as (urls, openai),
    ):
        for url in urls:
            with Client(url) as client:
                eventually(client.is_ready)
                assert client.generate("<|image|>", images=[photo], **options).num_input_tokens > 60
        body = {"messages": pictures.shown(photo), **options}
        chat = WEB.post(f"http://127.0.0.1:{openai}/v1/chat/completions", json=body)
        assert chat.json()["usage"]["prompt_tokens"] > 60

        # The largest body that the proxy takes reaches the model, whose own limit then applies.
        largest = b'{"text_input": "<|image|>", "image": "'.ljust(MAX_BODY_BYTES - 2, b"A") + b'"}'
        refusal = WEB.post(f"{urls[0]}/v2/models/dllm/generate", content=largest)
        assert f"at most {limits.BYTES_WITH_IMAGES} are allowed" in refusal.text


def check_gateways(port, urls):
    """Those of the replicas, and one in front of the proxy, which hides the list of models."""

    def check(port):
        body = {"model": "dllm", "messages": user("spell 12")}
        for _ in range(2):
            reply = WEB.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body).json()
            assert reply["choices"][0]["message"]["content"] == "twelve"

    check(port)
    for url, own in zip(urls, free_ports(2), strict=True):
        command = [COMMAND, "gateway", "--url", url, "--port", own]
        with running(command, f"http://127.0.0.1:{own}/health"):
            check(own)


def check_balance_and_streaming(url, replicas):
    with Client(url) as client:
        eventually(client.is_ready)
        streams = [client.stream("x", **ENDLESS) for _ in range(4)]
        # Each first block arrives while its request has most of a minute still to run.
        assert all(next(stream).finish_reason is None for stream in streams)
        eventually(lambda: [replica.metric("requests_running") for replica in replicas] == [2, 2])
        for stream in streams:
            stream.close()
    for replica in replicas:
        replica.wait_until_idle()


def check_that_a_stop_loses_nothing(urls, replica):
    def keep_asking(url):
        with Client(url) as client:
            while replica.process.poll() is None:
                answer = client.generate(user("spell 123456"), algorithm="faulty", delay=0.01)
                assert answer.text.endswith("four hundred fifty six")

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(keep_asking, url) for url in urls * 4]
        try:
            eventually(lambda: replica.metric("requests_total", '"ok"') > 30)
        finally:
            replica.stop()
        for caller in callers:
            caller.result()
    assert replica.process.returncode == 0


def test_compose_falls_back_to_the_images_model():
    (default,) = re.findall(r"DLLM_MODEL=(\S+)", (ROOT / "Dockerfile").read_text())
    assert f"- DLLM_MODEL=${{DLLM_MODEL:-{default}}}\n" in (DEPLOY / "compose.yaml").read_text()


def test_the_images_versions_are_pinned_and_allowed():
    lines = (DEPLOY / "image/constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for text in project["dependencies"] + project["optional-dependencies"]["sglang"]:
        requirement = Requirement(text)
        assert pins[requirement.name] in requirement.specifier
