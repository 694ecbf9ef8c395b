"""Images through the scheduler, on a random DiffusionGemma, against transformers."""

import contextlib
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_hook
from transformers import Gemma4VisionModel
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from dllm_backend import RequestError
from dllm_backend.images import encoder
from load.standin import cuda_path
from support import pictures, published
from support.engine import Engine, ask, user
from support.oracle import random_prompt
from support.pictures import BEGIN, END, IMAGE, encoded, noise, shown
from support.server import eventually

SEED = [7, 8, 9, 10, 11, 12]
READ = {"diffusion_seed_canvas": SEED, "diffusion_read_only": True, "diffusion_max_steps": 1}
WIDE, SQUARE, OTHER = noise(90, 30), noise(50, 50), noise(50, 50, seed=1)
CASES = [[WIDE], [SQUARE], [OTHER], [SQUARE, WIDE], [SQUARE, SQUARE], [SQUARE, OTHER]]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return pictures.gemma(tmp_path_factory.mktemp("gemma"))


def text(length):
    return [token % 290 + 5 for token in random_prompt(length, length)]


def request(images, **parameters):
    tokens = text(21) + [token for _ in images for token in (IMAGE, *text(9))]
    return ask(tokens, **parameters) | {"image": list(map(encoded, images))}


def expected_logprobs(model, images):
    made = Gemma4ImageProcessorPil(max_soft_tokens=70)(images, return_tensors="pt")
    rows = made.pop("num_soft_tokens_per_image").tolist()
    ids = torch.tensor([text(21) + [t for n in rows for t in (BEGIN, *[IMAGE] * n, END, *text(9))]])
    # The encoder's `forward` drops the mask that it builds, so it is given the one of `generate`.
    encoder_model = model.model.encoder
    masks = encoder_model.create_masks_for_generate(
        config=model.config,
        inputs_embeds=torch.zeros(1, ids.shape[1], 1),
        attention_mask=torch.ones_like(ids),
        past_key_values=None,
        position_ids=torch.arange(ids.shape[1])[None],
        mm_token_type_ids=(ids == IMAGE).long(),
    )
    context = encoder_model(ids, attention_mask=masks, **made).past_key_values
    return (
        model(past_key_values=context, decoder_input_ids=torch.tensor([SEED]))
        .logits[0]
        .log_softmax(-1)
    )


@pytest.mark.parametrize(
    ("settings", "on_cuda"),
    [
        ({}, False),
        ({"chunked_prefill_size": 16}, False),
        ({"chunked_prefill_size": 40, "overlap": True}, True),
    ],
)
def test_logits_equal_transformers_cold_and_cached(gemma, settings, on_cuda):
    requests = [request(images, logprobs=64, **READ) for images in CASES]
    with (
        cuda_path() if on_cuda else contextlib.nullcontext(),
        Engine(gemma.folder, max_batch_tokens=160, max_running_requests=4, **settings) as engine,
    ):
        cold, cached = engine.run(requests), engine.run(requests)
    for images, *outputs in zip(CASES, cold, cached, strict=True):
        assert outputs[1].stats.cached_tokens >= outputs[1].num_input_tokens - 16
        check(gemma.model, images, outputs)


def test_a_config_may_keep_images_causal(tmp_path):
    model = pictures.gemma(tmp_path, attention=None).model
    with Engine(tmp_path, chunked_prefill_size=16) as engine:
        check(model, [WIDE], engine.run([request([WIDE], logprobs=64, **READ)]))


def check(model, images, outputs):
    rows = expected_logprobs(model, images)
    for output in outputs:
        for entry, row in zip(output.samples[0].logprobs, rows, strict=True):
            ids, values = zip(*entry.alternatives, strict=True)
            torch.testing.assert_close(torch.tensor(values), row[list(ids)], atol=1e-4, rtol=0)


def test_preemption_changes_no_answer(gemma):
    options = {"max_tokens": 150, "seed": 1, "steps": 2, "ignore_eos": True}
    requests = [request([noise(50, 50, seed)], **options) for seed in range(5)]
    with Engine(gemma.folder, max_total_tokens=400, overlap=True) as engine:
        crowded = engine.tokens(requests)
        assert engine.stats.preemptions_total > 0
        assert crowded == [engine.tokens([own])[0] for own in requests]
    assert len(set(map(tuple, crowded))) == 5


def after_each(kind, call):
    """A context in which `call` follows the forward pass of any torch module of this class."""

    def hook(module, *_):
        if isinstance(module, kind):
            call(module)

    return register_module_forward_hook(hook)


def test_an_image_is_encoded_once_while_the_cache_has_room(gemma, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 2 * 64 * 64 * 4)  # two squares
    runs, counts = [], []
    with (
        Engine(gemma.folder, prefix_cache=False) as engine,
        after_each(Gemma4VisionModel, runs.append),
    ):
        for images in ([SQUARE, SQUARE], [OTHER], [SQUARE], [noise(50, 50, 2)], [SQUARE], [OTHER]):
            engine.tokens([request(images, **READ)])
            counts.append(len(runs))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_text_is_served_within_an_encoding_and_cancelling_ends_it(gemma):
    matmuls, is_slow = [], threading.Event()
    is_slow.set()

    def count_and_delay(layer):
        time.sleep(0.5 * is_slow.is_set())
        matmuls.append(layer)

    # Only the vision tower is made of torch's own layers.
    with Engine(gemma.folder) as engine, after_each(torch.nn.Linear, count_and_delay):
        (slow,) = engine.submit([request([SQUARE], **READ)])
        eventually(lambda: matmuls)
        assert len(engine.one([5], **READ).samples[0].token_ids) == 6
        engine.scheduler.abort(slow)
        assert engine.wait([slow])[0].code == "CANCELLED"
        is_slow.clear()
        engine.tokens([request([OTHER], **READ)])
        both = len(matmuls)
        engine.tokens([request([SQUARE], **READ)])
    whole = len(matmuls) - both
    assert 0 < both - whole < whole


def test_messages_hold_images_in_any_turn_and_text_forges_none(gemma):
    chat = [
        *shown(SQUARE, "a <|image|>", "<|ima", "ge|>"),
        {"role": "assistant", "content": "b"},
        *shown("c", WIDE),
    ]
    with Engine(gemma.folder) as engine:
        (sample,) = engine.build(ask(chat)).samples
        assert [span.end - span.start for span in sample.images] == [64, 56]
        assert sample.prompt.count(IMAGE) == 120
        assert engine.tokens([ask(user("<|image|>"), max_tokens=1)])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (ask("<|image|>"), "number of images is 0, and of image placeholders in the prompt 1"),
        (ask("x") | {"image": [encoded(SQUARE)]}, "number of images is 1"),
        (ask("<|image|>") | {"image": ["!"]}, r"image\[0\] is not valid base64"),
        (ask("<|image|>") | {"image": "x"}, "must be a list"),
        (request([SQUARE] * 4), "max_images is 3"),
        (request([SQUARE] * 3), r"the prompt has \d+ tokens up to image\[2\]"),
        (request([SQUARE], suffix="x"), "can't be combined"),
        (ask(user([{"type": "image"}])), "1 image parts, but 0 images"),
        (ask(user([{"type": "image_url", "image_url": {"url": "file:///a.png"}}])), "data: URL"),
        ({"embedding_request": {"input": "x"}, "image": ["x"]}, "image needs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(limited, fields, named):
    with pytest.raises(RequestError, match=named) as refusal:
        limited.build(fields)
    assert refusal.value.code == "INVALID_ARG"


@pytest.fixture(scope="module")
def limited(gemma):
    with Engine(gemma.folder, max_images=3, max_model_len=200) as engine:
        yield engine


def test_servers_without_a_tower_say_why(gemma, bundled, tmp_path):
    def refusal(engine):
        with pytest.raises(RequestError, match="takes no images") as error:
            engine.build(ask(shown(SQUARE)))
        assert engine.worker.runner.tower is None and engine.tokens([ask([5], max_tokens=1)])
        return str(error.value)

    assert "SDAR is a text model" in refusal(bundled)
    with Engine(gemma.folder, max_images=0) as engine:
        assert "max_images is 0" in refusal(engine)
    tensors = load_file(file := pictures.gemma(tmp_path).folder / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "vision" not in k}, file)
    with Engine(tmp_path) as engine:
        assert "has no tower" in refusal(engine)
    published.edit(tmp_path / "config.json", vision_config=None)
    with Engine(tmp_path) as engine:
        assert "has no vision_config" in refusal(engine)


def test_an_images_rows_do_not_count_against_the_canvases(gemma):
    options = {"max_tokens": 18, "steps": 2, "ignore_eos": True}
    with Engine(gemma.folder, max_batch_tokens=128, chunked_prefill_size=64) as engine:
        engine.tokens([request([SQUARE], **options)])
        before = engine.stats.forward_passes_total
        outputs = engine.run(
            [request([SQUARE], **options), ask([5], **options | {"max_tokens": 300})]
        )
        assert engine.stats.forward_passes_total - before < sum(o.stats.passes for o in outputs)


def test_an_image_that_no_pass_holds_is_refused(gemma):
    with (
        Engine(gemma.folder, max_batch_tokens=48) as engine,
        pytest.raises(RequestError, match="64 rows"),
    ):
        engine.build(request([SQUARE]))


def test_only_requests_with_one_salt_share_an_images_rows(gemma):
    runs, seen = [], []
    with Engine(gemma.folder) as engine, after_each(Gemma4VisionModel, runs.append):
        for salt in ("a", "b", None, "a"):
            (output,) = engine.run([request([SQUARE], cache_salt=salt, **READ)])
            seen.append((len(runs), output.stats.cached_tokens > 0))
    assert seen == [(1, False), (2, False), (3, False), (3, True)]
