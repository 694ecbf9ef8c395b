"""Other ways in which transformers' files may store the same weights."""

import json

import pytest
import torch
import transformers

from dllm_backend import Settings, StartupError
from dllm_backend.check.command import check
from support import checkpoints, families, published
from support.engine import Engine
from support.quantized import quantize
from support.weights import saved, scores, tensors_of

DECODER, ENCODER = "model.decoder", "model.encoder.language_model"


def same_scores(one, other):
    with Engine(one) as first, Engine(other) as second:
        return torch.equal(scores(first), scores(second))


@pytest.mark.parametrize("way", ["a spare head", "both sides", "the encoder's names"])
def test_diffusion_gemmas_tied_weights(tmp_path, way):
    checkpoint = families.diffusion_gemma(tmp_path / "model")
    state = {k: v.clone() for k, v in checkpoint.model.state_dict().items()}
    tensors = tensors_of(checkpoint.folder)
    if way == "a spare head":
        tensors["lm_head.weight"] = state["lm_head.weight"]
    elif way == "both sides":
        tensors = state
    else:
        twins = {k.replace(ENCODER, DECODER) for k in state if ENCODER in k and "scalar" not in k}
        tensors = {k: v for k, v in state.items() if k not in {*twins, "lm_head.weight"}}
    folder = saved(checkpoint.folder, "other", tensors)
    loaded = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder).state_dict()
    assert all(torch.equal(loaded[name], state[name]) for name in state)
    assert same_scores(folder, checkpoint.folder)


def test_tied_weights_that_differ_are_refused(tmp_path):
    source = families.diffusion_gemma(tmp_path / "model").folder
    tensors = tensors_of(source)
    tensors["lm_head.weight"] = -tensors[f"{DECODER}.embed_tokens.weight"]
    with pytest.raises(StartupError, match=r"lm_head\.weight and .* differ"):
        Engine(saved(source, "other", tensors))


def test_a_tied_embedding_under_the_heads_name(tmp_path):
    source = checkpoints.sdar(tmp_path / "model", tie_word_embeddings=True).folder
    tensors = tensors_of(source)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert same_scores(saved(source, "other", tensors), source)


def test_fp8_with_one_inverse_scale_a_tensor(tmp_path):
    source, _ = quantize(checkpoints.sdar(tmp_path / "model").folder, "fp8 by tensor")
    tensors = {k.replace("_scale", "_scale_inv"): v for k, v in tensors_of(source).items()}
    tensors["model.layers.0.mlp.up_proj.activation_scale"] = torch.ones(())
    folder = saved(source, "other", tensors)
    config = json.loads((folder / "config.json").read_text())
    own = transformers.FineGrainedFP8Config(activation_scheme="static", weight_block_size=None)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": own.to_dict()}))
    assert same_scores(folder, source)


def test_what_a_config_leaves_out(tmp_path):
    def without(folder, key):
        copy = saved(folder, "other", tensors_of(folder))
        config = json.loads((copy / "config.json").read_text())
        del config[key]
        (copy / "config.json").write_text(json.dumps(config))
        return copy

    source = families.llada2(tmp_path / "llada2").folder
    assert same_scores(without(source, "partial_rotary_factor"), source)
    folder = without(families.a2d_qwen2(tmp_path / "mdlm").folder, "mask_token_id")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    with pytest.raises(StartupError, match=r"mask_token_id is None.* give the right one"):
        Engine(folder)


@pytest.mark.parametrize(("name", "keys"), [("LLaDA2.2-mini", {}), ("own", {"delete_token_id": 2})])
def test_llada22_is_never_taken_for_an_earlier_release(tmp_path, name, keys):
    with pytest.raises(StartupError, match=r"looks like LLaDA2\.2.*--family"):
        Engine(families.llada2(tmp_path / name, **keys).folder)


def test_diffucoders_padding_ends_an_answer(tmp_path):
    padding, _ = published.diffucoder(tmp_path)
    with Engine(tmp_path) as engine:
        tokens = engine.build.tokenizer.encode(f"yes{padding}no")
        (sample,) = engine.one([5], diffusion_seed_canvas=tokens, max_tokens=len(tokens)).samples
    assert (sample.text, sample.finish_reason) == ("yes", "stop")
    assert check(Settings(model=str(tmp_path)), ["hi"], 4)
