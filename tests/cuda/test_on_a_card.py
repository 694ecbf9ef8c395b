"""What needs real graphs and real device memory: tuning, adapters, updates and sleep."""

import pytest
import torch

from dllm_backend import LLM
from support import families
from support.adapters import adapt
from support.cases import KIN
from support.engine import Engine, ask, unsaid_by
from support.oracle import random_prompt
from support.weights import saved, tensors_of, trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="they need a GPU")

PROMPTS = [random_prompt(length, length) for length in (3, 37)]
SMALL = {"max_total_tokens": 1024, "max_batch_tokens": 128, "max_running_requests": 4}


def start(folder, device, **settings):
    exact = {"dtype": "float32", "kernels": "untuned"} | SMALL | unsaid_by(folder)
    return LLM(folder, device=device, **exact | settings)


def tokens(llm, **more):
    answers = llm.generate(PROMPTS, max_tokens=24, ignore_eos=True, seed=0, **more)
    return [answer.token_ids for answer in answers]


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_a_first_start_tunes_kernels_that_own_tensors(tmp_path, monkeypatch, quantization):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = families.sdar_moe(tmp_path / "model", width=32).folder
    with Engine(folder, kernels="auto", quantization=quantization, **SMALL) as engine:
        assert any(choice.timings for choice in engine.worker.runner.kernels.choices)
        assert len(engine.tokens([ask(PROMPTS[1], max_tokens=8, ignore_eos=True)])[0]) == 8


@pytest.mark.parametrize("family", KIN)
def test_the_kindred_families_answer_as_on_a_cpu(tmp_path, family):
    folder = KIN[family](tmp_path / family).folder
    with start(folder, "cpu") as expected, start(folder, "cuda") as llm:
        assert tokens(llm) == tokens(expected)


# Over many steps, a random DiffusionGemma magnifies rounding until any two kernels disagree.
@pytest.mark.parametrize(
    ("make", "options"), [(families.sdar_moe, {}), (families.diffusion_gemma, {"steps": 3})]
)
def test_adapters_updates_and_sleep_answer_as_on_a_cpu(tmp_path, make, options):
    old = make(tmp_path / "model").folder
    new, own = saved(old, "new", trained(tensors_of(old))), adapt(make(old), tmp_path / "a")

    def both(llm):
        return [tokens(llm, lora_name=name, **options) for name in (None, "a")]

    def answers(device):
        with start(old, device, lora_modules={"a": own.folder}) as llm:
            found = both(llm)
            llm.update_weights(new)
            found += both(llm)
            llm.sleep()
            llm.update_weights(old)
            llm.wake_up()
            return found + both(llm)

    expected = answers("cpu")
    assert len(set(map(str, expected))) == 4
    assert answers("cuda") == expected


def test_sleep_gives_the_memory_back_to_the_driver(tmp_path):
    folder = families.sdar_moe(tmp_path, width=4096).folder
    with start(folder, "cuda", max_total_tokens=400_000) as llm:
        before, runner = tokens(llm), llm._client.worker.runner
        weights = sum(own.nbytes for own in tensors_of(folder).values())
        held = weights + sum(own.nbytes for own in runner.pool)
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        llm.sleep()
        assert allocated - torch.cuda.memory_allocated() >= held - 0.1 * weights
        assert reserved - torch.cuda.memory_reserved() >= 0.9 * held
        llm.wake_up()
        assert tokens(llm) == before
