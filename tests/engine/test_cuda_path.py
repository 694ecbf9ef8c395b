"""What can be shown about the CUDA path without running it."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import Future

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dllm_backend import DllmScheduler, IncomingMessage, Settings, StartupError, engine
from dllm_backend.kernels.choice import require_toolchain
from dllm_backend.kernels.linear import Precision
from dllm_backend.kernels.triton import attention, confidence, experts, rowwise
from dllm_backend.workers.graphs import bucket_sizes
from dllm_backend.workers.torch_runner import TorchRunner
from support import checkpoints, families
from support.engine import ask
from support.server import ROOT

H100_SHARED_BYTES = 227 << 10


def compile_for_sm90(kernel, types, constants, **options):
    signature = dict(
        zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True)
    )
    compiled = triton.compile(
        ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options
    )
    assert compiled.asm["cubin"] and "sm_90" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= H100_SHARED_BYTES


# SDAR-1.7B, and DiffusionGemma's global layers.
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 8, 128), (16, 2, 512)])
def test_attention_compiles(heads, kv_heads, size):
    constants = {"HEADS": heads, "KV_HEADS": kv_heads, "SIZE": size, "PAGE": 16}
    types = "*bf16 *bf16 *i64 *i64 *i64 *i64 *fp32 *fp32 i32 i32 fp32 i32"
    constants |= attention.tiling(heads, kv_heads, size, 2)
    compile_for_sm90(attention.attention_kernel, types, constants, **attention.LAUNCH)
    constants = {"HEADS": heads, "SIZE": size, "PADDED_SIZE": size, "PARTS": 16, "QUERIES": 1}
    compile_for_sm90(attention.join_kernel, "*fp32 *fp32 *i64 *bf16 i32", constants)


def test_the_other_kernels_compile():
    compile_for_sm90(confidence.summary_kernel, "*fp32 i32 i32 *fp32 *i64 *fp32", {"TILE": 2048})
    constants = {"EXPERTS": 256, "ROWS": 64, "COLUMNS": 64, "DEPTH": 64}
    compile_for_sm90(experts.grouped_kernel, "*bf16 *bf16 *i64 *bf16 i32 i32 i32", constants)
    constants = {"SIZE": 2816, "PADDED_SIZE": 4096}
    compile_for_sm90(rowwise.norm_kernel, "*bf16 *bf16 *bf16 *bf16 fp32", constants)
    constants = {"HEADS": 20, "SIZE": 128, "PAIRS": 32, "OWN_HEADS": 16, "LANES": 64}
    compile_for_sm90(rowwise.rotation_kernel, "*bf16 *fp32 *fp32 *bf16 i32 fp32", constants)
    compile_for_sm90(rowwise.gating_kernel, "*bf16 *bf16", {"SIZE": 768, "TILE": 1024})


class Recorder(TorchDispatchMode):
    """A meta tensor has no values, so reading one raises. Only copies that don't wait get by."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
        self.calls.append((function, [(x.device.type, x.shape) for x in tensors]))
        if "to" in function.__name__ and tensors and tensors[0].is_meta:
            device, waits = (kwargs or {}).get("device"), not (kwargs or {}).get("non_blocking")
            if device == torch.device("cpu") and not waits:
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        return function(*args, **(kwargs or {}))


SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 9, "min_p": 0.1, "logprobs": 2, "min_tokens": 2}
LISTED = {"logprob_token_ids": [5, 6], "diffusion_constrained": True}
RULES = ["joint_threshold", "entropy_bound", "factor", "fixed_steps"]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (checkpoints.sdar, [SAMPLED, LISTED, *({"algorithm": name} for name in RULES)]),
        (families.llada2, [{}]),
        (families.llada22, [{}]),
        (families.sdar_moe, [{}]),
        (families.nemotron, [{}, {"algorithm": "self_speculation"}]),
        (families.diffusion_gemma, [{}]),
    ],
)
def test_a_step_reads_nothing_back_and_its_graph_has_fixed_shapes(
    tmp_path, monkeypatch, make, options
):
    monkeypatch.setattr(engine, "_warm_up", lambda *_: None)
    settings = Settings(model=str(make(tmp_path).folder), max_total_tokens=256, overlap=True)
    precision = Precision(torch.device("meta"), torch.bfloat16)
    worker, build = engine.load(settings, lambda *parts: TorchRunner(*parts[:3], precision))
    fixed, graphs, batches = worker.runner._forward, [], []
    forward = fixed.forward

    def recorded(size):
        with Recorder() as recorder:
            forward(size)
        graphs.append(recorder.calls)

    def submit(batch):
        batches.append(batch)
        with Recorder():
            worker.launch(batch)
        return Future()

    fixed.forward, fixed.sizes, worker.submit = recorded, [256], submit
    scheduler = DllmScheduler(worker, request_builder=build, result_adapter=lambda x: x)
    for length in (9, 3):
        for index, own in enumerate(options):
            request = ask([5] * length, max_tokens=8, **own)
            scheduler.inbox.put(IncomingMessage(f"{length} {index}", "new_request", request))
        scheduler._receive(wait=False)
        scheduler._turn()
    assert scheduler.outbox.empty()
    assert any(segment.placeholder is not None for segment in batches[1])
    assert len(batches[0]) != len(batches[1])
    assert graphs[0] == graphs[1]
    assert any("paged_attention" in str(function) for function, _ in graphs[0])
    assert {device for _, tensors in graphs[0] for device, _ in tensors} == {"meta"}


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(StartupError, match="C compiler"):
        require_toolchain()


def test_buckets_cover_a_whole_batch_with_little_padding():
    sizes = bucket_sizes(4096)
    assert sizes[-1] == 4096 and len(sizes) < 40
    assert all(larger <= max(1.25 * size, size + 8) for size, larger in itertools.pairwise(sizes))


WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys(["psutil", "llguidance", "tritonclient", "pydantic_core"])
import pydantic, pytest
assert "stand_ins" in pydantic.__file__
assert pytest.main(["--noconftest", "tests/cuda", "-k", "sdar-4-True"]) == 0
from load import checkpoints, gpu
gpu.TURNS = 2
gpu.report(checkpoints.Shape(1, 32, 2, 1, 16, 32, 400), [gpu.Workload("2 at once", 2, 4, 4)], "cpu")
"""


def test_gpu_check_runs_without_our_other_dependencies():
    environment = {"PYTHONPATH": "backend:tests:.:tests/cuda/stand_ins", "TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS],
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 at once:" in result.stdout
