"""Images through the real server: SmolVLM's real weights, and a random DiffusionGemma."""

import anthropic
import openai
import pytest
import torch
import transformers
from torch.utils.mkldnn import to_mkldnn

from dllm_backend.models.checkpoint import Checkpoint
from dllm_backend.models.families.smolvlm import SmolVlmImages
from dllm_client import Client, InvalidRequest
from support import pictures
from support.engine import user
from support.pictures import SMOLVLM, encoded, noise, saved, shown, strip, url
from support.server import Server, run_cli

QUESTION = "What color is the circle?"


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")


@pytest.mark.parametrize("size", [(640, 480), (1, 1), (3, 3), (2049, 513), (7, 3000), (1025, 4100)])
def test_smolvlms_tokens_and_pixels_are_transformers(processor, size):
    checkpoint, picture = Checkpoint.open(SMOLVLM), noise(*size)
    ours = SmolVlmImages(
        checkpoint.folder, checkpoint.read_json("config.json"), processor.tokenizer.encode
    )
    theirs = processor(text="<image>", images=[picture], return_tensors="np")
    assert ours.tokens(*size) == theirs["input_ids"][0].tolist()
    tiles = zip(ours.preprocess(picture), theirs["pixel_values"][0], strict=True)
    assert all((piece["tile"][0] == tile).all() for piece, tile in tiles)


def test_smolvlm_sees_what_the_openai_sdk_sends(processor):
    with (
        Server("--model", SMOLVLM, "--max-total-tokens=4096", openai=True) as server,
        openai.OpenAI(base_url=server.openai, api_key="none") as api,
    ):
        red, blue, again = (
            api.chat.completions.create(
                model="dllm", messages=shown(strip(color), text), max_tokens=12
            )
            for color, text in (("red", QUESTION), ("blue", QUESTION), ("red", "Describe it."))
        )
    assert "red" in red.choices[0].message.content.lower()
    assert "blue" in blue.choices[0].message.content.lower()
    assert blue.usage.prompt_tokens_details.cached_tokens == 0
    assert again.usage.prompt_tokens_details.cached_tokens >= 320

    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    to_mkldnn(model.model.vision_model.encoder)  # torch's usual matmul is slow on a Zen 5
    chat = user([{"type": "image"}, {"type": "text", "text": "Describe it."}])
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[strip("red")], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    assert again.usage.prompt_tokens == inputs["input_ids"].shape[1]
    answer = processor.decode(tokens[again.usage.prompt_tokens :], skip_special_tokens=True)
    assert again.choices[0].message.content == answer


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = pictures.gemma(tmp_path_factory.mktemp("gemma")).folder
    with Server("--model", folder, openai=True) as server:
        yield server


def test_every_way_in_gives_the_same_answer(gemma, tmp_path):
    picture, options = noise(60, 40), {"seed": 1, "steps": 2}
    (file := tmp_path / "a.png").write_bytes(saved(picture))
    raw = "<|turn>user\n<|image|>hi<turn|>\n<|turn>model"
    texts = []
    for address in (gemma.grpc, gemma.http):
        with Client(address) as client:
            texts.append(client.generate(user("hi"), images=[file], max_tokens=12, **options).text)
            texts.append(
                client.generate(raw, images=[saved(picture)], max_tokens=12, **options).text
            )
            other = client.generate(
                raw, images=[saved(noise(60, 40, 1))], max_tokens=12, **options
            ).text
    body = {"text_input": raw, "image": [encoded(picture)], "exclude_input_in_output": True}
    texts.append(
        gemma.post(model="dllm_sync", **body, max_tokens=12, **options).json()["text_output"]
    )
    flags = "--image", file, "--max-tokens=12", "--seed=1", "-p", "steps=2"
    texts.append(run_cli("generate", "hi", "--url", gemma.grpc, *flags).stdout.removesuffix("\n"))

    api, common = (
        openai.OpenAI(base_url=gemma.openai, api_key="none"),
        {"model": "dllm", "extra_body": options},
    )
    chat = api.chat.completions.create(messages=shown(picture, "hi"), max_tokens=12, **common)
    parts = [
        {"type": "input_image", "image_url": url(picture)},
        {"type": "input_text", "text": "hi"},
    ]
    response = api.responses.create(input=user(parts), max_output_tokens=12, **common)
    source = {"type": "base64", "media_type": "image/png", "data": encoded(picture)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "hi"}]
    claude = anthropic.Anthropic(base_url=gemma.openai.removesuffix("/v1"), api_key="none")
    message = claude.messages.create(messages=user(blocks), max_tokens=12, **common)
    texts += chat.choices[0].message.content, response.output_text, message.content[0].text
    assert texts == [texts[0]] * 9 and other != texts[0]

    question = {"type": "predicate", "instructions": "Is it?"}
    decision = api.decisions.create(model="dllm", input=user(parts), questions=[question])
    assert decision.usage.input_tokens > chat.usage.prompt_tokens


def test_a_phones_photo_fits_but_as_much_text_does_not(gemma):
    photo = saved(noise(4032, 3024), "JPEG", quality=96)
    assert len(photo) > 15_000_000
    options = {"max_tokens": 1, "steps": 1}
    api = openai.OpenAI(base_url=gemma.openai, api_key="none")
    chat = api.chat.completions.create(model="dllm", messages=shown(photo), extra_body=options)
    assert chat.usage.prompt_tokens > 60
    with pytest.raises(openai.BadRequestError, match="the text of messages has"):
        api.chat.completions.create(model="dllm", messages=user(url(photo)))
    with Client(gemma.http) as client:
        assert client.generate("<|image|>", images=[photo], **options).num_input_tokens > 60
        with pytest.raises(InvalidRequest, match="truncated"):
            client.generate("<|image|>", images=[photo[:100_000]])


def test_the_gateway_opens_no_file(gemma, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(noise(8, 8)))
    api = openai.OpenAI(base_url=gemma.openai, api_key="none")
    with pytest.raises(openai.BadRequestError, match="unknown parameter 'images'"):
        api.chat.completions.create(
            model="dllm", messages=user("hi"), extra_body={"images": [str(file)]}
        )
