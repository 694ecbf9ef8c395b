"""What a trainer gets of a rollout is enough to replay it in transformers."""

import asyncio
from collections import Counter

import numpy as np
import pytest
import torch

from dllm_backend import LLM, AsyncLLM
from dllm_client import InvalidRequest
from support.engine import user
from support.oracle import random_prompt
from support.rollouts import replay

PROMPTS = [random_prompt(n, n) for n in (1, 6, 8, 19)]
ROLLOUT = {"temperature": 1.7, "seed": 1, "n": 4, "logprobs": 0, "emit_full_blocks": True}
ROLLOUT |= {"stop_token_ids": list(range(5, 40)), "max_tokens": 22}


@pytest.fixture(scope="module", params=[False, True], ids=["in-turn", "overlapped"])
def llm(request, sdar):
    with LLM(sdar.folder, max_total_tokens=2048, overlap=request.param) as llm:
        yield llm


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 0.2},
        {"algorithm": "fixed_steps", "steps": 2, "ranking": "random", "top_k": 20},
        {"algorithm": "fixed_steps", "steps": 3, "ranking": "leftmost"},
        {"threshold": 0.3, "draft_states": 3},
    ],
)
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_replay(llm, sdar, options, mode):
    results = llm.generate(PROMPTS, **ROLLOUT, **options, logprobs_mode=mode)
    drawn = (1.7, options.get("top_k")) if mode == "processed_logprobs" else ()
    for prompt, result in zip(PROMPTS, results, strict=True):
        for sample in result.samples:
            logprobs, entropies = replay(sdar.model, prompt, sample.logprobs, 4, *drawn)
            assert [entry.token_id for entry in sample.logprobs] == sample.token_ids
            assert [entry.logprob for entry in sample.logprobs] == pytest.approx(logprobs, abs=1e-3)
            assert [e.entropy for e in sample.logprobs] == pytest.approx(entropies, abs=1e-3)
    assert {s.finish_reason for r in results for s in r.samples} == {"stop", "length"}


def test_full_blocks_only_add_tokens_after_the_end(llm):
    cut, full = (
        llm.generate(PROMPTS, **ROLLOUT | {"emit_full_blocks": on}) for on in (False, True)
    )
    added = Counter()
    for prompt, *results in zip(PROMPTS, cut, full, strict=True):
        for short, long in zip(*(result.samples for result in results), strict=True):
            assert (long.text, long.finish_reason) == (short.text, short.finish_reason)
            assert long.token_ids[: len(short.token_ids)] == short.token_ids
            assert (len(prompt) + len(long.token_ids)) % 4 == 0
            added[len(long.token_ids) - len(short.token_ids)] += 1
    assert added.keys() == {0, 1, 2, 3}


def test_orders(llm):
    def orders(ranking, n):
        options = {"algorithm": "fixed_steps", "steps": 4, "max_tokens": 4, "ignore_eos": True}
        (result,) = llm.generate(PROMPTS[2:3], **ROLLOUT | options | {"n": n}, ranking=ranking)
        return Counter(tuple(entry.step for entry in own.logprobs) for own in result.samples)

    assert orders("leftmost", 8) == {(1, 2, 3, 4): 8}
    found = orders("random", 128)
    assert found == orders("random", 128) and len(found) > 20 and max(found.values()) < 16


def test_each_prompt_may_have_its_own_parameters_and_numpy_or_torch_values(llm):
    prompts = [
        {"input_ids": np.array(PROMPTS[1]), "max_tokens": np.int64(2)},
        {"input_ids": PROMPTS[1], "sampling_parameters": {"temperature": torch.tensor(2.0)}},
        torch.tensor(PROMPTS[1]),
        list(np.array(PROMPTS[1])),
        {"prompt": "spell 7"},
    ]
    common = {"max_tokens": 6, "ignore_eos": True, "seed": 3}
    expected = [
        llm.generate([prompt], **common | own)[0].token_ids
        for prompt, own in [
            *((PROMPTS[1], own) for own in ({"max_tokens": 2}, {"temperature": 2}, {}, {})),
            (user("spell 7"), {}),
        ]
    ]
    found = llm.generate(prompts, **common | {"seed": np.int32(3)})
    assert [result.token_ids for result in found] == expected and expected[1] != expected[2]
    matrix = llm.generate(torch.tensor([PROMPTS[1]] * 2), **common)
    assert [result.token_ids for result in matrix] == expected[2:4]
    for bad, named in (({"seed": 1}, "exactly one of"), ({"prompt": "a", "sed": 1}, "sed")):
        with pytest.raises(InvalidRequest, match=named):
            llm.generate(["a", bad])


def test_async_llm(sdar):
    async def main():
        async with AsyncLLM(max_total_tokens=2048) as llm:
            assert await llm.is_ready()
            chats = [user(f"spell {n}") for n in (7, 12)]
            answers = await asyncio.gather(*map(llm.generate, chats))
            assert [answer.text for answer in answers] == ["seven", "twelve"]
            assert "".join([chunk.text async for chunk in llm.stream(chats[0])]) == "seven"
            assert (await llm.classify(user("parity 7"), ["odd", "even"]))["odd"] > 0.9
            assert len(await llm.embed(["a", "b"])) == 2
            # An update waits for open requests, so this one must really be cancelled.
            endless = asyncio.create_task(llm.generate("a", max_tokens=2000, ignore_eos=True))
            await asyncio.sleep(0.05)
            endless.cancel()
            await llm.sleep()
            assert await llm.update_weights({"model.norm.weight": torch.zeros(128)}, 5) == "5"
            await llm.wake_up()
            after = await llm.generate(chats[0], max_tokens=4)
            assert after.text != "seven" and after.stats.weight_version == "5"
            assert llm._loading.result()._client.engine.scheduler.stats.outcomes["cancelled"] == 1
        assert not await llm.is_ready()

    asyncio.run(main())
