"""Quantized checkpoints against the same ones as compressed-tensors widens them."""

import contextlib
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dllm_backend import Settings, StartupError, load
from dllm_backend.check.command import check
from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.stored import StoredTensors
from load.standin import cuda_path
from support import checkpoints, families
from support.cases import FAMILIES, KIN
from support.engine import Engine, user
from support.published import edit
from support.quantized import (
    FORMATS,
    FP8,
    PROJECTIONS,
    SMALL,
    TOLERANCE,
    distance,
    quantize,
    scores,
)

Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    source = families.sdar_moe(tmp_path_factory.mktemp("experts") / "model", width=96).folder

    def make(formats, parent):
        return quantize(shutil.copytree(source, parent / "model"), formats)

    return make


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_loads_as_the_library_reads_it(tmp_path, experts, name):
    quantized, dequantized = experts(name, tmp_path)
    ours = dict(StoredTensors(Checkpoint.open(str(quantized))).take_all_dequantized())
    rounding = 2**-8 if "nvfp4" in name else 0  # the library widens that to bfloat16
    torch.testing.assert_close(
        ours, load_file(dequantized / "model.safetensors"), rtol=rounding, atol=0
    )
    save_file({k: v.contiguous() for k, v in ours.items()}, dequantized / "model.safetensors")
    expected = scores(dequantized)
    assert distance(scores(quantized), expected) < TOLERANCE
    with cuda_path():
        assert distance(scores(quantized, cuda_graphs=False), expected) < TOLERANCE
        assert distance(scores(quantized, kernels="plain"), expected) < TOLERANCE


@pytest.mark.parametrize("name", ["fp8", "int4 with zeros", "nvfp4"])
def test_a_misplaced_scale_would_break_the_tolerance(tmp_path, experts, name):
    quantized, _ = experts(name, tmp_path)
    right, tensors = scores(quantized), load_file(quantized / "model.safetensors")
    key = "model.layers.1.self_attn.o_proj.weight_scale"
    moved = tensors[key].float().flatten().roll(1).view_as(tensors[key]).to(tensors[key].dtype)
    rewrite(quantized, {key: moved})
    assert distance(scores(quantized), right) > 10 * TOLERANCE


@pytest.mark.parametrize("family", FAMILIES | KIN)
def test_every_family(tmp_path, family):
    source = (FAMILIES | KIN)[family](tmp_path / "model").folder
    quantized, dequantized = quantize(
        source, {f"{PROJECTIONS}|lm_head|.*mlp.gate$": "fp8 by block"}
    )
    assert distance(scores(quantized), scores(dequantized)) < TOLERANCE


MIXED = {
    r".*(q_proj|up_proj|lm_head)$": "int4",
    r".*(k_proj|experts\.[0-3]\.down_proj)$": "fp8",
    r".*(embed_tokens|0\.mlp.*gate_proj)$": "int8 with zeros",
}


@pytest.mark.parametrize("way", ["C", "plain", "CUDA", "bfloat16"])
def test_fused_parts_and_experts_may_differ_in_format(tmp_path, experts, caplog, way):
    quantized, dequantized = experts(MIXED, tmp_path)
    expected, settings = scores(dequantized), {"dtype": way} if way == "bfloat16" else {}
    allowed = 2 * distance(scores(dequantized, **settings), expected) + TOLERANCE
    settings |= {"kernels": "plain"} if way == "plain" else {}
    with cuda_path() if way == "CUDA" else contextlib.nullcontext():
        assert distance(scores(quantized, **settings), expected) < allowed
    assert "could not capture" not in caplog.text


def test_blocks_that_are_cut_short(tmp_path):
    """The library reads these wrongly, so the expected weights are spelled out."""
    folder = checkpoints.sdar(tmp_path, intermediate_size=200).folder
    name, scales = "model.layers.0.mlp.down_proj.weight", torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    codes = torch.randn(64, 200).to(torch.float8_e4m3fn)
    rewrite(folder, {name: codes, f"{name}_scale_inv": scales})
    edit(
        folder / "config.json",
        quantization_config={"quant_method": "fp8", "weight_block_size": [48, 128]},
    )
    expected = codes.float() * scales[torch.arange(64)[:, None] // 48, torch.arange(200) // 128]
    assert torch.equal(
        StoredTensors(Checkpoint.open(str(folder))).take_matrix(name).dequantize(), expected
    )
    assert check(Settings(model=str(folder)), ["hi"], 4)


def test_a_layer_that_no_target_names_gets_the_scheme_that_fits(tmp_path, experts):
    quantized, _ = experts(MIXED, tmp_path)
    expected, config = scores(quantized), json.loads((quantized / "config.json").read_text())
    for number, group in enumerate(config["quantization_config"]["config_groups"].values()):
        group["targets"] = [f"SomeClass{number}"]
    edit(quantized / "config.json", **config)
    assert torch.equal(scores(quantized), expected)


def test_a_missing_tensor_does_not_pass_for_another_layers_scheme(tmp_path, experts):
    quantized, _ = experts({PROJECTIONS: "int4 with zeros", "lm_head": "int4"}, tmp_path)
    config = json.loads((quantized / "config.json").read_text())
    groups = config["quantization_config"]["config_groups"]
    groups["group_0"]["targets"] = ["Linear"]
    rewrite(quantized, {f"{Q}.weight_zero_point": None})
    for other in ("re:lm_head", "Embedding"):
        groups["group_1"]["targets"] = [other]
        edit(quantized / "config.json", **config)
        with pytest.raises(StartupError, match=f"lacks the tensor {Q}.weight_zero_point"):
            StoredTensors(Checkpoint.open(str(quantized))).take_matrix(f"{Q}.weight")


def test_a_bias_that_the_model_lacks_must_be_zero(tmp_path, experts):
    quantized, _ = experts("int4", tmp_path)
    expected = scores(quantized)
    rewrite(quantized, {f"{Q}.bias": torch.zeros(64)})
    assert torch.equal(scores(quantized), expected)
    rewrite(quantized, {f"{Q}.bias": torch.ones(64)})
    with pytest.raises(StartupError, match=f"unexpected tensors, such as {Q}.bias"):
        scores(quantized)


def test_a_masked_language_model(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=400, intermediate_size=64, **sizes)
    checkpoints.randomize(transformers.BertForMaskedLM(config)).save_pretrained(tmp_path / "model")
    checkpoints.copy_tokenizer(tmp_path / "model")
    quantized, dequantized = quantize(tmp_path / "model", "int4")
    assert distance(scores(quantized), scores(dequantized)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "on_cuda"), [("int4", False), ("int4", True), ("int8", True), ("fp8", True)]
)
def test_the_setting_rounds_while_loading(name, on_cuda):
    with (
        cuda_path() if on_cuda else contextlib.nullcontext() as recorder,
        Engine(quantization=name, **SMALL) as engine,
    ):
        assert engine.one(user("spell 1207")).samples[0].text == "one thousand two hundred seven"
        assert not on_cuda or "dllm::fused_linear" in [k.name for k in recorder.last_replayed]


def rewrite(folder, changes):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()} | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{Q}.weight_scale": None}, f"lacks the tensor {Q}.weight_scale"),
        ({f"{Q}.weight_zero_point": None}, f"lacks the tensor {Q}.weight_zero_point"),
        ({f"{Q}.weight_scale": torch.ones(64, 1)}, rf"{Q}.weight_scale is .*\[64, 2\]"),
        ({f"{Q}.weight_scale": torch.full([64, 2], torch.nan)}, f"{Q}.weight_scale is damaged"),
        ({f"{Q}.weight_packed": torch.ones(64, 7).int()}, f"{Q}.weight_packed has shape"),
        ({f"{Q}.weight_packed": torch.ones(64, 8)}, f"{Q}.weight_packed is torch.float32"),
        ({f"{Q}.weight_g_idx": torch.ones(64).int()}, f"{Q}.weight_g_idx does not make"),
        ({f"{Q}.weight_global_scale": torch.ones(1)}, f"{Q}.weight_global_scale has no place"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, experts, changes, named):
    quantized, _ = experts("int4 with zeros", tmp_path)
    rewrite(quantized, changes)
    with pytest.raises(StartupError, match=named):
        load(Settings(model=str(quantized)))


def compressed(weights=None, **more):
    group = {"weights": FORMATS["int4"][1] | (weights or {})}
    own = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return own | {"config_groups": {"group_0": group}} | more


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method to 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "bits to 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        ({"quant_method": "gptq", "checkpoint_format": "gptq", "format": "gptq_v2"}, "format to"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version to 'gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "quant_algo to 'NVFP4_SVD'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt to 'e5m2'"),
        ("fp8", "must be a JSON object"),
        (compressed(format="marlin-24"), "format to 'marlin-24'"),
        (compressed(transform_config={"config_groups": {}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(config_groups={"a": {"weights": FP8, "targets": ["re:("]}}), "targets to"),
        (compressed({"num_bits": 3}), "num_bits to 3"),
        (compressed({"group_size": 20}), "group_size to 20"),
    ],
)
def test_a_format_that_we_lack_is_refused_before_its_weights_are_needed(tmp_path, config, named):
    edit(checkpoints.sdar(tmp_path).folder / "config.json", quantization_config=config)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=named):
        load(Settings(model=str(tmp_path)))
