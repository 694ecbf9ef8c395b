"""Runs the examples. An output block that follows one is what it must print."""

import os
import re
import subprocess
import sys

import pytest

from support.server import ROOT, Server, eventually

PAGES = [
    "README.md",
    "docs/clients.md",
    "docs/api.md",
    "docs/agents.md",
    "docs/architecture.md",
    "docs/decisions.md",
    "docs/offline.md",
    "docs/serving.md",
    "docs/training.md",
]
BLOCK = re.compile(r"```(bash|python)\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)


def server_for(page, code):
    return "agent_server" if page == "docs/agents.md" or "tools=" in code else "server"


EXAMPLES = [
    pytest.param(server_for(page, match[2]), *match.groups(), id=f"{page}-{index}")
    for page in PAGES
    for index, match in enumerate(BLOCK.finditer((ROOT / page).read_text()))
    if not match[2].startswith("make ")
]


@pytest.mark.parametrize(("fixture", "language", "code", "printed"), EXAMPLES)
def test_example(request, fixture, tmp_path, language, code, printed):
    server = request.getfixturevalue(fixture)
    for port, endpoint in (("8000", "http"), ("8001", "grpc"), ("8080", "openai")):
        code = code.replace(f":{port}", f":{server.ports[endpoint]}")
    code = re.sub(
        r"(?:\.venv/bin/)?dllm-triton (generate|chat)(?! --model)",
        rf"dllm-triton \1 --url {server.grpc}",
        code,
    )
    shell = ["bash", "-euo", "pipefail"] if language == "bash" else [sys.executable]
    environment = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    result = subprocess.run(
        [*shell, "-c", code], capture_output=True, text=True, cwd=tmp_path, env=environment
    )
    assert result.returncode == 0, result.stderr
    assert printed is not None
    assert result.stdout.split() == printed.split()


def test_make_serve_prints_a_request_that_works(tmp_path):
    # The ports are appended to the command, and `make` wants them inside ARGS.
    command = ["bash", "-c", 'exec make --silent serve ARGS="$*"', "make"]
    with Server(command=command, cwd=ROOT) as server:
        curl = eventually(lambda: re.search(r"curl .*", server.log))[0]
        answer = subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
    assert "one thousand two hundred seven" in answer


def test_links_and_make_targets_exist():
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= targets
        for link, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
            linked = page.parent / (link or page.name)
            assert linked.exists(), f"{page.name}: {link}"
            if section:
                titles = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert section in anchors, f"{page.name}: {link}#{section}"


def test_ci_runs_every_folder_of_tests():
    targets = re.findall(r"\btest[a-z-]*", (ROOT / ".ci/run").read_text())
    command = ["make", "--dry-run", *targets]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    folders = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert folders == set(re.findall(r" tests/(\w+)(?= |$)", run, re.M))
