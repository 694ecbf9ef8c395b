"""Ranks on gloo give one process's tokens."""

import contextlib
import json
import signal
import time

import psutil
import pytest
import torch

from dllm_backend import LLM, StartupError
from dllm_backend.settings import BUNDLED_MODEL
from dllm_backend.workers.ranks import leader
from dllm_client import Unavailable
from load.standin import cuda_path
from support import checkpoints, families, pictures
from support.adapters import adapt
from support.cases import FAMILIES, KIN, requests_for
from support.engine import Engine, ask
from support.oracle import random_prompt
from support.quantized import quantize
from support.server import eventually, is_alive
from support.weights import saved, scores, tensors_of, trained

SMALL = {"max_batch_tokens": 128, "max_running_requests": 8, "overlap": True}
PROMPT = random_prompt(21, 0)


@pytest.fixture(params=["cpu", "cuda path"])
def activity(request, monkeypatch):
    if request.param == "cuda path":
        monkeypatch.setattr(leader, "FOLLOWER", "support.standin_rank")
    with cuda_path() if request.param == "cuda path" else contextlib.nullcontext() as activity:
        yield activity


@contextlib.contextmanager
def ranks(folder, size=2, **settings):
    with Engine(folder, tensor_parallel_size=size, **SMALL | settings) as engine:
        yield engine
    engine.worker.free().result()


def followers():
    return [own for own in psutil.Process().children() if is_alive(own) and "-P" in own.cmdline()]


def check(folder, requests, size=2, **settings):
    with Engine(folder, **SMALL | settings) as one:
        expected = one.tokens(requests), scores(one)
    with ranks(folder, size, **settings) as engine:
        assert engine.tokens(requests) == expected[0]
        torch.testing.assert_close(scores(engine), expected[1], atol=2e-4, rtol=0)
    return engine.stats


@pytest.mark.parametrize("family", [*FAMILIES, "llada_moe2"])
def test_every_family(tmp_path, family):
    check((FAMILIES | KIN)[family](tmp_path / "model").folder, requests_for(family))


@pytest.mark.parametrize("family", ["llada2", "diffusion_gemma"])
def test_with_preemption_overlap_grammars_and_graphs(tmp_path, family, activity):
    requests = requests_for(family)[:6]
    requests += [ask(random_prompt(9, n), max_tokens=70, ignore_eos=True, seed=n) for n in range(6)]
    requests.append(ask(PROMPT, regex="[a-z]{9}", seed=1, max_tokens=12))
    for request in requests[6:] if "gemma" in family else ():
        request["sampling_parameters"]["steps"] = 2
    stats = check(FAMILIES[family](tmp_path / "model").folder, requests, max_total_tokens=192)
    assert stats.preemptions_total > 0


def test_four_ranks_repeat_the_key_heads_and_add_each_bias_once(tmp_path):
    folder = checkpoints.llama(tmp_path, attention_bias=True, mlp_bias=True).folder
    check(folder, requests_for("llama"), size=4)


@pytest.mark.parametrize("formats", ["int4 with zeros", "nvfp4", "fp8"])
def test_quantized_checkpoints(tmp_path, formats):
    """Its experts are cut inside a group of 32."""
    folder, _ = quantize(families.sdar_moe(tmp_path / "model", width=32).folder, formats)
    check(folder, requests_for("sdar_moe")[:4])


def test_images(tmp_path, activity):
    image = pictures.saved(pictures.noise(64, 48), "PNG")
    folder, found = pictures.gemma(tmp_path).folder, []
    for size in (1, 2):
        with LLM(
            folder, tensor_parallel_size=size, max_total_tokens=1024, kernels="untuned"
        ) as llm:
            found += llm.generate(["<|image|>"], images=[image], max_tokens=6, steps=2, seed=0)
    assert found[0].token_ids == found[1].token_ids


def test_adapters_updates_and_sleep(tmp_path, activity):
    old = families.llada2(tmp_path / "model").folder
    new = saved(old, "new", trained(tensors_of(old)))
    modules = {
        "a": adapt(families.llada2(old), tmp_path / "a").folder,
        "b": adapt(families.llada2(old), tmp_path / "b", target_modules=["lm_head"]).folder,
    }
    prompts = [{"input_ids": PROMPT, "lora_name": name} for name in ("a", None, "b")]
    settings = SMALL | {"lora_modules": modules, "max_total_tokens": 1024, "kernels": "untuned"}

    def run(size):
        with LLM(old, tensor_parallel_size=size, **settings) as llm:
            before = llm.generate(prompts, max_tokens=32, ignore_eos=True)
            llm.sleep()
            llm.update_weights(new)
            llm.wake_up()
            replays = activity and activity.replays
            after = llm.generate(prompts, max_tokens=32, ignore_eos=True)
            assert not activity or activity.replays > replays
            return [tuple(own.token_ids) for own in before + after]

    threads, expected = torch.get_num_threads(), run(1)
    assert run(2) == expected and len(set(expected)) == 6
    eventually(lambda: not followers())
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("sent", "seconds"), [(signal.SIGKILL, 60), (signal.SIGSTOP, 3)], ids=["dies", "hangs"]
)
def test_when_a_rank_fails_so_do_requests_and_nothing_is_left(sent, seconds):
    with LLM(tensor_parallel_size=2, stall_timeout=seconds) as llm:
        chunks = llm.stream("a", max_tokens=4000, ignore_eos=True)
        next(chunks)
        (rank,) = followers()
        rank.send_signal(sent)
        with pytest.raises(Unavailable, match="engine_down"):
            list(chunks)
        eventually(lambda: not followers())
        closing = time.monotonic()
    assert time.monotonic() - closing < 9  # it has not given up on a stuck thread


def test_a_rank_that_hangs_in_an_update_is_noticed():
    with LLM(tensor_parallel_size=2, stall_timeout=3) as llm:
        followers()[0].suspend()
        with pytest.raises(Unavailable, match=r"engine_down.* stall_timeout"):
            llm.update_weights(BUNDLED_MODEL)
        eventually(lambda: not followers())


def test_what_does_not_divide_or_load_is_refused(tmp_path):
    folder = checkpoints.sdar(tmp_path / "a").folder
    for model, size, named in (
        (folder, 3, "is 3, which does not divide this SDAR model: it may be 1, 2, 4$"),
        (families.diffusion_gemma(tmp_path / "b").folder, 8, "it may be 1, 2, 4$"),
        (checkpoints.ROBERTA, 2, "RoBERTa model: it may be 1$"),
    ):
        with pytest.raises(StartupError, match=named):
            LLM(model, tensor_parallel_size=size)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 64}))
    with pytest.raises(StartupError, match=r"gate_proj.weight has shape \[96, 64\]"):
        LLM(folder, tensor_parallel_size=2)
    eventually(lambda: not followers())
