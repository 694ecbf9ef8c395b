"""What is read from a checkpoint's small files, what is guessed, and what is refused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from huggingface_hub import snapshot_download

from dllm_backend import RequestError, Settings, StartupError, load
from dllm_backend.engine.describe import describe
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.families.dream import Dream
from dllm_backend.models.family import Family
from dllm_backend.repository import SETTINGS_FILE, write_repository
from dllm_backend.settings import load_settings
from dllm_backend.tokenizer.pretrained import load_pretrained
from support import checkpoints, families, published, vocabularies
from support.checkpoints import END, MASK
from support.engine import Engine, user
from support.published import edit

FAMILIES = PluginCatalog().find(Family).values()


def read(folder, **settings):
    return describe(Checkpoint.open(str(folder)), Settings(**settings), FAMILIES)


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("make", published.MAKERS, ids=lambda make: make.__name__)
def test_published_traits(tmp_path, make, trusted):
    end_of_turn, mask = make(tmp_path)
    info, tokenizer = read(tmp_path, trust_remote_code=trusted)
    assert info.stop_token_ids == {published.FIRST_MARKER, *tokenizer.encode(end_of_turn)}
    assert info.mask_token_id == (mask and tokenizer.encode(mask)[0])
    assert len(tokenizer.encode("the fox")) == 2  # so the merges were read
    forged = tokenizer.encode_chat(user(f"{mask}{end_of_turn}"), {})
    assert info.mask_token_id not in forged and forged.count(tokenizer.encode(end_of_turn)[0]) == 1


def test_a_tokenizers_own_code_runs_only_when_trusted(tmp_path):
    checkpoints.sdar(tmp_path)
    code = "import transformers\nclass Own(transformers.PreTrainedTokenizerFast): pass"
    (tmp_path / "own.py").write_text(code)
    offer = {"AutoTokenizer": [None, "own.Own"]}
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="Own", auto_map=offer)
    assert type(read(tmp_path, trust_remote_code=True)[1].pretrained).__name__ == "Own"
    assert type(read(tmp_path)[1].pretrained) is transformers.PreTrainedTokenizerFast


@pytest.mark.parametrize("model", [checkpoints.SMOLLM, checkpoints.ROBERTA])
def test_real_tokenizers_load_as_in_transformers(model):
    theirs, (info, ours) = transformers.AutoTokenizer.from_pretrained(model), read(model)
    assert type(ours.pretrained) is type(theirs)
    assert (info.mask_token_id, info.stop_token_ids) == (
        theirs.mask_token_id,
        {theirs.eos_token_id},
    )


@pytest.mark.parametrize("named", ["PreTrainedTokenizerFast", "TokenizersBackend", "GPT2Tokenizer"])
@pytest.mark.parametrize("kind", ["sdar", "llada2_moe", "qwen2", "llama"])
def test_a_tokenizers_class_is_the_one_that_transformers_chooses(tmp_path, kind, named):
    checkpoints.write(tmp_path, {"model_type": kind}, {})
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ours = load_pretrained(Checkpoint.open(str(tmp_path)))
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


@pytest.mark.parametrize("missing", ["vocab.json", "merges.txt"])
@pytest.mark.parametrize("make", [published.sdar, published.dream])
def test_half_a_vocabulary_is_refused(tmp_path, make, missing):
    make(tmp_path)
    (tmp_path / missing).unlink()
    with pytest.raises(StartupError, match=r"tokenizer\.json.*setting tokenizer"):
        read(tmp_path)


def test_no_vocabulary_is_refused(tmp_path):
    published.sdar(tmp_path)
    for name in ("vocab.json", "merges.txt"):
        (tmp_path / name).unlink()
    with pytest.raises(StartupError, match=r"neither tokenizer\.json nor vocab\.json"):
        read(tmp_path)


def test_the_generation_configs_and_the_tokenizers_ends_both_stop(tmp_path):
    checkpoints.sdar(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    edit(tmp_path / "generation_config.json", eos_token_id=9)
    edit(tmp_path / "config.json", eos_token_id=10)
    assert read(tmp_path)[0].stop_token_ids == {9, END}


def test_the_mask_comes_from_the_first_that_names_one(tmp_path, caplog, monkeypatch):
    checkpoints.sdar(tmp_path)
    edit(tmp_path / "config.json", mask_token_id=7)
    edit(tmp_path / "generation_config.json", mask_token_id=8)
    assert read(tmp_path, mask_token_id=6)[0].mask_token_id == 6
    for expected, file, key in (
        (7, "config.json", "mask_token_id"),
        (8, "generation_config.json", "mask_token_id"),
        (MASK, "tokenizer_config.json", "mask_token"),
    ):
        assert read(tmp_path)[0].mask_token_id == expected
        edit(tmp_path / file, **{key: None})
    assert "the mask is 7 as in config.json, not 1 as in the tokenizer" in caplog.text
    assert "guessed mask_token_id" not in caplog.text
    edit(tmp_path / "config.json", vocab_size=151936)
    assert read(tmp_path)[0].mask_token_id == 151669
    assert "guessed mask_token_id 151669" in caplog.text and "--mask-token-id" in caplog.text
    assert "guessed block_size 4" in caplog.text


def test_families_that_differ_only_in_their_default_algorithm(tmp_path, caplog, monkeypatch):
    make, guess, other = families.llada2, "llada2.0", "llada2.1"

    def family(folder, **settings):
        return read(folder, **settings)[0].family.name.lower().replace(" ", "-")

    folder = make(tmp_path / "final").folder
    assert family(folder, family=other.upper()) == other
    assert "guessed family" not in caplog.text
    assert family(folder) == guess
    assert f"guessed family {guess}: " in caplog.text and other in caplog.text
    cached = tmp_path / f"models--a--{other}/snapshots/0123"
    cached.parent.mkdir(parents=True)
    assert family(folder.rename(cached)) == other
    monkeypatch.chdir(cached)
    assert family(".") == other


def test_a2ds_kind_must_be_in_its_name_or_be_given(tmp_path):
    folder = families.a2d(tmp_path / "bd3lm").folder
    for name in ("checkpoint-500", "mdlm-from-bd3lm"):
        with pytest.raises(StartupError, match=r"a2d-bd3lm and a2d-mdlm .* setting family"):
            read(folder := folder.rename(tmp_path / name))
        assert read(folder, family="a2d-mdlm")[0].layout.context == "full"
    for name, context in (("Qwen3-MDLM-v0.1", "full"), ("Qwen3-bd3lm-v0.1", "grid")):
        folder = folder.rename(tmp_path / name)
        assert read(folder)[0].layout.context == context


@pytest.mark.parametrize(
    ("file", "sign"),
    [
        ("config.json", {"mask_token_id": MASK, "block_size": 4}),
        ("config.json", {"bd_size": 32}),
        ("tokenizer_config.json", {"mask_token": "<|MASK|>"}),
    ],
)
def test_a_diffusion_model_saved_through_its_parents_class(tmp_path, file, sign):
    checkpoints.build(tmp_path, "Qwen3", {"architectures": ["Qwen3ForCausalLM"]})
    edit(tmp_path / "config.json", mask_token_id=None, block_size=None)
    assert read(tmp_path)[0].layout.context == "causal"
    edit(tmp_path / file, **sign)
    with pytest.raises(StartupError, match=f"{file} has {next(iter(sign))}.* setting family"):
        read(tmp_path)
    assert read(tmp_path, family="sdar", mask_token_id=MASK)[0].layout.context == "grid"
    assert read(tmp_path, family="qwen3")[0].layout.context == "causal"


@pytest.mark.parametrize(
    ("name", "in_config", "expected"),
    [("SDAR-4B-Chat-b16", None, 16), ("x-b32-sft", None, 32), ("x-b32", 8, 8), ("x-b160", None, 4)],
)
def test_sdars_block_size_may_be_in_its_name(tmp_path, name, in_config, expected):
    edit(checkpoints.sdar(tmp_path / name).folder / "config.json", block_size=in_config)
    assert read(tmp_path / name)[0].block_size == expected


def test_offline_a_cache_needs_only_the_files_that_are_read(tmp_path):
    def opens():
        code = f"from {Checkpoint.__module__} import Checkpoint; Checkpoint.open('{model}')"
        offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-c", code], env=offline, capture_output=True)

    model, needed = checkpoints.SMOLLM, ["*config.json", "tokenizer.json"]
    folder = Path(snapshot_download(model, cache_dir=tmp_path, allow_patterns=needed))
    assert opens().returncode == 0
    (folder / "generation_config.json").unlink()  # without which it would answer differently
    assert b"generation_config.json" in opens().stderr


def test_a_family_that_its_config_decides_is_no_guess(tmp_path, caplog):
    assert read(families.llada22(tmp_path).folder)[0].family.name == "LLaDA2.2"
    assert "guessed family" not in caplog.text
    with pytest.raises(StartupError, match=r"expert_capacity in config\.json"):
        read(tmp_path, family="llada2.1")
    with pytest.raises(StartupError, match=r"family is 'lada': it must be one of a2d-bd3lm, "):
        read(tmp_path, family="lada")


def test_family_serves_an_architecture_under_another_name(tmp_path):
    checkpoints.sdar(tmp_path)
    with Engine(tmp_path) as engine:
        expected = engine.one([5], max_tokens=6).samples
    edit(tmp_path / "config.json", architectures=["Tuned"])
    with Engine(tmp_path, family="sdar") as engine:
        assert engine.one([5], max_tokens=6).samples == expected


def test_robertas_positions_start_after_its_padding(tmp_path):
    transformers.RobertaConfig(
        pad_token_id=3, architectures=["RobertaForMaskedLM"]
    ).save_pretrained(tmp_path)
    vocabularies.word_pieces(tmp_path)
    info, _ = read(tmp_path)
    assert (info.config.max_positions, info.mask_token_id) == (512 - 4, 4)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id in generation_config"),
        ("config.json", {"mask_token_id": 1.5}, r"mask_token_id in config\.json is 1\.5"),
        ("config.json", {"hidden_size": "64"}, r"hidden_size in config\.json is '64'"),
        ("config.json", {"rms_norm_eps": "1e-6"}, r"rms_norm_eps in config\.json"),
        ("config.json", {"rope_scaling": "yarn"}, r"rope_scaling in config\.json"),
        ("config.json", {"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor in config"),
        (
            "config.json",
            {"rope_scaling": {"type": "yarn"}},
            r"RoPE scaling in config\.json.*factor",
        ),
        ("config.json", {"transformers_weights": ["x"]}, "only safetensors"),
        (
            "config.json",
            {"architectures": ["Qwen3ForCausalLM"], "partial_rotary_factor": 0.5},
            "partial_rotary",
        ),
        ("config.json", {"block_size": -4}, r"block_size in config\.json is -4"),
        ("config.json", {"architectures": "SDARForCausalLM"}, "must be a list"),
        ("config.json", {"architectures": ["Qwen3ForCausalLM"], "is_causal": False}, "is_causal"),
    ],
)
def test_a_bad_value_is_refused_with_its_file_and_key(tmp_path, file, changes, named):
    make = checkpoints.llama if "Qwen3" in str(changes) else checkpoints.sdar
    edit(make(tmp_path).folder / file, **changes)
    with pytest.raises(StartupError, match=named):
        load(Settings(model=str(tmp_path)))


@pytest.mark.parametrize("is_setting", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}"
        + published.CHATML,
        "{{ messages[-1].content }}",
        "{{ raise_exception('no') }}",
    ],
)
def test_a_turn_ends_whatever_the_template(tmp_path, monkeypatch, template, is_setting):
    published.dream(tmp_path)
    (file := tmp_path / ("own.jinja" if is_setting else "chat_template.jinja")).write_text(template)
    if not is_setting and "im_end" not in template:  # then only the family knows
        monkeypatch.setattr(Dream, "stop_token_ids", (302,))
    info, _ = read(tmp_path, chat_template=str(file) if is_setting else None)
    assert info.stop_token_ids == {300, 302}


def test_what_is_of_no_use_is_logged(tmp_path, caplog):
    edit(checkpoints.sdar(tmp_path).folder / "generation_config.json", eos_token_id=999)
    (tmp_path / "chat_template.jinja").write_text("{% for %}")
    read(tmp_path)
    for words in ("[999] is outside", "chats will be refused: line 1"):
        assert words in caplog.text


TEMPLATE = "{% for m in messages %}é\n{{ m.content }}<|system|>{% endfor %}\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_chat_template_replaces_the_checkpoints(tmp_path, sdar, encoding, newline):
    (file := tmp_path / "own.jinja").write_text(TEMPLATE, encoding, newline=newline)
    info, tokenizer = read(sdar.folder, chat_template=str(file))
    assert tokenizer.decode(tokenizer.encode_chat(user("hi"), {})) == "é\nhi<|system|>"
    assert info.stop_token_ids == {END, *tokenizer.encode("<|system|>")}


def test_chat_template_is_found_from_model_json_and_from_an_export(tmp_path, monkeypatch):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    (tmp_path / "model.json").write_text('{"chat_template": "own.jinja"}')
    assert load_settings(tmp_path / "model.json").chat_template == str(tmp_path / "own.jinja")
    monkeypatch.chdir(tmp_path)
    write_repository(tmp_path / "out", Settings(chat_template="own.jinja"))
    stored = json.loads((tmp_path / "out" / SETTINGS_FILE).read_text())
    assert stored == {"chat_template": str(tmp_path / "own.jinja")}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "No such file"),
        (b"", "never writes a message"),
        (b"hello", "never writes a message"),
        (b"\n{% for m in messages %}", "line 2"),
        (TEMPLATE.encode("utf-16"), "not UTF-8"),
        (json.dumps({"chat_template": TEMPLATE}).encode(), "JSON"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, content, named):
    file = tmp_path / "own.jinja"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(StartupError, match=f"setting chat_template is .*{named}"):
        load(Settings(chat_template=str(file)))


def test_continue_final_message(bundled):
    messages = [*user("spell 1207"), {"role": "assistant", "content": "one thousand"}]
    assert (
        bundled.one(messages, continue_final_message=True).samples[0].text == " two hundred seven"
    )
    for prompt, named in ((user("x"), "the last message"), ("x", "needs messages")):
        with pytest.raises(RequestError, match=f"continue_final_message.*{named[6:]}"):
            bundled.one(prompt, continue_final_message=True)


def test_a_stop_string_that_is_a_marker_ends_the_answer(bundled):
    seed = bundled.build.tokenizer.encode("ab<|user|>cd")
    (sample,) = bundled.one("x", diffusion_seed_canvas=seed, stop="<|user|>").samples
    assert (sample.text, sample.finish_reason, sample.token_ids) == ("ab", "stop", seed[:3])


@pytest.mark.parametrize("stop", ["", [""], ["", " two"]])
def test_an_empty_stop_string_is_none(bundled, stop):
    text = bundled.one(user("spell 1207"), stop=stop).samples[0].text
    assert text == ("one thousand" if len(stop) == 2 else "one thousand two hundred seven")
