import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_backend import Settings, StartupError, load
from dllm_backend.check.command import check
from dllm_backend.workers.memory import free_memory
from support import checkpoints, families
from support.engine import Engine, ask
from support.oracle import check_all, decode, decode_causal, random_prompt
from support.published import edit
from support.quantized import quantize

PROMPTS = [random_prompt(n, n) for n in (3, 9, 20, 33)]


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"shards": 3},
        {"dtype": torch.bfloat16},
        {"dtype": torch.half},
    ],
)
def test_tied_sharded_and_16_bit_checkpoints(tmp_path, options):
    checkpoint = checkpoints.sdar(tmp_path, **options)
    with Engine(tmp_path) as engine:
        outputs = engine.tokens([ask(prompt, max_tokens=12) for prompt in PROMPTS])
    check_all([decode(checkpoint.model, prompt, 12) for prompt in PROMPTS], outputs)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | {"original_max_position_embeddings": 32},
    ],
)
def test_scaled_rotary_embeddings(tmp_path, scaling):
    checkpoint = checkpoints.llama(
        tmp_path, rope_scaling=scaling, attention_bias=True, mlp_bias=True
    )
    with Engine(tmp_path) as engine:
        outputs = engine.tokens([ask(prompt, max_tokens=12) for prompt in PROMPTS])
    check_all([decode_causal(checkpoint.model, prompt, 12) for prompt in PROMPTS], outputs)


def test_experts_stored_as_one_tensor(tmp_path):
    checkpoint = families.sdar_moe(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for layer in (0, 1):
        for part in ("gate_proj", "up_proj", "down_proj"):
            stem = f"model.layers.{layer}.mlp.experts"
            matrices = [tensors.pop(f"{stem}.{i}.{part}.weight") for i in range(8)]
            tensors[f"{stem}.{part}"] = torch.stack(matrices)
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    with Engine(tmp_path) as engine:
        (tokens,) = engine.tokens([ask(PROMPTS[1], max_tokens=12)])
    decode(checkpoint.model, PROMPTS[1], 12).check(tokens)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "named"),
    [
        ({}, {NORM: None}, f"lacks the tensor {NORM}"),
        ({}, {"model.extra.weight": torch.ones(1)}, "unexpected tensors, such as model.extra"),
        ({}, {NORM: torch.ones(63)}, rf"{NORM} has shape \[63\], not the config's \[64\]"),
        ({}, {NORM: torch.ones(64, dtype=torch.int8)}, "quantized"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "RoPE type 'dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantization_config"),
        ({"hidden_act": "relu"}, {}, "hidden_act"),
        ({"use_sliding_window": True}, {}, "use_sliding_window"),
        ({"hidden_size": None}, {}, "lacks hidden_size"),
        ({"architectures": ["GPT2LMHeadModel"]}, {}, "architecture GPT2LMHeadModel; supported: "),
        ({"mask_token_id": 400}, {}, "mask_token_id is 400"),
    ],
)
def test_a_checkpoint_never_loads_as_another_model(tmp_path, config, tensors, named):
    def merged(old, new):
        return {key: value for key, value in (old | new).items() if value is not None}

    model = checkpoints.sdar(tmp_path / "good").model
    config = merged(json.loads((tmp_path / "good/config.json").read_text()), config)
    folder = checkpoints.write(tmp_path / "bad", config, {})
    save_file(merged(dict(model.state_dict()), tensors), folder / "model.safetensors")
    with pytest.raises(StartupError, match=named):
        load(Settings(model=str(folder)))


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    checkpoints.sdar(tmp_path, shards=2)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(StartupError, match=f"{shard.name} is damaged or truncated"):
        load(Settings(model=str(tmp_path)))
    shard.unlink()
    with pytest.raises(StartupError, match=f"has no {shard.name}"):
        load(Settings(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 5000}, "max_model_len is 5000"),
        ({"max_total_tokens": 10**12}, "max_total_tokens"),
        ({"max_batch_tokens": 4}, "max_batch_tokens is 4"),
        ({"device": "cuda:9"}, "device"),
        ({"quantization": "fp8", "device": "cpu"}, "quantization"),
        ({"algorithm": "jacobi"}, "can use"),
        ({"algorithm_config": {"treshold": 1}}, "nearest valid one is 'threshold'"),
        ({"plugins": ["not_installed"]}, "plugin not_installed"),
        ({"plugins": ["json"]}, "plugin json defines no class"),
    ],
)
def test_settings_that_cannot_work(settings, named):
    with pytest.raises(StartupError, match=named):
        load(Settings(**settings))


MEASURE = """
import re, sys, torch
from dllm_backend import Settings, load
def memory(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
warm = load(Settings())
before = memory("VmRSS")
loaded = load(Settings(model=sys.argv[1]))
print(memory("VmRSS") - before, memory("VmHWM") - before, loaded[0].capacity.total_tokens)
"""


def test_loading_streams_and_the_pool_is_resident_only_as_it_fills(tmp_path):
    shape = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
    checkpoints.sdar(tmp_path, shards=4, dtype=torch.bfloat16, **shape)
    stored = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    result = subprocess.run(
        [sys.executable, "-c", MEASURE, tmp_path], capture_output=True, check=True
    )
    held, peak, pool_tokens = map(int, result.stdout.split())
    assert peak < 1.3 * held
    assert held < 2.2 * stored  # float32 where the CPU has no 16-bit kernel
    assert pool_tokens * 16 * 256 > held


@pytest.mark.parametrize(("name", "tied"), [("int4", True), ("nvfp4", False)])
def test_a_quantized_checkpoint_stays_narrow_while_it_loads(tmp_path, name, tied):
    shape = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1}
    shape |= {"tie_word_embeddings": tied, "dtype": torch.bfloat16}
    narrow, _ = quantize(checkpoints.sdar(tmp_path / "model", **shape).folder, name)
    layer = load_file(narrow / "model.safetensors")
    layers = {k.replace(".0.", f".{n}."): v.clone() for k, v in layer.items() for n in range(64)}
    # As in small real models, the vocabulary is about half of the file.
    tables = ["model.embed_tokens.weight", *["lm_head.weight"] * (not tied)]
    layers |= {key: layer[key].bfloat16().repeat(250, 1)[1:] for key in tables}
    if tied:
        layers.pop("lm_head.weight", None)
    save_file(layers, narrow / "model.safetensors")
    edit(narrow / "config.json", num_hidden_layers=64, vocab_size=250 * 400 - 1)
    result = subprocess.run(
        [sys.executable, "-c", MEASURE, narrow], capture_output=True, check=True
    )
    _, peak, _ = map(int, result.stdout.split())
    assert peak < 1.25 * (narrow / "model.safetensors").stat().st_size


def test_a_containers_limit_counts(tmp_path):
    files = {"memory.max": "5000", "memory.current": "3000", "memory.stat": "inactive_file 500\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert free_memory(torch.device("cpu"), tmp_path) == 2500
    (tmp_path / "memory.max").write_text("max\n")
    assert free_memory(torch.device("cpu"), tmp_path) > 10**8


def with_a_stale_copy(folder, name):
    """The index puts the tensor in one shard, and each of the others has an old one."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    old = torch.zeros_like(load_file(folder / index[name])[name])
    for file in set(index.values()) - {index[name]}:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / file).items()}
        save_file(tensors | {name: old}, folder / file)


def test_the_index_decides_between_copies(tmp_path):
    checkpoint = checkpoints.sdar(tmp_path, shards=3)
    with_a_stale_copy(tmp_path, "lm_head.weight")
    with Engine(tmp_path) as engine:
        (tokens,) = engine.tokens([ask(PROMPTS[1], max_tokens=12)])
    decode(checkpoint.model, PROMPTS[1], 12).check(tokens)


def test_it_does_for_a_masked_language_model_too(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=400, intermediate_size=48, **sizes)
    model = checkpoints.randomize(transformers.BertForMaskedLM(config))
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    checkpoints.copy_tokenizer(tmp_path)
    with_a_stale_copy(tmp_path, "bert.embeddings.word_embeddings.weight")
    with Engine(tmp_path) as engine:
        (tokens,) = engine.tokens([ask([5, 6], max_tokens=1)])
    assert tokens == [model(torch.tensor([[5, 6, checkpoints.MASK]])).logits[0, 2].argmax()]


@pytest.mark.parametrize("named", [None, "other.safetensors", "model.safetensors.index.json"])
def test_the_files_that_count_are_those_that_transformers_takes(tmp_path, named):
    model = checkpoints.llama(tmp_path, shards=2).model
    for seed, file in enumerate(["model.safetensors", "other.safetensors"], 1):
        save_file(checkpoints.randomize(model, seed).state_dict(), tmp_path / file)
    edit(tmp_path / "config.json", transformers_weights=named)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with Engine(tmp_path) as engine:
        (tokens,) = engine.tokens([ask(PROMPTS[1], max_tokens=8)])
    decode_causal(theirs, PROMPTS[1], 8).check(tokens)


def test_an_index_of_another_save_is_refused(tmp_path):
    checkpoints.sdar(tmp_path, shards=2)
    file = tmp_path / "model.safetensors.index.json"
    index = json.loads(file.read_text())["weight_map"]
    (other,) = set(index.values()) - {index[NORM]}
    for weight_map, named in ((index | {NORM: other}, f"{NORM} in {other}"), ([], "weight_map")):
        edit(file, weight_map=weight_map)
        with pytest.raises(StartupError, match=named):
            load(Settings(model=str(tmp_path)))


def test_yarn_raises_the_limit_and_not_the_default(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    checkpoint = checkpoints.llama(tmp_path, rope_scaling=yarn, max_position_embeddings=64)
    assert load(Settings(model=str(tmp_path)))[0].capacity.max_model_len == 64
    prompt = random_prompt(240, 0)
    with Engine(tmp_path, max_model_len=256) as engine:
        (tokens,) = engine.tokens([ask(prompt, max_tokens=16)])
    decode_causal(checkpoint.model, prompt, 16).check(tokens)
    with pytest.raises(StartupError, match="max_model_len is 257: the model's limit is 256"):
        load(Settings(model=str(tmp_path), max_model_len=257))


def test_yarns_original_length_may_stand_at_the_top_of_the_config(tmp_path):
    options = {"max_position_embeddings": 128, "original_max_position_embeddings": 32}
    checkpoints.llama(tmp_path, rope_scaling={"rope_type": "yarn", "factor": 4.0}, **options)
    assert check(Settings(model=str(tmp_path)), ["hi"], 8)
