import json
import re

import pytest

from dllm_backend import Settings
from dllm_backend.check.command import check
from dllm_backend.check.reference import Reference
from dllm_backend.engine import describe
from dllm_backend.kernels.rowwise import RmsNorm
from dllm_backend.layout import Layout
from dllm_backend.models import layers
from dllm_backend.models.families.dream import Dream
from dllm_backend.models.families.sdar import Sdar
from dllm_backend.settings import BUNDLED_MODEL
from support import checkpoints, families, published
from support.cases import FAMILIES, KIN
from support.published import edit
from support.server import run_cli

OWN_CODE = """
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

class Config(Qwen3Config):
    model_type = "sdar"

class Model(Qwen3ForCausalLM):
    config_class = Config

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids, attention_mask=attention_mask.bool())
"""


@pytest.fixture
def with_own_code(tmp_path):
    config = json.loads((checkpoints.sdar(tmp_path).folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(OWN_CODE)
    return tmp_path


def test_the_command_against_the_checkpoints_own_code(with_own_code):
    result = run_cli(
        "check", with_own_code, "--trust-remote-code", "--prompt", "hi", "--max-tokens", 9
    )
    assert result.returncode == 0, result.stderr
    assert "the checkpoint's own code" in result.stdout
    assert "the same 12 tokens" in result.stdout  # to the end of a block


def test_it_notices_a_layer_that_is_wrong(sdar, monkeypatch, capsys):
    monkeypatch.setattr(layers, "RmsNorm", lambda kernels, w, eps: RmsNorm(kernels, w * 1.01, eps))
    assert not check(Settings(model=str(sdar.folder)), ["hi"], 9)
    assert "DIFFERENT from token" in capsys.readouterr().out


def test_without_the_flag_no_checkpoint_code_runs(with_own_code):
    (with_own_code / "own.py").write_text("raise SystemExit('it ran')")
    assert check(Settings(model=str(with_own_code)), None, 9)


@pytest.mark.parametrize("name", [*FAMILIES, *KIN, "mdlm"])
def test_every_family_agrees_with_transformers(tmp_path, capsys, name):
    folder = (
        (FAMILIES | KIN).get(name, families.a2d)(tmp_path / name.replace("a2d", "bd3lm")).folder
    )
    assert check(Settings(model=str(folder)), ["a longer prompt, past the window", "hi"], 14)
    assert "against transformers' " in capsys.readouterr().out


@pytest.mark.parametrize("make", published.MAKERS, ids=lambda make: make.__name__)
def test_published_traits_and_code_that_does_not_run(tmp_path, make):
    make(tmp_path)
    assert check(Settings(model=str(tmp_path), trust_remote_code=True), ["hi"], 6)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": checkpoints.SMOLLM},
        {"model": checkpoints.SMOLLM, "dtype": "bfloat16"},
        {"model": checkpoints.ROBERTA},
        {},
    ],
    ids=str,
)
def test_real_weights(settings):
    assert check(Settings(**settings), ["spell 1207"], 8)


def test_a_wrong_mask_makes_the_command_exit_1():
    result = run_cli("check", BUNDLED_MODEL, "--mask-token-id", 7)
    assert result.returncode == 1
    assert "mask token: served with 7, but the checkpoint has 1" in result.stdout


@pytest.mark.parametrize(
    ("make", "name", "family"),
    [(families.a2d, "checkpoint-500", "a2d-mdlm"), (checkpoints.sdar, "SDAR-Chat-b16", None)],
)
def test_what_no_file_says_comes_from_the_name_or_the_user(tmp_path, make, name, family):
    assert check(Settings(model=str(make(tmp_path / name).folder), family=family), ["hi"], 20)


WRONG = {
    "mask": (checkpoints.sdar, {"mask_token_id": 7}, None),
    "block size": (checkpoints.sdar, {"block_size": 8}, None),
    "layout by setting": (
        lambda folder: families.a2d(folder / "bd3lm"),
        {"family": "a2d-mdlm"},
        None,
    ),
    "layout": (checkpoints.sdar, {}, (Sdar, {"masks": Layout("causal", two_way_canvas=True)})),
    "shift": (checkpoints.sdar, {}, (Sdar, {"masks": Layout("grid", shift=True)})),
    "no shift": (families.dream, {}, (Dream, {"masks": Layout("full")})),
}


@pytest.mark.parametrize("by_answers_alone", [False, True])
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_fact_fails(tmp_path, monkeypatch, capsys, fault, by_answers_alone):
    make, settings, layouts = WRONG[fault]
    if layouts:
        monkeypatch.setattr(layouts[0], "layouts", layouts[1])
    if by_answers_alone:
        monkeypatch.setattr(Reference, "disagreements", lambda *_: [])
    assert not check(Settings(model=str(make(tmp_path).folder), **settings), ["hi"], 9)
    assert ("DIFFERENT from token" in capsys.readouterr().out) == by_answers_alone


@pytest.mark.parametrize("by_answers_alone", [False, True])
@pytest.mark.parametrize("stops", ["", "<|end|> thousand"])
def test_a_missing_or_extra_stop_token_fails(bundled, monkeypatch, stops, by_answers_alone):
    ids = frozenset(bundled.build.tokenizer.encode(stops))
    monkeypatch.setattr(describe, "find_stops", lambda *_: ids)
    if by_answers_alone:
        monkeypatch.setattr(Reference, "disagreements", lambda *_: [])
    assert not check(Settings(), ["spell 1207"], 16)


def test_another_template_fails(tmp_path, capsys):
    (file := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert not check(Settings(chat_template=str(file)), ["hi"], 4)
    assert "DIFFERENT prompt tokens" in capsys.readouterr().out


def test_an_unknown_architecture_is_taken_at_its_familys_word(tmp_path, monkeypatch, capsys):
    edit(checkpoints.sdar(tmp_path).folder / "config.json", architectures=["Blocky"])
    assert check(Settings(model=str(tmp_path), family="sdar"), ["hi"], 9)
    assert re.search("layout is NOT checked.*Qwen3ForCausalLM", capsys.readouterr().out, re.S)
    monkeypatch.setattr(Sdar, "architectures", ("Blocky",))  # as a plugin's
    assert check(Settings(model=str(tmp_path)), ["hi"], 9)
    assert "our own layers" in capsys.readouterr().out
    assert not check(Settings(model=str(tmp_path), mask_token_id=7), ["hi"], 9)
