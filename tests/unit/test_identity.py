"""A fingerprint follows a model's files and the settings that change its answers."""

import json
import shutil

import pytest

from dllm_backend import RequestError, Settings, load
from dllm_backend.settings import BUNDLED_MODEL
from support.server import ROOT


def identity(**settings):
    return load(Settings(kernels="plain", **{"max_total_tokens": 64} | settings))[1].identity


def test_what_changes_it(tmp_path):
    stored = (ROOT / "tests/stored/results-0.2.jsonl").read_text().splitlines()[0]
    usual, copy = json.loads(stored)["fingerprint"], shutil.copytree(BUNDLED_MODEL, tmp_path / "a")
    same = {"model": str(copy), "served_model_name": "x", "max_total_tokens": 128, "device": "cpu"}
    assert identity(**same).fingerprint() == usual

    changes = [{"quantization": "int8"}, {"block_size": 4}, {"algorithm_config": {"threshold": 1}}]
    changes.append({"max_model_len": 32})
    others = [identity(**change).fingerprint() for change in changes]
    loaded_before = identity(**same)
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[len(weights) // 4 * 2] ^= 1
    (copy / "draft").write_bytes(weights)
    (copy / "draft").replace(copy / "model.safetensors")
    with pytest.raises(RequestError, match="changed since it was loaded"):
        loaded_before.fingerprint()
    others.append(identity(**same).fingerprint())
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    others.append(identity(**same).fingerprint())
    assert len({usual, *others}) == 7
