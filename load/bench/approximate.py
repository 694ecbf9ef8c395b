"""What the approximate caches save, and how often they change an answer."""

import random
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from dllm_backend import Settings
from dllm_backend.engine import loading
from dllm_backend.settings import BUNDLED_MODEL
from load.bench.local import Direct
from load.bench.quality import chat
from load.bench.report import spread
from load.bench.workload import Workload, figures
from load.checkpoints import BENCH, write
from training import train
from training.tasks import draw_example, unseen_examples

CACHES = ("none", "prefix", "dual")
FULL: dict[str, Any] = {"family": "a2d-mdlm", "max_total_tokens": 16384}  # Qwen3 that sees it all
SHAPE = replace(BENCH, layers=5, vocab=BENCH.vocab // 6)  # a sixth, or a run takes minutes
WORKLOAD = Workload("512 tokens in and 256 out", 1, 512, 256)
ANSWER = 24
TRAINING_STEPS = 1000


def measure(repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        speed = _speed(write(SHAPE, Path(folder, "random")), repeats)
        return {"times_as_fast": speed, "trained": _drift(_teach_full_attention(Path(folder)))}


def _speed(model: Path, repeats: int) -> dict[str, str]:
    systems = {c: Direct(model, approximate_cache=c, block_size=32, **FULL) for c in CACHES}
    ratios = defaultdict(list)
    for round_index in range(repeats):
        prompts = WORKLOAD.prompts(round_index, SHAPE.vocab)
        speeds = {
            cache: figures(system.run(prompts, WORKLOAD.answer))["tokens_per_s"]
            for cache, system in systems.items()
        }
        for cache, speed in speeds.items():
            ratios[cache].append(speed / speeds["none"])
    return {cache: spread(own) for cache, own in ratios.items()}


def _drift(model: Path) -> dict[str, dict[str, int]]:
    examples = unseen_examples(500)
    tokens = {}
    rows = {}
    requests = [chat(prompt, max_tokens=ANSWER) for prompt in examples]
    for cache in CACHES:
        loaded = loading.load(Settings(model=str(model), approximate_cache=cache, **FULL))
        samples = [output.samples[0] for output in loading.answer(*loaded, requests)]
        tokens[cache] = [sample.token_ids for sample in samples]
        rows[cache] = {
            "right": sum(map(str.__eq__, [s.text for s in samples], examples.values())),
            "differ": sum(map(list.__ne__, tokens[cache], tokens["none"])),
            "of": len(examples),
        }
    return rows


def _teach_full_attention(folder: Path) -> Path:
    """The bundled model, trained on until it denoises a whole answer that it sees all of."""
    tokenizer = train.build_tokenizer()
    rng = random.Random(0)

    def draw() -> train.Sample:
        question, answer = (tokenizer.encode(x).ids for x in draw_example(rng, held_out=False))
        prompt = [train.USER, *question, train.ASSISTANT]
        sample = train.Sample()
        share = rng.random()
        first_open = len(prompt) + rng.randrange(len(answer) + 1) // train.BLOCK * train.BLOCK
        for position, token in enumerate(prompt + (answer + [train.END] * ANSWER)[:ANSWER]):
            # As when it decodes, blocks before the canvas are whole and those after it are masks.
            is_later = position >= first_open + train.BLOCK
            if is_later or (position >= first_open and rng.random() < share):
                sample.add(train.MASK, position, noised=True, target=token)
            else:
                sample.add(token, position, noised=True)
        return sample

    model = train.new_model(tokenizer, 0)
    model.load_state_dict(load_file(BUNDLED_MODEL / "model.safetensors"))
    train.train(model, lambda: [[draw() for _ in range(32)]], TRAINING_STEPS, width=train.FAR)
    train.save(model, tokenizer, train.CHAT_TEMPLATE, folder)
    return folder
