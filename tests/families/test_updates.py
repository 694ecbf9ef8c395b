"""New weights while serving, and sleep."""

import contextlib
import gc
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from dllm_backend import LLM
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.weights import Weights
from dllm_client import InvalidRequest, Unavailable
from load.standin import cuda_path
from support import checkpoints, families
from support.adapters import adapt
from support.cases import FAMILIES
from support.engine import unsaid_by
from support.oracle import random_prompt
from support.quantized import quantize
from support.weights import saved, tensors_of, trained

PROMPT, NORM = random_prompt(37, 0), "model.norm.weight"
Q = "model.layers.0.self_attn.q_proj.weight"


def start(folder, **settings):
    small = {"max_total_tokens": 1024, "max_batch_tokens": 128, "max_running_requests": 4}
    return LLM(folder, **small | {"kernels": "untuned"} | unsaid_by(folder) | settings)


def tokens(llm, **more):
    return llm.generate([PROMPT], max_tokens=12, ignore_eos=True, seed=0, **more)[0].token_ids


def fresh_tokens(folder, **settings):
    with start(folder, **settings) as llm:
        return tokens(llm)


@pytest.mark.parametrize("family", FAMILIES)
def test_from_a_folder_and_back_from_tensors(tmp_path, family):
    old = FAMILIES[family](tmp_path / "model").folder
    new = saved(old, "new", trained(tensors_of(old)))
    with start(old) as llm:
        before = tokens(llm)
        assert llm.update_weights(new) == "1"
        assert tokens(llm) == fresh_tokens(new) != before
        assert llm.update_weights(tensors_of(old).items(), version="old") == "old"
        assert tokens(llm) == before
        assert llm.generate([PROMPT], max_tokens=1)[0].stats.weight_version == "old"


@pytest.mark.parametrize("make", [families.a2d, families.diffusion_gemma])
def test_a_trainers_state_has_tied_weights_twice(tmp_path, make):
    checkpoint = make(tmp_path / "model")
    with start(checkpoint.folder) as llm:
        before, state = tokens(llm), checkpoint.model.state_dict()
        llm.update_weights(trained(tensors_of(checkpoint.folder)))
        llm.update_weights(state)
        assert tokens(llm) == before
        with pytest.raises(InvalidRequest, match=r"lm_head\.weight differ, and this model ties"):
            llm.update_weights(state | {"lm_head.weight": -state["lm_head.weight"]})


@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_path])
def test_a_quantized_checkpoint_takes_a_folder_in_its_format(tmp_path, path):
    source = checkpoints.sdar(tmp_path / "model").folder
    old, _ = quantize(source, "int4")
    new, _ = quantize(saved(source, "new", trained(tensors_of(source))), "int4")
    with path(), start(old) as llm:
        before = tokens(llm)
        with pytest.raises(InvalidRequest, match="Send that format"):
            llm.update_weights(source)
        assert tokens(llm) == before
        llm.update_weights(new)
        assert tokens(llm) == fresh_tokens(new) != before


def test_a_generator_may_yield_one_buffer_again_and_again(sdar):
    new = {k: v for k, v in trained(tensors_of(sdar.folder)).items() if "layernorm" in k}
    buffer = torch.empty(64)
    with start(sdar.folder) as llm:
        llm.update_weights((name, buffer.copy_(own).numpy()) for name, own in new.items())
        assert tokens(llm) == fresh_tokens(
            saved(sdar.folder, "norms", tensors_of(sdar.folder) | new)
        )


def test_a_refused_update_changes_nothing(sdar, tmp_path):
    good = [(NORM, -torch.ones(64))]
    cut = saved(sdar.folder, "cut", trained(tensors_of(sdar.folder)))
    (file := cut / "model.safetensors").write_bytes(file.read_bytes()[:-9])
    with start(sdar.folder) as llm:
        before = tokens(llm)
        for source, named in (
            ([*good, (Q, torch.ones(3, 4))], r"q_proj.weight has shape \[64, 64\], not \[3, 4\]"),
            ([*good, (Q, torch.ones(64, 64).long())], "q_proj.weight must be float32"),
            (
                [*good, ("model.nrom.weight", torch.ones(64))],
                "model.nrom.weight.*model.norm.weight",
            ),
            ([*good, (Q, torch.ones(64, 64, device="meta"))], "send its full tensor"),
            (good * 2, "twice"),
            ([*good, Q], "no pair"),
            ([], "none of the model's weights"),
            (7, "no folder"),
            (cut, "model.safetensors"),
            (tmp_path / "nowhere", "nowhere"),
            (families.llada(tmp_path / "other").folder, "model.transformer"),
        ):
            with pytest.raises(InvalidRequest, match=named):
                llm.update_weights(source)
        (after,) = llm.generate([PROMPT], max_tokens=12, ignore_eos=True)
        assert (after.token_ids, after.stats.weight_version) == (before, "0")
        assert after.stats.cached_tokens


def test_weights_that_are_half_written_serve_no_one(sdar):
    new = trained(tensors_of(sdar.folder))
    with start(sdar.folder) as llm:
        with (
            mock.patch.object(Weights, "load", side_effect=[None, OSError("gone")]),
            pytest.raises(OSError, match="gone"),
        ):
            llm.update_weights(new)
        llm.update_weights({NORM: new[NORM]})
        with pytest.raises(Unavailable, match="send it again"):
            tokens(llm)
        llm.update_weights(new)
        assert tokens(llm) == fresh_tokens(saved(sdar.folder, "whole", new))


@pytest.mark.parametrize("overlap", [False, True])
def test_no_answer_mixes_two_versions_and_no_cache_outlives_one(tmp_path, overlap):
    old = checkpoints.sdar(tmp_path / "model").folder
    folders = [old, saved(old, "new", trained(tensors_of(old)))]
    expected, seen = list(map(fresh_tokens, folders)), set()
    with start(old, overlap=overlap) as llm, ThreadPoolExecutor(6) as pool:

        def keep_asking():
            while not updates.done():
                (answer,) = llm.generate([PROMPT], max_tokens=12, ignore_eos=True)
                seen.add(version := int(answer.stats.weight_version))
                assert answer.token_ids == expected[version % 2]

        def keep_updating():
            for count in itertools.count(1):
                llm.update_weights(folders[count % 2])
                if len(seen) > 10 or count > 500:
                    return

        updates = pool.submit(keep_updating)
        for job in [updates, *(pool.submit(keep_asking) for _ in range(5))]:
            job.result()
    assert len(seen) > 10


def test_resetting_the_cache_changes_no_open_answer(sdar):
    options = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 1}
    with start(sdar.folder) as llm:
        (whole,), found = llm.generate([PROMPT], **options), []
        for chunk in llm.stream(PROMPT, **options):
            found += chunk.token_ids
            llm.reset_prefix_cache()
        assert found == whole.token_ids
        assert llm.generate([PROMPT], max_tokens=1)[0].stats.cached_tokens == 0


def bytes_in_tensors():
    gc.collect()
    storages = (own.untyped_storage() for own in gc.get_objects() if type(own) is torch.Tensor)
    return sum({own._cdata: own.nbytes() for own in storages if own.device.type == "cpu"}.values())


@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_path])
@pytest.mark.parametrize("make", [families.sdar_moe, families.diffusion_gemma])
def test_sleep_and_wake(tmp_path, monkeypatch, path, make):
    take = StoredTensors.take  # a device gets a copy, where the stand-in would keep the file's
    monkeypatch.setattr(StoredTensors, "take", lambda *given: take(*given).clone())
    old = make(tmp_path / "model").folder
    new, own = saved(old, "new", trained(tensors_of(old))), adapt(make(old), tmp_path / "a")
    with path() as activity, start(old, lora_modules={"a": own.folder}) as llm:
        before = tokens(llm), tokens(llm, lora_name="a")
        runner = llm._client.worker.runner
        held = sum(tensor.nbytes for tensor in runner.pool)
        if activity:
            held += 4 * sum(math.prod(own.shape) for own in runner.weights.named.values())
        awake = bytes_in_tensors()
        for _ in range(2):
            llm.sleep()
        assert awake - bytes_in_tensors() >= 0.99 * held
        with pytest.raises(Unavailable, match="paused: the model is asleep"):
            tokens(llm)
        llm.wake_up()
        assert (tokens(llm), tokens(llm, lora_name="a")) == before
        llm.sleep()
        llm.update_weights(new)
        llm.wake_up()
        assert tokens(llm) == fresh_tokens(new)


def test_sleep_gives_the_pools_pages_back_to_the_system(sdar):
    with start(sdar.folder, max_total_tokens=400_000) as llm:
        with torch.inference_mode():
            size = sum(tensor.zero_().nbytes for tensor in llm._client.worker.runner.pool)
        before = psutil.Process().memory_info().rss
        llm.sleep()
        assert before - psutil.Process().memory_info().rss > 0.9 * size > 1e8


@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_path])
@pytest.mark.parametrize("kernels", ["untuned", "plain"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("make", [families.sdar_moe, families.diffusion_gemma])
def test_no_weight_stays_mapped_from_its_file(tmp_path, make, stored, kernels, path):
    """A trainer may write over it."""
    source = make(tmp_path / "model").folder
    folder = saved(source, "held", {k: v.to(stored) for k, v in tensors_of(source).items()})
    with path(), start(folder, kernels=kernels, cuda_graphs=False) as llm:
        llm.update_weights(folder)
        gc.collect()
        assert str(folder) not in Path("/proc/self/maps").read_text()


def test_a_head_that_is_stored_beside_its_tied_embedding_changes_with_it(tmp_path):
    tied = checkpoints.sdar(tmp_path / "model", tie_word_embeddings=True)
    new = saved(tied.folder, "new", trained(tensors_of(tied.folder)))
    with start(
        saved(tied.folder, "both", {k: v.clone() for k, v in tied.model.state_dict().items()})
    ) as llm:
        llm.update_weights(new)
        assert tokens(llm) == fresh_tokens(new)
