"""Adapters that PEFT wrote, against PEFT's own logits."""

import contextlib
import shutil

import pytest
import torch
import transformers

from dllm_backend import LLM, StartupError
from dllm_client import InvalidRequest
from load.standin import cuda_path
from support import checkpoints, families
from support.adapters import PREFIX, WEIGHTS, adapt, edit
from support.cases import KIN
from support.checkpoints import MASK, Random
from support.engine import Engine, ask
from support.masking import CASES, LENGTH, check_logits
from support.oracle import check_all, decode, decode_causal, forward, grid, random_prompt
from support.quantized import quantize
from support.weights import scores

PROMPTS = [random_prompt(n, n) for n in (3, 37)]
SMALL = {"max_batch_tokens": 256, "max_running_requests": 6}
PATHS = [contextlib.nullcontext, cuda_path]
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


def check(engine, models, oracle=None, **options):
    """All at once, and then again from the cache. `models` is by the adapters' names."""
    oracle = oracle or (lambda model, prompt: decode(model, prompt, LENGTH, stops=()))
    cases = [(name, prompt) for prompt in PROMPTS for name in models]
    answers = [oracle(models[name], prompt) for name, prompt in cases]
    assert len({tuple(answer.tokens) for answer in answers}) == len(cases)
    options = {"max_tokens": LENGTH, "ignore_eos": True, "logprobs": 64} | options
    for _ in range(2):
        outputs = engine.run([ask(p, lora_name=name, **options) for name, p in cases])
        for answer, output in zip(answers, outputs, strict=True):
            answer.check(output.samples[0].token_ids)
            check_logits(answer, output.samples[0])


def modules(**adapters):
    return {"lora_modules": {name: str(own.folder) for name, own in adapters.items()}}


@pytest.mark.parametrize(
    ("name", "make", "options", "oracle", "_"), CASES, ids=[c[0] for c in CASES]
)
def test_two_adapters_and_their_base_share_passes(tmp_path, name, make, options, oracle, _):
    base = make(tmp_path / name)
    a, b = (adapt(make(base.folder), tmp_path / f"{r}", r, r=r, lora_alpha=r) for r in (8, 3))
    with Engine(base.folder, chunked_prefill_size=16, overlap=True, **modules(a=a, b=b)) as engine:
        check(engine, {"a": a.model, None: base.model, "b": b.model}, oracle, **options)


@pytest.mark.parametrize("name", KIN)
def test_the_kindred_families(tmp_path, name):
    base = KIN[name](tmp_path / name)
    layers = "q_proj", "v_proj", "o_proj", "down_proj"
    own = adapt(base, tmp_path / "a", target_modules=rf".*(attn|mlp)\.({'|'.join(layers)})")
    with Engine(base.folder, **modules(a=own)) as engine:
        options = {"max_tokens": 1, "diffusion_max_steps": 1, "logprobs": 5}
        adapted, plain = (engine.one([5, 6, 7], lora_name=k, **options) for k in ("a", None))
    ids = torch.tensor([[5, 6, 7, *[MASK] * (8 if name == "llama-bd3lm" else 1)]])
    mask = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
    mask[..., :3, 3:] = -torch.inf if name == "llama-bd3lm" else 0
    expected = own.model(ids, mask).logits[0, 3].log_softmax(0)
    for token, logprob in adapted.samples[0].logprobs[0].alternatives:
        assert logprob == pytest.approx(float(expected[token]), abs=1e-4)
    assert adapted.samples[0].logprobs != plain.samples[0].logprobs


def test_a_causal_model(tmp_path):
    own = adapt(checkpoints.llama(tmp_path / "base"), tmp_path / "a")
    with Engine(own.folder) as engine:
        check(
            engine, {None: own.model}, lambda m, p: decode_causal(m, p, LENGTH, eos_token_id=None)
        )


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 4},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {
            "rank_pattern": {"q_proj": 2, "1.mlp.down_proj": 11},
            "alpha_pattern": {"^model.*o_proj": 3},
        },
        {"target_modules": ["k_proj", "lm_head"]},
    ],
)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_pefts_options(tmp_path, config, path, is_tied):
    base = checkpoints.sdar(tmp_path / "base", tie_word_embeddings=is_tied)
    own = adapt(
        checkpoints.sdar(base.folder, tie_word_embeddings=is_tied), tmp_path / "a", **config
    )
    with path(), Engine(base.folder, **SMALL, **modules(a=own)) as engine:
        check(engine, {"a": own.model, None: base.model})


def test_an_adapter_that_is_the_model_may_replace_whole_weights(tmp_path):
    own = adapt(checkpoints.sdar(tmp_path / "base"), tmp_path / "a", modules_to_save=["lm_head"])
    own.model.lm_head.modules_to_save.default.weight.data.mul_(-0.7)
    own.model.save_pretrained(own.folder)
    with Engine(own.folder) as engine:
        check(engine, {None: own.model})
    with pytest.raises(StartupError, match=r"replaces the whole of 'lm_head\.weight'"):
        Engine(tmp_path / "base", **modules(a=own))
    tied = checkpoints.sdar(tmp_path / "tied", tie_word_embeddings=True).folder
    with pytest.raises(StartupError, match=r"lm_head\.weight but not model\.embed_tokens"):
        Engine(edit(own.folder, base_model_name_or_path=str(tied)))


@pytest.mark.parametrize("path", PATHS)
def test_more_adapters_than_slots_take_turns_and_replay_the_same_graphs(tmp_path, path):
    base = checkpoints.sdar(tmp_path / "base")
    own = {k: adapt(checkpoints.sdar(base.folder), tmp_path / k, ord(k)) for k in "abc"}
    settings = SMALL | modules(**own) | {"max_loras": 2, "overlap": True}
    with path() as activity, Engine(base.folder, **settings) as engine:
        check(engine, {None: base.model} | {k: v.model for k, v in own.items()})
        assert not activity or activity.replays > 20


def test_no_keys_and_values_are_shared(tmp_path):
    base = checkpoints.sdar(tmp_path / "base")
    a, b = (adapt(checkpoints.sdar(base.folder), tmp_path / k, ord(k)) for k in "ab")
    with LLM(base.folder, max_total_tokens=1024, **modules(a=a)) as llm:

        def cached(name):
            return llm.generate([PROMPTS[1]], max_tokens=1, lora_name=name)[0].stats.cached_tokens

        assert [cached(name) for name in (None, "a", None, "a")] == [0, 0, 32, 32]
        llm.load_lora("a", b.folder)
        assert [cached("a"), cached("a")] == [0, 32]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("format_name", ["int4 with zeros", "fp8"])
def test_over_a_quantized_checkpoint(tmp_path, path, format_name):
    folder, plain = quantize(checkpoints.sdar(tmp_path / "base").folder, format_name)
    config = transformers.Qwen3Config(**checkpoints.SHAPE)
    model = transformers.Qwen3ForCausalLM.from_pretrained(plain, config=config)
    own = adapt(Random(plain, model), tmp_path / "a")
    with path(), Engine(folder, **SMALL, **modules(a=own)) as engine:
        check(engine, {"a": own.model})


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_over_weights_that_we_round_it_moves_the_scores_as_over_exact_ones(tmp_path, settings):
    own = adapt(checkpoints.sdar(tmp_path / "base"), tmp_path / "a")
    changes = []
    for more in ({}, settings):
        with Engine(tmp_path / "base", **modules(a=own), **more) as engine:
            first = {"diffusion_max_steps": 1}
            changes.append(scores(engine, lora_name="a", **first) - scores(engine, **first))
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[0].norm()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("half", ["", "encoder", "decoder"])
def test_diffusion_gemmas_encoder_and_decoder_are_adapted_apart(tmp_path, path, half):
    base, canvas = families.diffusion_gemma(tmp_path / "base"), [7, 8, 9, 10, 11, 12]
    targets = rf"model\.{half}(?!.*vision).*layers\.\d\.(self_attn|mlp)\.\w+_proj"
    own = adapt(families.diffusion_gemma(base.folder), tmp_path / "a", target_modules=targets)
    options = {"diffusion_seed_canvas": canvas, "diffusion_read_only": True, "logprobs": 64}
    requests = [ask(PROMPTS[1], diffusion_max_steps=1, lora_name=k, **options) for k in ("a", None)]
    with path(), Engine(base.folder, **SMALL, **modules(a=own)) as engine:
        outputs = engine.run(requests)
    inputs = {"input_ids": torch.tensor(PROMPTS[1:]), "decoder_input_ids": torch.tensor([canvas])}
    expected = [m(**inputs).logits[0].log_softmax(-1) for m in (own.model, base.model)]
    assert (expected[0] - expected[1]).abs().max() > 0.1
    for output, rows in zip(outputs, expected, strict=True):
        for entry, row in zip(output.samples[0].logprobs, rows, strict=True):
            ids, values = map(list, zip(*entry.alternatives, strict=True))
            assert values == pytest.approx(row[ids].tolist(), abs=2e-4)


def test_a_masked_language_model(tmp_path):
    shape = {k: checkpoints.SHAPE[k] for k in ("vocab_size", "hidden_size", "num_attention_heads")}
    config = transformers.RobertaConfig(**shape, num_hidden_layers=2, intermediate_size=96)
    config.update({"mask_token_id": MASK, "pad_token_id": 4, "bos_token_id": 2, "eos_token_id": 0})
    model = checkpoints.randomize(transformers.RobertaForMaskedLM(config))
    model.save_pretrained(tmp_path / "base")
    checkpoints.copy_tokenizer(tmp_path / "base")
    own = adapt(Random(tmp_path / "base", model), tmp_path / "a", target_modules=["query", "dense"])
    own.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    checkpoints.copy_tokenizer(tmp_path / "merged")
    with Engine(tmp_path / "base", **modules(a=own)) as engine, Engine(tmp_path / "merged") as same:
        torch.testing.assert_close(scores(engine, lora_name="a"), scores(same), atol=2e-4, rtol=0)
        assert (scores(engine) - scores(same)).abs().max() > 0.1


def test_nemotrons_own_adapter_drafts_and_changes_no_answer(tmp_path):
    base, prompt = families.nemotron(tmp_path), random_prompt(7, 7)
    own = adapt(
        families.nemotron(tmp_path), tmp_path / "linear_spec_lora", target_modules=["o_proj"]
    )
    cache = base.model(torch.tensor([prompt[:-1]])).past_key_values
    sees = torch.zeros(1, 1, 8, len(prompt) + 7)
    canvas = torch.tensor([prompt[-1:] + [MASK] * 7])
    logits = own.model(canvas, attention_mask=sees, past_key_values=cache).logits[0, 1:]
    request = ask(prompt, stream=True, algorithm="self_speculation", max_tokens=8)
    options = {"algorithm": "self_speculation", "max_tokens": 30, "ignore_eos": True}
    with Engine(tmp_path, overlap=True) as engine:
        engine.run([request | {"return_canvas": True}])
        drafts = engine.log[0].data.canvas.token_ids[:7]
        found = engine.tokens([ask(p, **options) for p in PROMPTS])
    assert drafts == logits.index_fill(1, torch.tensor(MASK), -torch.inf).argmax(1).tolist()
    plain = forward(base.model, prompt + [MASK] * 7, grid(14, 1) | (torch.arange(14) > 5)[:, None])
    assert drafts != plain.logits[0, 7:].argmax(1).tolist()
    options = {"suppress_tokens": [MASK], "eos_token_id": None}
    check_all([decode_causal(base.model, p, 30, **options) for p in PROMPTS], found)


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    own = adapt(checkpoints.sdar(folder / "base"), folder / "a")
    with LLM(folder / "base", max_total_tokens=1024, **modules(a=own)) as llm:
        yield llm, own.folder


def made(make=checkpoints.sdar, shape=None, **config):
    return lambda folder: adapt(make(folder / "base", **shape or {}), folder, **config)


def changed(tensors=None, **config):
    return lambda folder: edit(folder, tensors, **config)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (made(shape={"hidden_size": 32}), r"has model.layers.0.* as \[32, 96\].* another model"),
        (made(families.llada), "no linear layer 'model.transformer.* another model"),
        (made(r=9), "rank is 9, and the setting max_lora_rank is 8"),
        (made(use_dora=True), "use_dora.* merge it"),
        (made(lora_bias=True), "lora_bias"),
        (made(target_modules=["embed_tokens"]), "lora_embedding_A"),
        (changed(peft_type="IA3"), "peft_type"),
        (changed(init_lora_weights="pissa"), "init_lora_weights"),
        (changed(lora_alpha="high"), "lora_alpha .* write a number"),
        (changed(lambda t: t.pop(f"{Q}.lora_B.weight")), "q_proj.lora_B is missing"),
        (changed(lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8)})), "q_proj.lora_A is"),
        (changed(lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan)), "q_proj hold NaN"),
        (changed(lambda t: t.update(spare=torch.ones(1))), "spare"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"cut"), WEIGHTS),
        (lambda folder: (folder / WEIGHTS).unlink(), "only safetensors"),
        (shutil.rmtree, "bad"),
    ],
)
def test_a_bad_adapter_is_refused_by_name_and_the_old_one_stays(serving, tmp_path, spoil, named):
    llm, good = serving
    (before,) = llm.generate(PROMPTS[:1], lora_name="a", max_tokens=8)
    spoil(shutil.copytree(good, tmp_path / "bad"))
    with pytest.raises(InvalidRequest, match=named):
        llm.load_lora("a", tmp_path / "bad")
    assert llm.generate(PROMPTS[:1], lora_name="a", max_tokens=8)[0].token_ids == before.token_ids


def test_a_request_keeps_its_adapter_when_that_is_unloaded(serving):
    llm, folder = serving
    options = {"max_tokens": 200, "ignore_eos": True}
    llm.load_lora("b", folder)
    chunks = llm.stream(PROMPTS[0], lora_name="b", **options)
    tokens = list(next(chunks).token_ids)
    llm.unload_lora("b")
    tokens += [token for chunk in chunks for token in chunk.token_ids]
    assert tokens == llm.generate(PROMPTS[:1], lora_name="a", **options)[0].token_ids
    for call in (lambda: llm.generate("x", lora_name="b"), lambda: llm.unload_lora("b")):
        with pytest.raises(InvalidRequest, match=r"lora_name is .b.: this server has \[.a.\]"):
            call()
    assert llm.embed(["one"], lora_name="a") != llm.embed(["one"])


def test_settings_that_cannot_hold(serving, tmp_path):
    folder = serving[1]
    named = {"lora_modules": {"a": str(folder)}}
    moved = edit(shutil.copytree(folder, tmp_path / "a"), base_model_name_or_path="/no/such/base")
    for model, settings, cause in (
        (folder.with_name("base"), named | {"max_lora_rank": 4}, "max_lora_rank is 4"),
        (folder.with_name("base"), named | {"worker": "sglang"}, "needs the torch worker"),
        (folder, {"worker": "sglang"}, "need the torch worker"),
        (folder, named, "it is the model"),
        (moved, {}, "/no/such/base.* If its base has moved"),
    ):
        with pytest.raises(StartupError, match=cause):
            LLM(model, **settings)
    with LLM() as llm, pytest.raises(InvalidRequest, match="no room for adapters"):
        llm.load_lora("a", folder)
