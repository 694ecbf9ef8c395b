"""`plan` against what loading then takes."""

import json
import subprocess
import sys

import pytest
import torch

from dllm_backend import LLM, Settings, StartupError
from dllm_backend.engine import planning
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.workers import memory
from load.checkpoints import BENCH, SDAR_1_7B, Shape, config, write
from support import checkpoints, families
from support.cases import FAMILIES
from support.engine import Engine, unsaid_by
from support.quantized import quantize
from support.server import run_cli

GB = 10**9
LOAD = """
import sys, psutil
from dllm_backend import LLM
from dllm_backend.models.stored import return_freed_memory
from dllm_backend.settings import BUNDLED_MODEL
def resident():
    return_freed_memory()
    return psutil.Process().memory_info().rss
settings = {"quantization": sys.argv[2], "max_total_tokens": 64, "kernels": "untuned"}
if "SmolLM" in sys.argv[1]:  # its own tokenizer takes 20 MB, which is much beside so few weights
    settings["tokenizer"] = BUNDLED_MODEL
LLM(sys.argv[1], **settings).close()  # which imports all that it needs
before = resident()
with LLM(sys.argv[1], **settings):
    print(resident() - before)
"""


def plan(model, room=8 * GB, length=None, **settings):
    settings = Settings(**unsaid_by(model) | settings)
    return json.loads(planning.plan(Checkpoint.open(str(model)), settings, room, length, True))


def only_a_config(folder, shape):
    (folder / "config.json").write_text(json.dumps(config(shape)))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_weights_and_the_pool_that_were_foreseen(
    tmp_path, monkeypatch, family
):
    folder = FAMILIES[family](tmp_path / "model").folder
    found = plan(folder, 400_000_000, device="cpu", dtype="bfloat16", max_images=0)
    monkeypatch.setattr(memory, "free_memory", lambda _: 400_000_000 - found["weight_bytes"])
    with Engine(folder, max_total_tokens=None, max_images=0, dtype="bfloat16") as engine:
        runner = engine.worker.runner
        assert found["max_total_tokens"] == runner.capacity.total_tokens
        assert found["kv_bytes_per_token"] == sum(own[0].nbytes for own in runner.pool)
        count = sum(torch.Size(own.shape).numel() for own in runner.weights.named.values())
    tables = (2 * 400 * 64) * ("gemma" in family)  # one more copy, and this file is in float32
    assert found["weight_bytes"] == pytest.approx(2 * count + tables, rel=0.1)


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("larger")
    mixture = write(Shape(2, 1024, 8, 2, 128, 512, 8192, experts=32), folder / "mixture")
    return {"dense": write(BENCH, folder / "dense"), "mixture": mixture}


@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("dense", "none"),
        ("dense", "int4"),
        ("mixture", "int8"),
        (checkpoints.SMOLLM, "int8"),
        (checkpoints.ROBERTA, "none"),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "none"),
    ],
)
def test_it_is_within_a_tenth_of_what_loading_takes(larger, model, quantization):
    model = larger.get(model, model)
    taken = int(subprocess.check_output([sys.executable, "-c", LOAD, model, quantization]))
    found = plan(model, device="cpu", quantization=quantization)
    assert found["weight_bytes"] == pytest.approx(taken, rel=0.1)


def test_a_quantized_checkpoint_goes_by_its_format_or_its_files(tmp_path):
    source = checkpoints.sdar(tmp_path / "model").folder
    folder, _ = quantize(source, "int4")
    layers = 2 * 64 * (3 * 96 + 2 * 6 * 16)
    assert plan(source)["weight_bytes"] - plan(folder)["weight_bytes"] == layers * (2 - 4.5 / 8)
    index = {"metadata": {"total_size": GB}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert plan(folder)["weight_bytes"] == pytest.approx(GB, rel=0.01)


def test_what_would_fit_instead(tmp_path):
    folder = only_a_config(tmp_path, SDAR_1_7B)
    roomy, tight = plan(folder, 24 * GB), plan(folder, 6 * GB)
    assert roomy["kv_bytes_per_token"] == 2 * 28 * 8 * 128 * 2
    assert roomy["fits"] and roomy["requests"] == roomy["max_total_tokens"] // 4096
    assert not tight["fits"] and "--tensor-parallel-size 2" in tight["would_fit_with"]
    assert plan(folder, 6 * GB, tensor_parallel_size=2)["fits"]
    half = plan(folder, 48 * GB, gpu_memory_utilization=0.5)
    taken = sum(half[f"{part}_bytes"] for part in ("weight", "step", "kv_pool"))
    assert taken + memory.CUDA_CONTEXT_BYTES == pytest.approx(24 * GB, rel=0.001)


def test_gpu_memory_utilization_counts_what_the_model_has_and_not_a_trainer(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 17 * GB)
    usable = [
        memory.usable_memory(torch.device("cuda"), Settings(gpu_memory_utilization=share), 7 * GB)
        for share in (None, 0.5, 1)
    ]
    assert usable == [50 * GB, 30 * GB - memory.CUDA_CONTEXT_BYTES, 50 * GB]


def test_loading_makes_the_check_before_it_looks_for_weights(tmp_path, monkeypatch):
    checkpoints.copy_tokenizer(only_a_config(tmp_path, SDAR_1_7B))
    monkeypatch.setattr(memory, "free_memory", lambda _: 3 * GB)
    with pytest.raises(StartupError, match=r"need 4.06 GB.* has 3.00 GB.* --quantization int4"):
        LLM(tmp_path)


@pytest.mark.parametrize("make", [families.llada2, families.diffusion_gemma])
def test_room_for_adapters_counts(tmp_path, make):
    folder, room = make(tmp_path).folder, {"max_loras": 3, "max_lora_rank": 16}
    with Engine(folder, **room) as engine:
        held = sum(own.down.nbytes + own.up.nbytes for own in engine.worker.runner.adapters.factors)
    added = (
        plan(folder, device="cpu", **room)["weight_bytes"]
        - plan(folder, device="cpu")["weight_bytes"]
    )
    assert added == pytest.approx(held, rel=0.2)


def test_the_command(tmp_path):
    result = run_cli("plan", only_a_config(tmp_path, SDAR_1_7B), "--device-memory=6GB", "--tp=2")
    assert "on each of 2 ranks" in result.stdout and "It fits, with" in result.stdout
    assert "such as 24GB" in run_cli("plan", tmp_path, "--device-memory=24").stderr
