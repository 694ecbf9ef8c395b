"""How many kernels a GPU's step has, and how often it reads what is large."""

from dataclasses import replace
from unittest import mock

import pytest

from dllm_backend.workers import graphs
from dllm_backend.workers.padded import PaddedExecutor
from load.bench import step
from load.gpu import models
from load.standin import cuda_path
from support import families
from support.engine import Engine, ask


@pytest.mark.parametrize("name", ["llada2-mini", "diffusion-gemma"])
@pytest.mark.parametrize("width", [8, 32])
def test_a_layer_with_experts_is_at_most_14_kernels(name, width):
    assert 0 < step.kernels_a_mixture_layer(replace(models.find(name, "cpu"), width=width)) <= 14


def test_few_kernels_lie_outside_the_layers():
    whole = step.count_operations(1, "greedy")["kernels"]
    assert whole - step.kernels_a_layer(1) <= 26


@pytest.mark.parametrize("requests", [1, 3])
def test_diffusion_gemma_reads_its_embedding_twice_a_pass(tmp_path, requests):
    """However many logits there are. Looking up the tokens reads only their rows."""
    families.diffusion_gemma(tmp_path, vocab_size=262144)
    with (
        cuda_path() as activity,
        mock.patch.object(graphs, "STEPS_BEFORE_CAPTURE", 1),
        mock.patch.object(PaddedExecutor, "_usual_shapes", return_value=[]),
        Engine(tmp_path, block_size=40, max_batch_tokens=256, overlap=False) as engine,
    ):
        engine.tokens([ask([5], max_tokens=40, steps=2, seed=0)] * requests)

    def using(*shape):
        kernels = (own for own in activity.last_replayed if "::new_" not in own.name)
        uses = ((own.name, [x.shape for x in own.inputs]) for own in kernels)
        return [name for name, shapes in uses if shape in shapes or shape[::-1] in shapes]

    assert using(262144, 64) == ["aten::index_select", "aten::linear", "aten::linear"]
    on_logits = ["dllm::softcap_", "dllm::sample", "aten::gather", "dllm::temper", "aten::linear"]
    assert using(40 * requests, 262144) == on_logits
