"""What every worker must do, through a real tritonserver. `--worker` chooses the worker."""

import asyncio

import pytest
import torch

from dllm_client import AsyncClient, Client
from support import checkpoints, families
from support.checkpoints import MASK
from support.oracle import check_all, decode, random_prompt
from support.server import Server

MODELS = {
    "SDAR": (checkpoints.sdar, 4),
    "SDAR-MoE": (families.sdar_moe, 4),
    "LLaDA2": (families.llada2, 8),
}


@pytest.fixture(scope="module", params=MODELS)
def served(request, tmp_path_factory):
    make, block = MODELS[request.param]
    checkpoint = make(tmp_path_factory.mktemp("model"))
    flags = ["--worker", request.config.getoption("worker"), "--model", checkpoint.folder]
    flags += ["--max-total-tokens=512", "--chunked-prefill-size=64"]
    flags += ["--overlap"] * (request.param == "SDAR-MoE")
    with Server(*flags) as server:
        yield server, checkpoint.model, block


def all_at_once(server, requests):
    async def run():
        async with AsyncClient(server.grpc) as client:
            return await asyncio.gather(*(client.generate(p, **o) for p, o in requests))

    return asyncio.run(run())


def test_16_concurrent_prompts_give_the_cacheless_decoders_tokens(served):
    server, model, block = served
    lengths = [1, block - 1, block, block + 1, 2 * block, 17, 33, 47, 90, 200]
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths)]
    prompts += [[MASK], [MASK] * block, [5, MASK] * block + [MASK], [7] * block + [MASK, 9]]
    prompts += [[*prompts[8][:70], MASK], prompts[9][:150]]
    answers = [decode(model, prompt, 24, block=block, threshold=0.6) for prompt in prompts]
    results = all_at_once(server, [(p, {"max_tokens": 24, "threshold": 0.6}) for p in prompts])
    check_all(answers, [result.token_ids for result in results])
    server.wait_until_idle()
    assert server.metric("forward_passes_total") < sum(r.stats.passes for r in results) / 3


def test_logits_edits_seeds_and_the_cache(served):
    server, model, block = served
    prompt, seed = random_prompt(50, 99), [7, MASK, MASK, 9]
    cases = [
        ({}, {}),
        (
            {"diffusion_seed_canvas": seed, "diffusion_read_only": True},
            {"seed": seed, "read_only": True},
        ),
        (
            {"algorithm": "joint_threshold", "max_post_edit_steps": 1},
            {"threshold": 0.5, "edit_threshold": 0, "max_post_edit_steps": 1},
        ),
    ]
    with Client(server.grpc) as client:
        for ours, theirs in cases:
            answer = decode(model, prompt, 20, block=block, **theirs)
            result = client.generate(prompt, max_tokens=20, logprobs=20, **ours)
            assert result.token_ids == answer.tokens
            for entry, expected in zip(result.logprobs, answer.logprobs, strict=True):
                ids = [other.token_id for other in entry.alternatives]
                logprobs = torch.tensor([other.logprob for other in entry.alternatives])
                torch.testing.assert_close(logprobs, expected[ids], atol=1e-4, rtol=0)
    assert result.stats.cached_tokens == 48


def test_a_whole_prompt_and_each_commit_share_a_pass(served):
    server, _, block = served
    with Client(server.http) as client:
        result = client.generate(
            random_prompt(64, 7), max_tokens=3 * block, threshold=0, ignore_eos=True
        )
    # With overlap, one more pass may be in flight when the last block finishes.
    assert result.stats.passes in ((3, 4) if "--overlap" in server.process.args else (3,))


def test_nearly_greedy_settings_give_the_greedy_answer(served):
    server, model, block = served
    settings = [{"temperature": 1e-4}, {"temperature": 1, "top_k": 1}]
    prompt, options = random_prompt(9, 0), {"max_tokens": 16, "threshold": 0.6, "seed": 0}
    for result in all_at_once(server, [(prompt, options | own) for own in settings]):
        decode(model, prompt, 16, block=block, threshold=0.6).check(result.token_ids)
