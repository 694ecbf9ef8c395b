"""A fast kernel that is faulty on this machine is found at start-up, and the answers stay right."""

import contextlib
import itertools
import logging
import random
import subprocess
import sys

import pytest
import torch

from dllm_backend import Settings, StartupError, load
from dllm_backend.kernels import operation, sampling, target
from dllm_backend.kernels.cpu import calls, library
from dllm_backend.kernels.cuda import attention as triton_attention
from dllm_backend.kernels.cuda import experts, linear, routing
from dllm_backend.kernels.linear import cpu, make_linear
from dllm_backend.kernels.linear.base import Matmul
from dllm_backend.kernels.selection import Kernels
from load.standin import cuda_path
from support import families, kernels
from support.cases import FAMILIES, released_cases
from support.engine import Engine, ask
from support.oracle import check_all, decode, random_prompt

SMALL = {"max_batch_tokens": 96, "max_running_requests": 3}
PROMPTS = [random_prompt(length, length) for length in (1, 6, 41)]
# Where each kind's C kernel is called, and how to find the tensor that it wrote.
C_KERNELS = {
    "matmul": (cpu.ExactLinear, "__call__", lambda result: result),
    "norm": (calls, "rms_norm", lambda result: result),
    "gating": (calls, "gated", lambda result: result),
    "attention": (calls.PagedAttention, "__call__", lambda result: result),
    "sampler": (calls, "sample", lambda result: result[0]),
    "noise": (sampling, "numpy_noise_keys", lambda result: result),
}


def raises(values):
    raise RuntimeError("out of shared memory")


def is_wrong(values):
    values.view(-1)[-1] += 1


def every_tenth_is_wrong():
    calls = itertools.count(1)
    return lambda values: None if next(calls) % 10 else is_wrong(values)


def one_in_ten_is_wrong(seed=0):
    chance = random.Random(seed)
    return lambda values: is_wrong(values) if chance.random() < 0.1 else None


FAULTS = {
    "raised RuntimeError('out of shared memory')": lambda: raises,
    "differs from plain torch": lambda: is_wrong,
    "gives different results": every_tenth_is_wrong,
    "is replaced": one_in_ten_is_wrong,
}


def spoil(monkeypatch, kind, fault):
    owner, name, written = C_KERNELS[kind]
    kernel = getattr(owner, name)

    def spoiled(*arguments, **options):
        fault(written(result := kernel(*arguments, **options)))
        return result

    monkeypatch.setattr(owner, name, spoiled)
    if kind == "matmul":  # so that layers which add to a residual get the fault too
        monkeypatch.setattr(owner, "add_to", Matmul.add_to)


def names(engine, kind):
    return {choice.name for choice in engine.worker.runner.kernels.choices if choice.kind == kind}


def check_answers(engine, sdar):
    outputs = engine.tokens([ask(prompt, max_tokens=16, threshold=0.3) for prompt in PROMPTS])
    check_all([decode(sdar.model, prompt, 16, threshold=0.3) for prompt in PROMPTS], outputs)


@pytest.fixture(scope="module")
def matmul_shapes(sdar):
    with Engine(sdar.folder) as engine:
        choices = engine.worker.runner.kernels.choices
    shapes = {choice.shape for choice in choices if choice.kind == "matmul"}
    assert len(shapes) > 1
    return shapes


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("kind", C_KERNELS)
def test_a_faulty_c_kernel_is_logged_counted_and_replaced(
    sdar, matmul_shapes, monkeypatch, caplog, kind, message
):
    spoil(monkeypatch, kind, FAULTS[message]())
    # An exception replaces the kernel for one shape. A wrong result replaces it for all at once.
    count = len(matmul_shapes) if kind == "matmul" and "raised" in message else 1
    with Engine(sdar.folder, fallbacks=count) as engine:
        check_answers(engine, sdar)
    assert caplog.text.count(message) == count == engine.stats.kernel_fallbacks_total
    assert names(engine, kind) == {"torch"}
    assert all(names(engine, other) != {"torch"} for other in C_KERNELS.keys() - {kind})


@pytest.mark.parametrize("mode", ["auto", "untuned"])
def test_a_kernel_that_is_wrong_at_the_last_shape_is_used_at_none(sdar, monkeypatch, caplog, mode):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("dllm_backend.kernels.tuning.rank", lambda candidates, _: candidates)
    spoil(monkeypatch, "matmul", lambda values: values.shape[1] == 192 and is_wrong(values))
    with Engine(sdar.folder, fallbacks=1, kernels=mode) as engine:
        check_answers(engine, sdar)
    assert names(engine, "matmul") == {"torch"} and caplog.text.count("loading again") == 1
    assert "1 replaced" in caplog.text and "matmul: torch" in caplog.text


def test_one_wrong_result_in_ten_is_caught_even_if_repeats_are_slow(monkeypatch):
    """Then a shape gets the fewest repeats, which miss it one time in nine. A model has five."""
    monkeypatch.setattr(operation, "REPEAT_SECONDS", 0)
    for seed in range(30):
        with monkeypatch.context() as patch:
            spoil(patch, "matmul", one_in_ten_is_wrong(seed))
            own = Kernels(kernels.target(), "untuned")
            own.build(lambda: [make_linear(own, torch.eye(8 + n)) for n in range(5)])  # noqa: B023
        assert {choice.name for choice in own.choices} == {"torch"}


def test_an_output_that_is_not_written_cannot_pass_on_what_its_memory_held(monkeypatch, caplog):
    def forgets_after_the_first_call(self, x, out, adds, calls=itertools.count()):  # noqa: B008
        if not next(calls):
            run(self, x, out, adds)

    run = cpu.PanelLinear._run
    monkeypatch.setattr(cpu.PanelLinear, "_run", forgets_after_the_first_call)
    monkeypatch.setattr(operation, "MAX_REPEATS", 1)
    with operation._PoisonedAllocations():
        assert torch.ones(1).new_empty(9).isnan().all()
    make_linear(own := Kernels(kernels.target(), "untuned"), torch.eye(8))
    assert own.fallbacks == 1 and "different results" in caplog.text


def test_the_check_uses_the_models_own_weights(monkeypatch):
    """Here a kernel can't take large weights, which made-up ones would not show."""
    pack = cpu.PanelLinear.__init__
    monkeypatch.setattr(
        cpu.PanelLinear, "__init__", lambda self, c, w, bias: pack(self, c, w.clamp(max=99), bias)
    )
    for largest, fallbacks in ((1, 0), (200, 1)):
        make_linear(own := Kernels(kernels.target(), "untuned"), largest * torch.eye(8))
        assert own.fallbacks == fallbacks


def test_the_next_fast_kernel_comes_before_torch(monkeypatch):
    monkeypatch.setattr(library, "has_amx", lambda _: True)
    monkeypatch.setattr(cpu.AmxBfloat16Linear, "__call__", lambda self, x: torch.zeros_like(x))
    make_linear(own := Kernels(kernels.target(), "untuned"), torch.eye(8).bfloat16())
    assert [choice.name for choice in own.choices] == ["C"] and own.fallbacks == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
@pytest.mark.parametrize("make", [families.llada2, families.diffusion_gemma])
def test_rounding_is_not_taken_for_a_fault(tmp_path, make, quantization, dtype):
    with Engine(make(tmp_path).folder, dtype=dtype, quantization=quantization) as engine:
        assert engine.worker.runner.kernels.checks >= 2 and engine.worker.kernel_fallbacks == 0


@contextlib.contextmanager
def spoiled_on_cuda(operator, written):
    with cuda_path() as activity:
        plain = operator._backend_fns[None]

        def spoiled(*arguments):
            plain(*arguments)
            is_wrong(written(arguments))

        operator._backend_fns[None] = spoiled  # until the stand-in ends
        yield activity


@pytest.mark.parametrize(
    ("operator", "written", "kind", "fallbacks", "keeps_graphs"),
    [
        (linear.fused_linear, lambda a: a[9], "matmul", 2, True),
        (routing.choose, lambda a: a[4][1], "routing", 1, True),
        (experts.experts_matmul, lambda a: a[10], "experts", 3, False),
        (triton_attention.paged_attention, lambda a: a[7], "attention", 2, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_on_cuda_too_and_graphs_go_on_where_torchs_kernel_allows(
    tmp_path, caplog, operator, written, kind, fallbacks, keeps_graphs
):
    families.sdar_moe(tmp_path)
    requests, expected = released_cases("sdar_moe")
    with (
        spoiled_on_cuda(operator, written) as activity,
        Engine(tmp_path, fallbacks=fallbacks, overlap=True, **SMALL) as engine,
    ):
        assert engine.tokens(requests[:4]) == expected[:4]
    assert names(engine, kind) == {"torch"} and bool(activity.replays) == keeps_graphs
    assert "could not capture" not in caplog.text


def test_a_kernel_that_ruins_the_context_is_left_out_of_the_next_start(
    sdar, monkeypatch, tmp_path, caplog
):
    def ruin(values):
        patch.setattr(target, "synchronize", raises)
        raise RuntimeError("an illegal memory access")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        spoil(patch, "gating", ruin)
        with pytest.raises(StartupError, match=r"'C' for gating 96, silu .*illegal.*start again"):
            load(Settings(model=str(sdar.folder), kernels="untuned"))
    with Engine(sdar.folder, fallbacks=1) as engine:
        check_answers(engine, sdar)
    assert names(engine, "gating") == {"torch"} and "at an earlier start" in caplog.text


@pytest.mark.parametrize("on_cuda", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_plain_serves_every_family_with_no_compiler(tmp_path, monkeypatch, family, on_cuda):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    with cuda_path() if on_cuda else contextlib.nullcontext():
        monkeypatch.setattr(target, "build_c_kernels", raises)
        monkeypatch.setattr(target, "require_triton", raises)
        with Engine(tmp_path, kernels="plain", overlap=True, **SMALL) as engine:
            assert engine.tokens(requests) == expected
    assert {choice.name for choice in engine.worker.runner.kernels.choices} == {"torch"}


PLAIN_ON_THE_CUDA_PATH = """
import sys
from dllm_backend import LLM
with LLM(kernels=sys.argv[1], quantization="fp8", max_batch_tokens=64) as llm:
    print(llm.generate([[{"role": "user", "content": "spell 1207"}]])[0].text)
print([name for name in sys.modules if name.startswith("dllm_backend.kernels.cuda")])
"""


def test_a_gpu_machine_with_no_compiler_is_told_so_and_served():
    command = [sys.executable, "-c", PLAIN_ON_THE_CUDA_PATH, "auto"]
    environment = {"PATH": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "one thousand two hundred seven\n[]\n", result.stderr
    assert "slower, because the CUDA kernels need a C compiler" in result.stderr


def test_a_card_older_than_ampere_gets_torchs_kernels(sdar):
    with cuda_path((7, 5)), Engine(sdar.folder, kernels="auto", **SMALL) as engine:
        check_answers(engine, sdar)
    assert {choice.name for choice in engine.worker.runner.kernels.choices} == {"torch"}
