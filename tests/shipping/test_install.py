"""Installs outside the checkout. Dependencies are borrowed from this environment, for speed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig

import pytest

from dllm_client import Client
from load.server import free_ports, running
from support.engine import user
from support.server import ROOT, WEB, Server
from support.wire import SPELL, WORDS


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("backend", "client", "model_repository"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *arguments)
    return folder


def install(venv, *targets):
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-deps",
        *targets,
    )
    return borrow_dependencies(venv)


def borrow_dependencies(venv):
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(venv / "bin/python", "-c", "import dllm_backend as b; print(b.__file__)", cwd=venv)
    assert where.startswith(str(venv))
    return venv / "bin/dllm-triton", "serve"


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "build", "--wheel", source)
    return next(source.glob("dist/*.whl"))


def check_two_models_llm_and_a_sheet(command, folder, ask_more=lambda client: None):
    for name, model in (("toy", "bundled:toy"), ("agent", "bundled:agent")):
        printed = run(command[0], "export", "models", "--name", name, "--model", model, cwd=folder)
    serving = shlex.split(printed.rpartition("Serve it with: ")[2])
    (folder / "sheet.csv").write_bytes("Prompt;Née\r\nspell 12;é\r\n".encode("utf-8-sig"))
    with Server(command=serving, cwd=folder) as server, Client(server.grpc, model="toy") as client:
        script = f"from dllm_backend import LLM; print(LLM().generate([{user('spell 7')}])[0].text)"
        assert run(command[0].with_name("python"), "-c", script, cwd=folder).strip() == "seven"
        assert server.post(model="agent_sync", messages=SPELL).json()["text_output"] == WORDS
        flags = ["--url", server.grpc, "--name", "toy", "--input", "sheet.csv"]
        result = json.loads(run(command[0], "generate", *flags, cwd=folder))
        assert (result["text"], result["extra"]) == ("twelve", {"Née": "é"})
        ask_more(client)


def test_the_wheel_works_with_the_plugin_of_the_docs(wheel, tmp_path):
    plugin, page = tmp_path / "plugin", (ROOT / "docs/plugins.md").read_text()
    plugin.mkdir()
    for name, text in re.findall(r"```\w+\n# (\S+\.(?:py|toml))\n(.*?)```", page, re.S):
        (plugin / name).write_text(text)

    def use_the_plugin(client):
        for stride, passes in ((1, 6), (3, 2)):
            result = client.generate(user("spell 1207"), algorithm="left_to_right", stride=stride)
            assert (result.text, result.stats.passes) == (WORDS, passes)
        assert client.generate("1207", input_processor="spell").text == WORDS

    command = install(tmp_path / "venv", wheel, plugin)
    check_two_models_llm_and_a_sheet(command, tmp_path, use_the_plugin)


def test_a_git_url_works(source, tmp_path):
    check_two_models_llm_and_a_sheet(install(tmp_path / "venv", f"git+file://{source}"), tmp_path)


def test_the_client_installs_without_torch(source, server, tmp_path):
    """With its own dependencies, and none borrowed."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    run(*pip, "install", "--no-compile", f"git+file://{source}#subdirectory=client")
    assert not re.search("torch|transformers|nvidia", run(*pip, "list"))
    command, (port,) = tmp_path / "bin/dllm-client", free_ports(1)
    for url in (server.grpc, server.http):
        assert run(command, "generate", "--url", url, "spell 12", cwd=tmp_path) == "twelve\n"
    gateway = f"http://127.0.0.1:{port}"
    with running([command, "gateway", "--url", server.grpc, "--port", port], f"{gateway}/health"):
        reply = WEB.post(f"{gateway}/v1/chat/completions", json={"messages": user("spell 12")})
        assert reply.json()["choices"][0]["message"]["content"] == "twelve"


def test_the_images_install_script(wheel, tmp_path):
    environment = os.environ | {
        "PIP_NO_DEPS": "1",
        "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
    }
    run(ROOT / "deploy/image/install.sh", wheel, tmp_path / "venv", "sglang", env=environment)
    command, _ = borrow_dependencies(tmp_path / "venv")
    run(command, "export", tmp_path / "models")
    assert (tmp_path / "models/dllm_sync/1/model.py").exists()

    # pip refuses a constraint against the package itself, which shows that it gets the file.
    image = shutil.copytree(ROOT / "deploy/image", tmp_path / "image")
    (image / "constraints.txt").write_text("dllm-triton==0")
    command = [image / "install.sh", wheel, tmp_path / "other"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode and "dllm-triton==0" in result.stdout + result.stderr
