"""Pictures that the tests draw, and a small DiffusionGemma that takes them."""

import base64
import io
import json

import numpy as np
from PIL import Image, ImageDraw

from support import families, published

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BEGIN, IMAGE, END = 303, 304, 305
TEMPLATE = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ '<|image|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}<turn|>\n{% endfor %}<|turn>model\n"
)


def gemma(folder, attention="vision"):
    checkpoint = families.diffusion_gemma(
        folder, positions=256, use_bidirectional_attention=attention
    )
    markers = ["<eos>", "<|turn>", "<turn|>", "<|image>", "<|image|>", "<image|>"]
    options = {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    published.write_tokenizer(folder, markers, eos_token="<eos>", **options)
    ids = {"boi_token_id": BEGIN, "image_token_id": IMAGE, "eoi_token_id": END}
    published.edit(folder / "config.json", **ids)
    checkpoint.model.config.update(ids)
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_soft_tokens": 70}))
    return checkpoint


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def strip(color):
    """A circle on white. At 4 to 1, SmolVLM needs the fewest tiles."""
    picture = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), color)
    return picture


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(picture):
    return base64.b64encode(picture if isinstance(picture, bytes) else saved(picture)).decode()


def url(picture):
    return f"data:image/png;base64,{encoded(picture)}"


def shown(*items):
    """A user's message of pictures and texts."""
    parts = [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image_url", "image_url": {"url": url(item)}}
        for item in items
    ]
    return [{"role": "user", "content": parts}]
