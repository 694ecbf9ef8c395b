"""Coding agents, from their makers' packages, each complete a turn with a tool call.

They are set up by the lines in docs/coding-agents.md. `make test-agents` installs them, and runs
this in a network namespace that has only loopback.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
import transformers

from load.checkpoints import Shape, write
from support import agents, published
from support.server import ROOT, Server

INSTALLED = Path(sys.prefix, "agents")
PAGE = (ROOT / "docs/coding-agents.md").read_text()
SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41
# No telemetry, no updates and no lists of prices.
QUIET = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
QUIET |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1"}
QUIET_CODEX = (
    "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
)


def example(section, language):
    return re.search(rf"## {section}\n.*?```{language}\n(.*?)```", PAGE, re.S)[1]


def write_model(folder):
    """With SDAR's template, and a vocabulary of English, or a prompt would have 50,000 tokens."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(topics.values(), 8000, show_progress=False)
    backend.add_special_tokens([*published.QWEN_MARKERS, "<|mask|>"])
    backend.add_tokens([*agents.TAGGED, *agents.THINK])
    mask, end = map(backend.token_to_id, ["<|mask|>", "<|im_end|>"])
    write(Shape(1, 32, 2, 1, 16, 48, backend.get_vocab_size(), mask=mask, block=16), folder)
    published.edit(folder / "config.json", eos_token_id=end, max_position_embeddings=65536)
    template = Path(sys.prefix, "trl/trl/chat_templates/qwen3.jinja").read_text()
    tokenizer = tokenizers.Tokenizer.from_str(backend.to_str())
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template
    )
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it by make test-agents"
    with socket.socket() as own:
        fcntl.ioctl(own, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
    folder = write_model(tmp_path_factory.mktemp("model"))
    flags = "--plugins=support.scripted_agent", "--algorithm=scripted_agent", "--log-requests"
    environment = {"SCRIPTED_TOKENIZER": str(folder / "tokenizer.json"), "DLLM_API_KEY": "the-key"}
    with Server(folder, *flags, openai=True, env=environment) as server:
        yield server


class Workspace:
    def __init__(self, server, home):
        self.server, self.home, self.secret = server, home, f"secret-{secrets.token_hex(4)}"
        (home / "notes.txt").write_text(self.secret)
        (home / "node_modules").symlink_to(INSTALLED / "node_modules")
        self._logged = len(server.log)

    def addressed(self, text):
        return text.replace(":8080", f":{self.server.ports['openai']}")

    def run(self, *command):
        programs = [INSTALLED / "node_modules/.bin", INSTALLED / "litellm/bin"]
        path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        environment = QUIET | {"PATH": path, "HOME": str(self.home), "DLLM_API_KEY": "the-key"}
        result = subprocess.run(
            [shutil.which(command[0], path=path), *map(self.addressed, command[1:])],
            cwd=self.home,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def check(self, printed):
        """Only the tool's result holds the secret. No request may have been refused on the way."""
        assert f"The note says {self.secret}." in printed
        lines = re.findall(r"request (\{.*)", self.server.log[self._logged :])
        assert {json.loads(line)["outcome"] for line in lines} == {"ok"}
        return [own for own in map(json.loads, lines) if own["passes"]]


@pytest.fixture
def workspace(server, tmp_path):
    return Workspace(server, tmp_path)


def check_cache(requests):
    first, second = requests
    assert second["cached_tokens"] >= 0.9 * (first["prompt_tokens"] + first["output_tokens"]) > 5000


def test_codex(workspace):
    (workspace.home / ".codex").mkdir()
    config = QUIET_CODEX + workspace.addressed(example("Codex CLI", "toml"))
    (workspace.home / ".codex/config.toml").write_text(config)
    check_cache(
        workspace.check(workspace.run("codex", "exec", "--skip-git-repo-check", "Read my notes"))
    )


def test_claude_code(workspace):
    script = example("Claude Code", "bash").rstrip() + " -p 'Read my notes'"
    check_cache(workspace.check(workspace.run("bash", "-euc", script)))


@pytest.mark.parametrize("streams", [False, True])
def test_vercels_ai_sdk(workspace, streams):
    script = example("Vercel's AI SDK", "js")
    script = (
        script.replace("generateText", "streamText").replace("result.text", "await result.text")
        if streams
        else script
    )
    (workspace.home / "agent.mjs").write_text(workspace.addressed(script))
    assert len(workspace.check(workspace.run("node", "agent.mjs"))) == 2


LITELLM_GOES_ON = """
read = {"type": "function", "function": {"name": "read_notes", "parameters": {"type": "object"}}}
message = litellm.completion(messages=messages, tools=[read], **server).choices[0].message
(call,) = message.tool_calls
messages += message, {"role": "tool", "tool_call_id": call.id, "content": open("notes.txt").read()}
chunks = litellm.completion(messages=messages, tools=[read], stream=True, **server)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
"""
LITELLM_FALLS_BACK = """
models = [{"model_name": "small", "litellm_params": server}]
models += [{"model_name": "large", "litellm_params": server | {"mock_response": "It fell back."}}]
router = litellm.Router(models, context_window_fallbacks=[{"small": ["large"]}])
print(router.completion("small", [{"role": "user", "content": "the " * 70000}]))
"""


def test_litellm(workspace):
    script = example("LiteLLM", "python")
    workspace.check(workspace.run("python", "-c", script + LITELLM_GOES_ON))
    assert "It fell back." in workspace.run("python", "-c", script + LITELLM_FALLS_BACK)
