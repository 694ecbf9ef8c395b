"""The memory plan, and what happens when a step does not fit after all."""

import json
import logging
import re
from dataclasses import replace

import pytest
import torch

from dllm_backend import Settings, StartupError
from dllm_backend.engine.describe import describe
from dllm_backend.engine.discovery import PluginCatalog
from dllm_backend.kernels.cpu.memory import huge_pages
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.family import Family
from dllm_backend.workers import memory, tables
from dllm_backend.workers.memory import resolve_limits
from dllm_backend.workers.sglang.launch import max_entries
from load.checkpoints import Shape, config
from load.standin import cuda_path
from load.standin.replay import Tape
from support import checkpoints, families
from support.cases import FAMILIES
from support.engine import Engine, ask
from support.oracle import check_all, decode, random_prompt

CUDA = torch.device("cuda")
SDAR_8B = Shape(36, 4096, 32, 8, 128, 12288, 151936)
TOKEN_BYTES = 2 * 2 * SDAR_8B.layers * SDAR_8B.kv_heads * SDAR_8B.head_dim
WEIGHT_BYTES = 2 * (sum(a * b for a, b in SDAR_8B.products()) + SDAR_8B.vocab * SDAR_8B.hidden)
FREE_BYTES = (22 << 30) - WEIGHT_BYTES


def info_of(folder, settings):
    checkpoints.copy_tokenizer(folder)
    return describe(
        Checkpoint.open(str(folder)), settings, PluginCatalog([]).find(Family).values()
    )[0]


@pytest.fixture
def plan_8b(tmp_path):
    """On a card of 24 GB with 22 GiB usable, as an L4 or an A10 has."""
    (tmp_path / "config.json").write_text(json.dumps(config(SDAR_8B)))

    def plan(**options):
        info = info_of(tmp_path, settings := Settings(**options))
        limits = resolve_limits(info, settings, CUDA)
        # Twice, as with graphs. The estimate stands in for the measurement, and is larger.
        step = 2 * memory.estimate_step(info, limits, memory.max_scored_rows(info, limits))
        return memory.MemoryPlan(CUDA, FREE_BYTES, step, TOKEN_BYTES).fit_pool(limits, settings)

    return plan


def test_sdar_8b_is_usable_on_24_gb_and_the_log_says_what_would_fit(plan_8b, caplog):
    caplog.set_level(logging.INFO)
    tokens = plan_8b().total_tokens
    assert tokens > 20_000
    (line,) = [message for message in caplog.messages if "memory plan" in message]
    free, step, pool = map(int, re.findall(r"(\d+) MiB", line))
    assert (free, pool) == (FREE_BYTES >> 20, tokens * TOKEN_BYTES >> 20)
    assert step + pool <= free
    # The logged figures are rounded down to whole MiB.
    plan_8b(max_total_tokens=((free - step - 1) << 20) // TOKEN_BYTES)
    with pytest.raises(StartupError, match="free memory holds"):
        plan_8b(max_total_tokens=((free - step + 1) << 20) // TOKEN_BYTES + 1)


def test_a_pool_that_leaves_no_room_for_a_step_is_refused(plan_8b):
    assert plan_8b(max_total_tokens=24_000).total_tokens == 24_000
    with pytest.raises(StartupError, match=r"is 40000: free memory holds 27\d+ .*a step needs"):
        plan_8b(max_total_tokens=40_000)  # 5.5 GiB, which alone would fit
    with pytest.raises(StartupError, match="no memory is left for the KV pool"):
        plan_8b(max_batch_tokens=16384)


def test_sglang_is_sized_from_our_limits(plan_8b):
    limits = plan_8b()
    assert max_entries(limits, 4) == 2 * limits.max_running_requests == 256
    assert max_entries(replace(limits, max_running_requests=1), 32) == 32


def test_full_attention_gets_no_more_pool_than_two_passes_can_use(tmp_path):
    info = info_of(families.dream(tmp_path).folder, Settings())
    assert resolve_limits(info, Settings(), CUDA).total_tokens == 2 * (4096 + 128 * 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_pass_that_a_gpu_is_measured_with_touches_no_pool(tmp_path, family):
    FAMILIES[family](tmp_path)
    with cuda_path(), Engine(tmp_path, max_batch_tokens=96, cuda_graphs=False) as engine:
        runner = engine.worker.runner
        with torch.inference_mode(), Tape() as tape:
            logits = runner.run_largest_pass(runner.capacity, 40)
    assert logits.shape == (40, 400) and logits.isfinite().all()
    inputs = [x for operation in tape.operations for x in operation.inputs]
    assert any(x.shape == (96, 64) for x in inputs)
    assert not any(x is layer for x in inputs for layer in runner.pool)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_runs_out_of_memory_is_retried_smaller(sdar, overlap, caplog):
    def prepare(engine):
        runner, head = engine.worker.runner, engine.worker.runner.network.head
        # The allocator's own error, for whatever asks for more than 12 rows of logits.
        runner.network.head = lambda x: head(x) if len(x) <= 12 else torch.empty(1 << 60)

    prompts = [random_prompt(length, length) for length in (1, 3, 8, 9, 30, 100, 12, 5)]
    too_wide = ask([5] * 4, diffusion_seed_canvas=[1] * 16, diffusion_read_only=True)
    with Engine(sdar.folder, prepare=prepare, overlap=overlap) as engine:
        (wide_id,) = engine.submit([too_wide])
        outputs = engine.tokens([ask(prompt, max_tokens=24) for prompt in prompts])
        (error,) = engine.wait([wide_id])
    check_all([decode(sdar.model, prompt, 24) for prompt in prompts], outputs)
    assert "even alone, the request does not fit" in str(error)
    assert 0 < caplog.text.count("passes now have") < 12


def table_bytes(table):
    tensors = [table.canvases, *table.state._tensors.values()]
    return sum(tensor.nbytes for tensor in tensors)


def test_tables_keep_to_their_plan_however_many_kinds_of_request_run(tmp_path, monkeypatch):
    """Each width is a key of its own, and a whole table of DiffusionGemma's is large."""
    monkeypatch.setattr(tables, "SMALL_TABLES_BYTES", 100_000)
    folder = families.diffusion_gemma(tmp_path).folder
    options = {"max_tokens": 24, "seed": 1, "steps": 3, "ignore_eos": True}
    requests = [ask([5, 6], diffusion_canvas_length=width, **options) for width in range(2, 18)]
    settings = {"block_size": 32, "max_batch_tokens": 512, "max_model_len": 32}
    held, private = [], []

    def watch(engine):
        def launch(*arguments, launch=engine.worker.launch):
            read, own = launch(*arguments), engine.worker.tables
            live = {slot.table for slot in own.slots.values()} | set(own.shared.values())
            held.append(sum(map(table_bytes, live)))
            private.append(sum(table.is_private for table in live))
            return read

        engine.worker.launch = launch

    with Engine(folder, prepare=watch, **settings) as engine:
        expected = [engine.tokens([request])[0] for request in requests]
        assert not any(private)  # idle tables made room
        assert engine.tokens(requests) == expected
        planned = tables.planned_bytes(engine.worker.capacity, engine.worker.runner.vocabulary)
    assert max(private) > 8 and planned / 2 < max(held) <= planned


def test_a_mapping_that_is_refused_counts_as_lack_of_memory():
    with pytest.raises(OSError, match="allocate") as refusal:
        huge_pages.zeros([1 << 60], torch.uint8)
    assert memory.is_out_of_memory(refusal.value)
    assert not huge_pages.zeros([1 << 20], torch.uint8).any()
