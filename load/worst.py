"""The worst requests that we know: at a limit, or past it. Benchmarks and tests both send them."""

import base64
import io
import json
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any

from PIL import Image

from load.checkpoints import Shape, write
from training.train import build_tokenizer

Body = dict[str, Any]
# A real vocabulary's size on a tiny network, so that a pass is quick and any stall shows.
SHAPE = Shape(2, 64, 2, 2, 32, 128, 151936)
CONTEXT = 32768
MEGABYTE = 10**6
TRITON, CHAT, COMPLETIONS = "generate", "chat/completions", "completions"


@dataclass(frozen=True)
class Worst:
    name: str
    make: Callable[[int], Body]  # from a size
    size: int
    refusal: str | None = None  # part of its message
    route: str = TRITON

    def url(self, triton: str, gateway: str, body: Body) -> str:
        if self.route != TRITON:
            return f"{gateway}/{self.route}"
        return f"{triton}/v2/models/dllm/generate{'_stream' * body.get('stream', False)}"


def write_model(folder: Path) -> Path:
    write(SHAPE, folder)
    letters = product(string.ascii_lowercase, repeat=4)
    count = SHAPE.vocab - build_tokenizer().get_vocab_size()
    words = ["Ġq" + "".join(word) for word in islice(letters, count)]
    build_tokenizer(words).save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


def asking(prompt: str = "x", **parameters: Any) -> Body:
    parameters = {"max_tokens": 4, "threshold": 0} | parameters
    return {"text_input": prompt, "sampling_parameters": json.dumps(parameters)}


def chatting(content: Any, turns: int = 1, **parameters: Any) -> Body:
    return {
        "messages": json.dumps([{"role": "user", "content": content}] * turns),
        "sampling_parameters": json.dumps({"max_tokens": 1} | parameters),
    }


def _letters(count: int) -> str:
    """Each count gets different letters, so that no size finds another's in the prefix cache."""
    return "".join(random.Random(count).choices("xzjq", k=count))


def _with_logprobs(tokens: int, samples: int, *, stream: bool) -> Body:
    body = asking(n=samples, logprobs=256, max_tokens=tokens, ignore_eos=True, temperature=1)
    return body | {"return_logprobs": True, "stream": stream}


def _object_of(count: int, member: Callable[[int], Body]) -> Body:
    members = {f"f{index}": member(index) for index in range(count)}
    return {"type": "object", "properties": members, "required": list(members)}


def _pattern(index: int) -> Body:
    return {"type": "string", "pattern": f"^[a-z]{{{index % 40}}}x$"}


def _tools(count: int) -> Body:
    schema = _object_of(8, lambda _: {"type": "integer"})
    tools = [
        {"type": "function", "function": {"name": f"t{i}", "parameters": schema}}
        for i in range(count)
    ]
    return chatting("x", tool_choice="required") | {"tools": json.dumps(tools)}


def _choices(count: int) -> Body:
    rng = random.Random(0)
    return asking(choice=["".join(rng.choices("abcdefgh", k=1024)) for _ in range(count)])


def _embedding(count: int) -> Body:
    return {"embedding_request": json.dumps({"input": [f"text {i} " * 4 for i in range(count)]})}


def _image_part(megapixels: int, shade: int = 0) -> Body:
    Image.new("L", (8000, 125 * megapixels), shade).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _lists_posing_as_images(size: int) -> list[Any]:
    return [{"role": "user", "content": ";base64,", "more": [[]] * (size // 4)}]


TOO_LONG = "the prompt has more than"
TEXT = [
    Worst(
        "n 128, logprobs 256, 32 tokens, in one response",
        lambda n: _with_logprobs(n, 128, stream=False),
        32,
        "logprobs times n times max_tokens",
    ),
    Worst(
        "a million pinned slots",
        lambda n: asking(diffusion_pinned=[-1] * n),
        10**6,
        "diffusion_pinned has 1000000 items",
    ),
    Worst(
        "a logit_bias of 300,000 tokens",
        lambda n: asking(logit_bias=dict.fromkeys(range(n), "")),
        300_000,
        "more than 131072 keys",
    ),
    Worst(
        "a logit_bias of 130,000 tokens",
        lambda n: asking(logit_bias=dict.fromkeys(range(n), "")),
        130_000,
        "at most 1024 entries",
    ),
    Worst("a prompt of 4 MB", lambda n: asking("x y " * (n // 4)), 4 * MEGABYTE, TOO_LONG),
    Worst("a message of 4 MB", lambda n: chatting("x y " * (n // 4)), 4 * MEGABYTE, TOO_LONG),
    Worst("4 MB of markers", lambda n: chatting("<|end|>" * (n // 7)), 4 * MEGABYTE, TOO_LONG),
    Worst(
        "a template of 4 MB",
        lambda n: asking(template="x y " * (n // 4) + "{{1}}"),
        4 * MEGABYTE,
        "template has more than",
    ),
    Worst(
        "a suffix of 4 MB",
        lambda n: asking(suffix="x y " * (n // 4)),
        4 * MEGABYTE,
        "suffix has more than",
    ),
    Worst(
        "4 MB of empty lists",
        lambda n: asking(chat_template_kwargs={"x": [[]] * (n // 4)}),
        4 * MEGABYTE,
        "lists and objects",
    ),
    Worst(
        "20 MB of lists that pose as images",
        lambda n: {"messages": json.dumps(_lists_posing_as_images(n))},
        20 * MEGABYTE,
        "too much beside its images",
    ),
    Worst("a first grammar", lambda n: asking(regex=f"[a-z]{{{n}}}"), 10),
    Worst(
        "a schema of 250,000 characters",
        lambda n: asking(json_schema=_object_of(n, _pattern)),
        3800,
    ),
    Worst("1,024 long choices", _choices, 1024),
    Worst("512 tools, one required", _tools, 512),
    Worst("max logprobs, streamed", lambda n: _with_logprobs(32, n, stream=True), 128),
    Worst("max logprobs, at once", lambda n: _with_logprobs(n, 1, stream=False), 4000),
    Worst(
        "a prompt scored with max logprobs",
        lambda n: asking(_letters(n), prompt_logprobs=256) | {"return_prompt_logprobs": True},
        4096,
    ),
    Worst("128 samples with a grammar", lambda n: asking(n=n, regex="[a-z ]+", max_tokens=8), 128),
    Worst(
        "128 samples with 16 drafts and penalties",
        lambda n: asking(
            str(n) + _letters(4000), n=n, draft_states=16, threshold=1, repetition_penalty=2
        ),
        128,
    ),
    Worst(
        "max stop strings",
        lambda n: (
            asking(
                stop=[f"{i}" + "<|end|>" * 140 for i in range(64)],
                n=n,
                max_tokens=64,
                ignore_eos=True,
            )
            | {"stream": True}
        ),
        128,
    ),
    Worst("a prompt of 30,000 tokens", lambda n: asking(_letters(n)), 30_000),
    Worst("2,048 texts to embed", _embedding, 2048),
    Worst("4,096 messages", lambda n: chatting("x", n), 4096),
]
GATEWAY = [
    Worst(
        "gateway: 20 MB of lists that pose as images",
        lambda n: {"messages": _lists_posing_as_images(n)},
        20 * MEGABYTE,
        "too much beside its images",
        CHAT,
    ),
    Worst(
        "gateway: a million messages that are none",
        lambda n: {"messages": [0] * n},
        10**6,
        "messages[0]",
        CHAT,
    ),
    Worst(
        "gateway: max logprobs",
        lambda n: (
            {"messages": [{"role": "user", "content": "x"}], "logprobs": True}
            | {"top_logprobs": 256, "n": n, "max_tokens": 32, "ignore_eos": True, "threshold": 0}
        ),
        128,
        route=CHAT,
    ),
    Worst(
        "gateway: a prompt scored with max logprobs",
        lambda n: {"prompt": _letters(n), "echo": True, "logprobs": 256, "max_tokens": 0},
        4000,
        route=COMPLETIONS,
    ),
    Worst(
        "gateway: 128 prompts",
        lambda n: {"prompt": ["x"] * n, "max_tokens": 8, "threshold": 0},
        128,
        route=COMPLETIONS,
    ),
]
IMAGES = [
    Worst("an image of 70 million pixels", lambda n: chatting([_image_part(n)]), 70, "pixels"),
    Worst("an image of 67 million pixels", lambda n: chatting([_image_part(n)]), 67),
]
