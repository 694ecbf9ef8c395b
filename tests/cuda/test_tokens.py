"""The CUDA path end to end against the oracle: on a GPU, or else in Triton's interpreter."""

import contextlib
import itertools

import pytest
import torch

from dllm_backend.kernels.selection import Kernels
from dllm_backend.workers import graphs as capturing
from dllm_backend.workers.padded import PaddedExecutor
from load.standin import cuda_path
from support import checkpoints, families
from support.cases import FAMILIES, released_cases
from support.engine import Engine, ask
from support.oracle import check_all, decode, random_prompt
from support.rounding import check_rounding

ON_GPU = torch.cuda.is_available()
PROMPTS = [random_prompt(length, length) for length in ((1, 4, 19, 70) if ON_GPU else (3, 19))]
LENGTH = 24 if ON_GPU else 5
MODES = (
    list(itertools.product([False, True], repeat=2)) if ON_GPU else [(False, False), (True, True)]
)
SMALL = {
    "dtype": "float32",
    "max_batch_tokens": 64 if ON_GPU else 32,
    "max_running_requests": 4 if ON_GPU else 2,
}


@pytest.fixture(autouse=True)
def graphs_at_once(monkeypatch, caplog, request):
    """Without a GPU, the stand-in replays them."""
    monkeypatch.setattr(capturing, "STEPS_BEFORE_CAPTURE", 2 if ON_GPU else 1)
    if not ON_GPU:  # the interpreter would take minutes over shapes that never come
        monkeypatch.setattr(PaddedExecutor, "_usual_shapes", lambda *_: [])
        # Or over the start-up checks, which one test below lets run.
        if "checks" not in request.node.name:
            monkeypatch.setattr(Kernels, "_check", lambda *_: None)
    with contextlib.nullcontext() if ON_GPU else cuda_path():
        yield
    assert not [r for r in caplog.get_records("call") if "could not capture" in r.getMessage()]


@pytest.mark.parametrize(("overlap", "graphs"), MODES)
@pytest.mark.parametrize(("make", "block"), [(checkpoints.sdar, 4), (families.llada22, 8)])
def test_tokens(tmp_path, make, block, overlap, graphs):
    checkpoint = make(tmp_path)
    options = {"algorithm": "low_confidence", "threshold": 0.3, "max_tokens": LENGTH}
    with Engine(tmp_path, overlap=overlap, cuda_graphs=graphs, **SMALL) as engine:
        outputs = engine.tokens([ask(prompt, **options) for prompt in PROMPTS])
        assert bool(engine.worker.executor.graphs.replays) == graphs
    check_all(
        [decode(checkpoint.model, p, LENGTH, block=block, threshold=0.3) for p in PROMPTS], outputs
    )


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["fast_dllm"])
def test_greedy_and_seeded_answers_are_as_released(tmp_path, family):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    part = slice(None) if ON_GPU else slice(3, 4)  # the interpreter is slow
    with Engine(tmp_path, overlap=True, **SMALL) as engine:
        assert engine.tokens(requests[part]) == expected[part]


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_every_default_kernel_passes_its_start_up_checks(tmp_path, quantization):
    families.sdar_moe(tmp_path)
    dtype = "bfloat16" if ON_GPU else "float16"
    with Engine(tmp_path, **SMALL | {"dtype": dtype}, quantization=quantization) as engine:
        kernels = engine.worker.runner.kernels
    fast = {choice.kind for choice in kernels.choices if "torch" not in choice.name}
    assert fast == {
        "norm",
        "gating",
        "attention",
        "matmul",
        "experts",
        "routing",
        "canvases",
        "residual",
        "sampler",
        "noise",
    }
    assert kernels.checks > len(fast) and kernels.fallbacks == 0


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["diffusion_gemma"])
def test_plain_kernels_give_the_released_answers(tmp_path, family):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    with Engine(tmp_path, overlap=True, kernels="plain", **SMALL) as engine:
        assert engine.tokens(requests) == expected


def test_sliding_windows_and_conditioning_inputs(tmp_path):
    checkpoint, seed = families.diffusion_gemma(tmp_path), [7, 8, 9, 10, 11, 12]
    prompt = PROMPTS[-1]
    logits = checkpoint.model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([seed])).logits
    options = {"diffusion_seed_canvas": seed, "diffusion_read_only": True, "diffusion_max_steps": 1}
    with Engine(tmp_path, **SMALL) as engine:
        (sample,) = engine.one(prompt, logprobs=0, **options).samples
    expected = logits[0].log_softmax(-1).amax(1).tolist()
    assert [entry.logprob for entry in sample.logprobs] == pytest.approx(expected, abs=1e-4)


def test_16_bit_arithmetic_stays_close_through_the_cache(tmp_path):
    dtype = "bfloat16" if ON_GPU else "float16"  # the interpreter has no bfloat16
    checkpoint = checkpoints.sdar(tmp_path, dtype=torch.bfloat16)
    with Engine(tmp_path, **SMALL | {"dtype": dtype}) as engine:
        check_rounding(engine, checkpoint.model, PROMPTS[-1], dtype, blocks=6 if ON_GPU else 3)


def test_drafts_read_their_own_rows_and_their_sequences_context(tmp_path):
    checkpoints.sdar(tmp_path)
    # The bias makes every guess right, and leaves the log-probabilities the network's own.
    options = {"algorithm": "fixed_steps", "logit_bias": {"9": 100}, "logprobs": 0}
    with Engine(tmp_path, overlap=True, **SMALL) as engine:
        plain, drafted = (
            engine.one(PROMPTS[-1], max_tokens=LENGTH, draft_states=n, **options) for n in (0, 2)
        )
    own, others = ([entry.logprob for entry in o.samples[0].logprobs] for o in (drafted, plain))
    assert drafted.stats.drafts_accepted and own == pytest.approx(others, abs=1e-4)
