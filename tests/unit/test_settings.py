import re

import pytest

from dllm_backend import Settings, StartupError
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.logits_processors.base import LogitsProcessor
from dllm_backend.settings import load_settings
from support.server import ROOT


@pytest.fixture
def file(tmp_path):
    (tmp_path / "model.json").write_text('{"block_size": 2, "pooling": "last", "overlap": true}')
    return tmp_path / "model.json"


def test_flag_beats_variable_beats_file(file, monkeypatch):
    monkeypatch.setenv("DLLM_BLOCK_SIZE", "4")
    monkeypatch.setenv("DLLM_OVERLAP", "false")
    monkeypatch.setenv("DLLM_PLUGINS", "a, b.c")
    monkeypatch.setenv("DLLM_PORT", "tcp://service")  # Kubernetes sets such names
    settings = load_settings(file, {"block_size": "8"})
    assert (settings.block_size, settings.overlap, settings.pooling) == (8, False, "last")
    assert settings.plugins == ["a", "b.c"]
    monkeypatch.setenv("DLLM_MODLE", "x")
    with pytest.raises(StartupError, match="nearest valid one is 'DLLM_MODEL'"):
        load_settings(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_model_json_as_people_save_it(file, encoding):
    file.write_bytes('\r\n{\r\n"served_model_name": "modèle"\r\n}\r\n\r\n'.encode(encoding))
    assert load_settings(file).served_model_name == "modèle"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (
            '{"max_total_token": 1}',
            "'max_total_token'; the nearest valid one is 'max_total_tokens'",
        ),
        ('{"batching": "fifo"}', "batching is 'fifo': input should be 'fdfo' or 'sync'"),
        ('{"block_size": true}', "block_size is True"),
        ('{"request_timeout": NaN}', "request_timeout is nan"),
        ('{"sglang_args": {"a": 1}}', "needs the sglang worker"),
        ('{"model": "a",}', "not valid JSON.*line 1"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_mistakes_are_named(file, text, named):
    file.write_text(text)
    with pytest.raises(StartupError, match=named):
        load_settings(file)


PARAMETERS = [
    SamplingParameters,
    *(p.Parameters for p in PluginCatalog().find(LogitsProcessor).values()),
]


@pytest.mark.parametrize(
    ("fields", "page"), [(Settings, "settings"), *((p, "api") for p in PARAMETERS)]
)
def test_the_docs_list_every_name(fields, page):
    listed = set(re.findall(r"`(\w+)`", (ROOT / f"docs/{page}.md").read_text()))
    assert fields.model_fields.keys() <= listed
