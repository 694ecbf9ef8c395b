"""The CUDA path end to end against the oracle: on a GPU, or else in Triton's interpreter."""

import itertools

import pytest
import torch

from support import checkpoints, families
from support.engine import Engine, ask
from support.oracle import check_all, decode, random_prompt

ON_GPU = torch.cuda.is_available()
PROMPTS = [random_prompt(length, length) for length in ((1, 4, 19, 70) if ON_GPU else (3, 19))]
LENGTH = 24 if ON_GPU else 5
MODES = list(itertools.product([False, True], [False, True] if ON_GPU else [False]))
SMALL = {"dtype": "float32", "max_batch_tokens": 64, "max_running_requests": 4}


@pytest.mark.parametrize(("overlap", "graphs"), MODES)
@pytest.mark.parametrize(("make", "block"), [(checkpoints.sdar, 4), (families.llada22, 8)])
def test_tokens(tmp_path, make, block, overlap, graphs):
    checkpoint = make(tmp_path)
    options = {"algorithm": "low_confidence", "threshold": 0.3, "max_tokens": LENGTH}
    with Engine(tmp_path, overlap=overlap, cuda_graphs=graphs, **SMALL) as engine:
        assert bool(engine.worker.runner._forward._graphs) == graphs
        outputs = engine.tokens([ask(prompt, **options) for prompt in PROMPTS])
    check_all(
        [decode(checkpoint.model, p, LENGTH, block=block, threshold=0.3) for p in PROMPTS], outputs
    )


def test_sliding_windows_and_conditioning_inputs(tmp_path):
    checkpoint, seed = families.diffusion_gemma(tmp_path), [7, 8, 9, 10, 11, 12]
    prompt = PROMPTS[-1]
    logits = checkpoint.model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([seed])).logits
    options = {"diffusion_seed_canvas": seed, "diffusion_read_only": True, "diffusion_max_steps": 1}
    with Engine(tmp_path, **SMALL) as engine:
        (sample,) = engine.one(prompt, logprobs=0, **options).samples
    expected = logits[0].log_softmax(-1).amax(1).tolist()
    assert [entry.logprob for entry in sample.logprobs] == pytest.approx(expected, abs=1e-4)


def test_16_bit_arithmetic_stays_close(tmp_path):
    checkpoint, prompt = checkpoints.sdar(tmp_path, dtype=torch.bfloat16), PROMPTS[-1]
    answer = decode(checkpoint.model, prompt, 1, max_steps=1)
    with Engine(tmp_path, **SMALL | {"dtype": "auto" if ON_GPU else "float16"}) as engine:
        output = engine.one(prompt, max_tokens=1, diffusion_max_steps=1, logprobs=5)
    for token, logprob in output.samples[0].logprobs[0].alternatives:
        assert logprob == pytest.approx(answer.logprobs[0][token].item(), abs=0.5)
