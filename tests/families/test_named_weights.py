"""Weights keep the checkpoint's names: they can be listed, loaded again in place, and sliced."""

import contextlib
import re

import pytest
import torch
import transformers

from dllm_backend.kernels.linear import cpu
from dllm_backend.kernels.linear.quantized import dequantize
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.stored import StoredTensors
from load.standin import cuda_path
from support import checkpoints, families
from support.cases import FAMILIES
from support.engine import Engine
from support.quantized import quantize
from support.reading import read_slice
from support.weights import saved, scores, tensors_of, trained

SMALL = {"max_batch_tokens": 64, "max_running_requests": 2, "prefix_cache": False}


def check_updates(folder, stored=None, **settings):
    """In two halves, so that the parts of a fused layer change one without the other."""
    held = {name: own.to(stored or own.dtype) for name, own in tensors_of(folder).items()}
    with Engine(saved(folder, "old", held), **SMALL | settings) as engine:
        weights, new = engine.worker.runner.weights, trained(held)
        new = {k: v for k, v in new.items() if "vision" not in k}  # these take no images
        assert weights.named.keys() == new.keys()
        for half in (0, 1):
            before = scores(engine)
            for name in sorted(new)[half::2]:
                weights.load(name, new[name])
                held[name] = new[name]
            with Engine(saved(folder, f"new{half}", held), **SMALL | settings) as fresh:
                expected = scores(fresh)
            assert (expected - before).abs().max() > 0.01
            torch.testing.assert_close(scores(engine), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_of_every_family_can_be_loaded_again(family, tmp_path):
    check_updates(FAMILIES[family](tmp_path / "model").folder)


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"dtype": "bfloat16"}),
        (torch.bfloat16, {"kernels": "plain"}),
        (torch.bfloat16, {"quantization": "int8"}),
        (torch.bfloat16, {"quantization": "int4"}),
    ],
)
@pytest.mark.parametrize("family", [families.sdar_moe, families.diffusion_gemma])
def test_packed_and_quantized_layers_take_new_weights(family, stored, settings, tmp_path):
    check_updates(family(tmp_path / "model").folder, stored, **settings)


@pytest.mark.parametrize("quantization", ["none", "fp8", "int4"])
def test_graphs_that_were_captured_before_see_the_new_weights(quantization, tmp_path):
    with cuda_path():
        check_updates(families.sdar_moe(tmp_path / "model").folder, quantization=quantization)


@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_path])
@pytest.mark.parametrize("formats", ["int4 with zeros", {".*(q|gate)_proj$": "nvfp4"}])
def test_a_quantized_checkpoint_takes_its_own_format_and_no_other(formats, path, tmp_path):
    source = families.sdar_moe(tmp_path / "model", width=96).folder
    old, _ = quantize(source, formats)
    new, _ = quantize(saved(source, "trained", trained(tensors_of(source))), formats)
    stored = StoredTensors(Checkpoint.open(str(new)))
    with path(), Engine(old, **SMALL) as engine, Engine(new, **SMALL) as fresh:
        weights, name = engine.worker.runner.weights, "model.layers.0.self_attn.q_proj.weight"
        for own, weight in weights.named.items():
            weights.load(own, stored.take_matrix(own, weight.shape[-1]))
        for own, shape, named in (
            (name, weights.named[name].shape, "q_proj.weight can't be loaded: it is .* float32"),
            (name, (3, 4), r"q_proj.weight has shape \[\d+, \d+\], not \[3, 4\]"),
            ("lm_head", (3, 4), "no weight named lm_head"),
        ):
            with pytest.raises(ValueError, match=named):
                weights.load(own, torch.ones(shape))
        torch.testing.assert_close(scores(engine), scores(fresh), atol=1e-4, rtol=0)


def test_the_matrix_units_layout_takes_rows_anywhere():
    """Its kernel needs a Xeon, but its layout does not."""
    weight, panels = torch.randn(70, 50).bfloat16(), cpu.tiled_panels(70, row_bytes=100)
    for first, end in ((0, 37), (64, 70), (37, 64)):
        panels.write(first, weight[first:end])
    held = panels.read(torch.arange(96)[64:]).view(torch.bfloat16)
    assert not held[6:].any() and not held[:, 50:].any()
    assert torch.equal(panels.read(torch.arange(70)).view(torch.bfloat16)[:, :50], weight)


def test_ranks_get_the_slices_that_transformers_plans(tmp_path):
    folder = checkpoints.sdar(tmp_path / "model").folder
    with Engine(folder, **SMALL) as engine:
        named = engine.worker.runner.weights.named
    plan = transformers.Qwen3Config.base_model_tp_plan
    plan = plan | {"lm_head": "colwise", "embed_tokens": "colwise"}  # both by token
    axes = {"colwise": 0, "rowwise": 1}
    divided = set()
    for name, whole in tensors_of(folder).items():
        layer = re.sub(r"\d+", "*", name).removeprefix("model.").removesuffix(".weight")
        axis = axes.get(plan.get(layer))
        expected = [whole] * 2 if axis is None else whole.chunk(2, axis)
        assert all(torch.equal(named[name].slice(whole, r, 2), expected[r]) for r in (0, 1))
        divided.add(axis)
    assert divided == {None, 0, 1}


def test_a_fused_projection_is_sliced_by_heads_and_repeats_its_few_keys(tmp_path):
    folder = families.llada2(tmp_path / "model").folder
    with Engine(folder, **SMALL) as engine:
        config, name = engine.build.info.config, "model.layers.0.attention.query_key_value.weight"
        weight = engine.worker.runner.weights.named[name]
    whole, ranks = tensors_of(folder)[name], config.heads
    q, k, v = whole.unflatten(0, (-1, config.head_dim)).split([ranks, *[config.kv_heads] * 2])
    assert ranks > config.kv_heads
    k, v = (own.repeat_interleave(ranks // config.kv_heads, 0) for own in (k, v))
    for rank in range(ranks):
        assert torch.equal(weight.slice(whole, rank, ranks), torch.cat([q[rank], k[rank], v[rank]]))
    with pytest.raises(ValueError, match="3 ranks can't divide"):
        weight.slice(whole, 0, 3)


@pytest.mark.parametrize("format_name", ["int4 with zeros", "nvfp4", "fp8 by tensor"])
def test_quantized_slices_have_the_values_of_plain_ones(format_name, tmp_path):
    source = families.sdar_moe(tmp_path / "model", width=64).folder
    folder, _ = quantize(source, {".*experts.*_proj$": format_name})
    with Engine(folder, **SMALL) as engine:
        named = engine.worker.runner.weights.named
    stored = StoredTensors(Checkpoint.open(str(folder)))
    for part, axis in (("up_proj", 0), ("down_proj", 1)):
        name = f"model.layers.1.mlp.experts.1.{part}.weight"
        whole = stored.take_matrix(name)
        slices = [dequantize(named[name].slice(whole, rank, 2)) for rank in (0, 1)]
        assert all(map(torch.equal, slices, dequantize(whole).chunk(2, axis)))
    eighths = [dequantize(named[name].slice(whole, rank, 8)) for rank in range(8)]
    assert torch.equal(torch.cat(eighths, 1), dequantize(whole))  # inside its groups
    with pytest.raises(ValueError, match="only be cut at multiples of"):
        named[name].slice(whole, 1, 16)


@pytest.mark.parametrize("format_name", [None, "int4", "int8", "fp8"])
@pytest.mark.parametrize(("part", "axis"), [("up_proj", -2), ("down_proj", -1)])
def test_a_rank_reads_only_its_slice(tmp_path, format_name, part, axis):
    folder = checkpoints.build(tmp_path / "model", "Qwen3", {}, intermediate_size=1024).folder
    folder = quantize(folder, {f".*{part}$": format_name})[0] if format_name else folder
    name = f"model.layers.0.mlp.{part}.weight"
    whole = dequantize(StoredTensors(Checkpoint.open(str(folder))).take_matrix(name))
    *others, codes = sorted(v.nbytes for k, v in tensors_of(folder).items() if k.startswith(name))
    own, read = read_slice(folder, name, whole.shape, axis, rank=2, ranks=4)
    assert torch.equal(dequantize(own), whole.chunk(4, axis)[2])
    assert codes / 4 <= read - sum(others) < codes / 4 + 1024
