"""Checkpoints that ModelOpt, llm-compressor, transformers, GPTQModel and AutoAWQ have written."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from dllm_backend import LLM, Settings, StartupError
from dllm_backend.check.command import check
from dllm_backend.kernels.linear.quantized import QuantizedWeight, dequantize
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.slices import Section
from dllm_backend.models.stored import StoredTensors
from dllm_client import Client, InvalidRequest
from load.standin import cuda_path
from support import checkpoints, families
from support.engine import Engine, user
from support.published import edit
from support.quantized import SMALL, TOLERANCE, distance, scores
from support.quantizers import CASES
from support.reading import read_slice
from support.server import ROOT, Server
from support.weights import tensors_of

pytestmark = pytest.mark.timeout(900)  # the first test waits for all the tools

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
BY_PROCESS = ["modelopt", "llmcompressor", "transformers"], ["gptqmodel", "autoawq"]
ALL = [f"{tool} {name}" for tool in CASES for name in CASES[tool]]


def with_uneven_sizes(model):
    """Rows and groups differ in size, or a misplaced scale would go unseen."""
    generator = torch.Generator().manual_seed(0)
    for name, matrix in model.named_parameters():
        if "_proj" in name and matrix.ndim > 1 and "vision" not in name:
            rows, columns = (torch.rand(n, generator=generator) for n in matrix.shape[-2:])
            matrix *= 2 ** (rows[:, None] + columns[torch.arange(len(columns)) // 8] - 1.5)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for source in (
        checkpoints.build(folder / "dense", "Qwen3", {}, **SHAPE),
        checkpoints.build(folder / "mixture", "Qwen3Moe", {}, **SHAPE, **EXPERTS),
        families.diffusion_gemma(folder / "gemma"),
    ):
        with_uneven_sizes(source.model).save_pretrained(source.folder)
    path = os.pathsep.join(str(ROOT / own) for own in (".venv/quantizers", "tests"))
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "GPTQMODEL_CPU_WORKERS": "2"}
    command = [sys.executable, "-m", "support.quantizers", folder]
    logs = [folder / f"{tools[0]}.log" for tools in BY_PROCESS]
    writers = []
    for tools, log in zip(BY_PROCESS, logs, strict=True):
        with log.open("w") as file:
            options = {"env": env, "cwd": folder, "stdout": file, "stderr": file}
            writers.append(subprocess.Popen([*command, *tools], **options))
    for status, log in zip([own.wait() for own in writers], logs, strict=True):
        assert status == 0, log.read_text(errors="replace")[-3000:]
    return folder


@pytest.mark.parametrize("case", ALL)
def test_we_read_what_the_tool_does(folder, tmp_path, case):
    narrow, wide = folder / case, folder / f"{case} widened"
    stored, expected = StoredTensors(Checkpoint.open(str(narrow))), tensors_of(wide)
    if "gemma" in case:
        stored.merge_ties("model.encoder.language_model", "model.decoder", keep=("layer_scalar",))
    ours = dict(stored.take_all_dequantized())
    assert "gemma" in case or ours.keys() == expected.keys()
    assert any(own.itemsize == 1 or own.dtype == torch.int32 for own in tensors_of(narrow).values())
    for name, matrix in ours.items():
        # The tools compute in 16 bits.
        torch.testing.assert_close(
            matrix.float(),
            expected[name],
            rtol=2**-7,
            atol=1e-9,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    exact = shutil.copytree(wide, tmp_path / "exact")
    save_file({k: v.float().contiguous() for k, v in ours.items()}, exact / "model.safetensors")
    reference = scores(exact)
    assert distance(scores(narrow), reference) < TOLERANCE
    with cuda_path():
        assert distance(scores(narrow, cuda_graphs=False), reference) < TOLERANCE


@pytest.mark.parametrize("case", ALL)
def test_a_rank_unpacks_its_slice_from_a_part_of_the_file(folder, case):
    stored = StoredTensors(Checkpoint.open(str(folder / case)))
    names = [name for name in tensors_of(folder / f"{case} widened") if stored.is_quantized(name)]
    name = max(own for own in names if "down_proj" in own)  # an expert's, if there is one
    whole = dequantize(stored.take_matrix(name))
    _, all_of_it = read_slice(folder / case, name, whole.shape, -1, rank=0, ranks=1)
    for axis in (-2, -1):
        own, read = read_slice(folder / case, name, whole.shape, axis, rank=1, ranks=2)
        span = Section(whole.shape[axis]).of_rank(1, 2)
        assert torch.equal(dequantize(own), whole.narrow(axis, span.start, len(span)))
        assert read < all_of_it - whole.numel() / 5  # half of them, at half a byte or more


def test_scales_on_the_inputs_undo_those_on_the_weights(folder, tmp_path):
    """The widened files can't show this, since we apply those scales to make them too."""
    original, smoothed = folder / "mixture", folder / "modelopt INT8_SMOOTHQUANT"
    shutil.copytree(smoothed, tmp_path, dirs_exist_ok=True)
    kept = {k: v for k, v in tensors_of(smoothed).items() if "pre_quant" not in k}
    save_file(kept, tmp_path / "model.safetensors")
    expected = scores(original, family="sdar-moe", mask_token_id=checkpoints.MASK)
    assert 10 * (scores(smoothed) - expected).norm() < (scores(tmp_path) - expected).norm()


@pytest.mark.parametrize(
    "case", ["gptqmodel reordered", "modelopt INT4_AWQ", "transformers gemma", "autoawq int4"]
)
def test_two_ranks(folder, case):
    assert (
        distance(scores(folder / case, tensor_parallel_size=2), scores(folder / case)) < TOLERANCE
    )


@pytest.mark.parametrize("case", ["gptqmodel reordered", "transformers gemma", "modelopt gemma"])
def test_matrices_stay_quantized_and_pass_check(folder, case):
    with Engine(folder / case, **SMALL) as engine:
        named = engine.worker.runner.weights.named
    part = "experts" if "gemma" in case else "_proj"
    held = [own.quantized_as for name, own in named.items() if part in name]
    assert held and all(isinstance(own, QuantizedWeight) for own in held)
    assert check(Settings(model=str(folder / case)), ["hi"], 4)


def test_updates(folder):
    with LLM(folder / "gptqmodel int4", max_total_tokens=1024) as llm:
        before = llm.generate(["hi"], max_tokens=4)[0].token_ids
        with pytest.raises(InvalidRequest, match=r"_proj.weight can't be loaded"):
            llm.update_weights(folder / "gptqmodel reordered experts")
        llm.update_weights(folder / "gptqmodel int4")
        assert llm.generate(["hi"], max_tokens=4)[0].token_ids == before
    with (
        LLM(folder / "gptqmodel reordered", max_total_tokens=1024) as llm,
        pytest.raises(InvalidRequest, match="reorders or scales its inputs"),
    ):
        llm.update_weights(folder / "gptqmodel reordered")


@pytest.mark.parametrize(
    ("case", "part", "change", "named"),
    [
        ("gptqmodel reordered", "g_idx", None, "lacks the tensor .*g_idx"),
        ("gptqmodel int4", "qzeros", lambda own: own + 0x11111111, "qzeros is off by one"),
        ("llmcompressor NVFP4A16", "weight_global_scale", torch.zeros_like, "scale is damaged"),
        ("modelopt INT4_AWQ", "pre_quant_scale", lambda own: own * torch.nan, "scale is damaged"),
    ],
)
def test_a_damaged_file_is_refused(folder, tmp_path, case, part, change, named):
    shutil.copytree(folder / case, tmp_path, dirs_exist_ok=True)
    tensors, name = tensors_of(folder / case), f"model.layers.1.self_attn.o_proj.{part}"
    stored = tensors.pop(name)
    save_file(tensors | ({name: change(stored)} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=named):
        scores(tmp_path)


@pytest.mark.parametrize("case", ["modelopt NVFP4_DEFAULT", "modelopt mixed", "gptqmodel v2"])
def test_a_tools_own_config_file_is_enough(folder, tmp_path, case):
    older = shutil.copytree(folder / case, tmp_path / "older")
    edit(older / "config.json", quantization_config=None)
    assert torch.equal(scores(older), scores(folder / case))


@pytest.mark.parametrize(
    "case", ["modelopt mixed", "transformers gemma", "gptqmodel reordered", "autoawq int4"]
)
def test_it_serves_with_no_setting(folder, case):
    with Engine(folder / case) as engine:
        (expected,) = engine.one(user("hi"), max_tokens=12, seed=0).samples
    with Server("--model", folder / case) as server, Client(server.grpc) as client:
        assert client.generate(user("hi"), max_tokens=12, seed=0).token_ids == expected.token_ids
