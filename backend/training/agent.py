"""Teaches a copy of the bundled model to think, and to call the tools `add` and `multiply`.

Run from backend/:  python -m training.agent dllm_backend/bundled_agent
"""

import argparse
import json
import random
from pathlib import Path

from safetensors.torch import load_file
from tokenizers import Tokenizer

from dllm_backend.settings import BUNDLED_MODEL
from training import train
from training.tasks import number_words

MARKERS = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
PIECES = ["add", "multiply", "Ġmultiply", "Ġthen", "Ġby", "Ġand", "use", "Ġadd"]
PIECES += ["name", "arguments", '{"', '":', 'Ġ"', '",', 'Ġ{"', "}}"]
TEMPLATE = train.CHAT_TEMPLATE.replace(
    "<|assistant|>{% endif %}", "<|assistant|>{{ '<think>' if enable_thinking }}{% endif %}"
)
BATCH = 24


def call(name: str, a: int, b: int) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'a': a, 'b': b}})}\n</tool_call>"


def draw_turns(rng: random.Random) -> list[tuple[str, str, str]]:
    """For each turn: what the user or a tool said, a thought, and the answer."""
    a, b, c = (rng.randrange(10 ** rng.choice([1, 2, 2])) for _ in range(3))
    kind = rng.choice(["add", "multiply", "both", "both", "spell"])
    if kind == "spell":
        number = rng.randrange(10 ** rng.randint(1, 5))
        return [(f"spell {number}", "spell", " ".join(number_words(number)))]
    name, result = ("multiply", a * b) if kind == "multiply" else ("add", a + b)
    question = f"multiply {a} by {b}" if kind == "multiply" else f"add {a} and {b}"
    question += f" then multiply by {c}" * (kind == "both")
    turns = [(question, f"use {name}", call(name, a, b))]
    if kind == "both":
        said = f"<tool_response>{result}</tool_response>"
        turns.append((said, "use multiply", call("multiply", result, c)))
        result *= c
    said = f"<tool_response>{result}</tool_response>"
    return [*turns, (said, "spell", " ".join(number_words(result)))]


def draw_sample(rng: random.Random, tokenizer: Tokenizer) -> train.Sample:
    """As the template writes it, which leaves out earlier thoughts. So a thought ends a sample."""
    clean: list[int] = []
    answers = []
    for said, thought, answer in draw_turns(rng):
        thinks = rng.random() < 0.2
        clean += tokenizer.encode(f"<|user|>{said}<|assistant|>" + "<think>" * thinks).ids
        start = len(clean)
        clean += [*tokenizer.encode(f"{thought}</think>" * thinks + answer).ids, train.END]
        answers.append((start, len(clean)))
        if thinks:
            break
    # A block is noised only for the first answer in it, so some samples start from a later one.
    return train.with_noise(rng, clean, answers[rng.randrange(len(answers)) :])


def draw_batches(rng: random.Random, tokenizer: Tokenizer) -> list[list[train.Sample]]:
    samples = [draw_sample(rng, tokenizer) for _ in range(4 * BATCH)]
    samples.sort(key=lambda sample: len(sample.tokens))
    return rng.sample([samples[i : i + BATCH] for i in range(0, len(samples), BATCH)], 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1600)
    args = parser.parse_args()
    tokenizer, rng = train.build_tokenizer(PIECES), random.Random(0)
    tokenizer.add_tokens(MARKERS)
    model = train.new_model(tokenizer, seed=0)
    for name, learnt in load_file(BUNDLED_MODEL / "model.safetensors").items():
        model.state_dict()[name][: len(learnt)] = learnt  # the new tokens come last
    train.train(model, lambda: draw_batches(rng, tokenizer), args.steps)
    train.save(model, tokenizer, TEMPLATE, args.folder)


if __name__ == "__main__":
    main()
