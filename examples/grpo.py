"""GRPO teaches the bundled model a new habit: of the letters that it sorts, it gives only three.

`LLM` makes rollouts, transformers replays them for a gradient, and the weights go back in place.
"""

import argparse
import importlib.resources
import random
import string
from difflib import SequenceMatcher
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from dllm_backend import LLM
from dllm_client import Sample

FOLDER = Path(str(importlib.resources.files("dllm_backend") / "bundled"))
BLOCK, MASK = 8, 1  # as in the bundled model's config
PROMPTS, GROUP, TEMPERATURE, CLIP = 8, 8, 2.5, 0.2
ROLLOUT = {
    "n": GROUP,
    "max_tokens": BLOCK,
    "temperature": TEMPERATURE,
    "algorithm": "fixed_steps",
    "steps": 2,
    "ranking": "random",  # so the order has no gradient of its own
    "logprobs": 0,
    "logprobs_mode": "processed_logprobs",
    "emit_full_blocks": True,  # slots after the end were context for those before it
}


def draw_task(rng: random.Random) -> tuple[str, str]:
    letters = rng.sample(string.ascii_lowercase, rng.randint(4, 6))
    return f"<|user|>sort {' '.join(letters)}<|assistant|>", " ".join(sorted(letters)[:3])


def reward(answer: str, wanted: str) -> float:
    return SequenceMatcher(None, answer.split(), wanted.split()).ratio()


def replay(model: Qwen3ForCausalLM, prompt: list[int], samples: list[Sample]) -> list[Tensor]:
    """Each sample's log-probabilities, with every token in the canvas that it was drawn in."""
    canvases: list[Tensor] = []
    revealed = []  # for each token of each sample, its canvas
    for sample in samples:
        entries = sample.logprobs
        moments = sorted({(entry.block, entry.step) for entry in entries})
        revealed.append([len(canvases) + moments.index((e.block, e.step)) for e in entries])
        for now in moments:
            known = [e.token_id if (e.block, e.step) < now else MASK for e in entries]
            canvases.append(torch.tensor(prompt + known))
    tokens = torch.nn.utils.rnn.pad_sequence(canvases, batch_first=True, padding_value=MASK)
    blocks = torch.arange(tokens.shape[1]) // BLOCK
    sees = (blocks <= blocks[:, None])[None, None]  # its own block, and those before
    logits = model(tokens, attention_mask=sees).logits[:, len(prompt) :]
    logprobs = (logits / TEMPERATURE).index_fill(2, torch.tensor(MASK), -torch.inf).log_softmax(2)
    pairs = zip(revealed, samples, strict=True)
    return [logprobs[rows, range(len(rows)), sample.token_ids] for rows, sample in pairs]


def loss(sample: Sample, logprobs: Tensor, advantage: Tensor) -> Tensor:
    ratio = (logprobs - torch.tensor([entry.logprob for entry in sample.logprobs])).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()


def train(llm: LLM, steps: int) -> list[float]:
    """Returns each step's mean reward."""
    rng, history = random.Random(0), []
    config = Qwen3Config.from_json_file(FOLDER / "config.json")
    model = Qwen3ForCausalLM.from_pretrained(FOLDER, config=config, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(FOLDER, config=config)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)
    for step in range(steps):
        texts, answers = zip(*(draw_task(rng) for _ in range(PROMPTS)), strict=True)
        prompts = [tokenizer.encode(text) for text in texts]
        seeded = [{"input_ids": prompt, "seed": rng.getrandbits(30)} for prompt in prompts]
        groups, means = llm.generate(seeded, **ROLLOUT), []
        for prompt, wanted, group in zip(prompts, answers, groups, strict=True):
            rewards = torch.tensor([reward(sample.text, wanted) for sample in group.samples])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            logprobs = replay(model, prompt, group.samples)
            torch.stack(list(map(loss, group.samples, logprobs, advantages))).sum().backward()
            means.append(float(rewards.mean()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(model.named_parameters())
        history.append(sum(means) / len(means))
        print(f"step {step + 1}: reward {history[-1]:.2f}", flush=True)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", type=Path, help="Draw the reward in this file.")
    args = parser.parse_args()
    question = {"prompt": "sort q c x a m"}
    with LLM() as llm:
        print("before:", llm.generate([question])[0].text)
        history = train(llm, args.steps)
        print("after:", llm.generate([question])[0].text)
    if args.plot:
        figure = Figure(figsize=(6, 3), layout="constrained")
        figure.add_subplot(xlabel="Update", ylabel="Mean reward of 64 rollouts").plot(history)
        figure.savefig(args.plot)


if __name__ == "__main__":
    main()
