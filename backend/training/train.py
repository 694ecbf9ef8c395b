"""Trains the bundled block-diffusion model and saves it in SDAR's format.

Run from backend/:  python -m training.train dllm_backend/bundled
"""

import argparse
import json
import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from training.tasks import WORDS, draw_example

BLOCK = 8
SPECIAL_TOKENS = ["<|end|>", "<|mask|>", "<|system|>", "<|user|>", "<|assistant|>"]
END, MASK, SYSTEM, USER, ASSISTANT = range(len(SPECIAL_TOKENS))
NO_LOSS = -100
FAR = 4000  # past any sample's end
# It lists no tools, since a toy could not read their descriptions.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ raise_exception('roles are system, user, assistant and tool') }}{% endif %}"
    "{% if message.role == 'tool' %}<|user|><tool_response>{{ message.content }}</tool_response>"
    "{% else %}<|{{ message.role }}|>{{ message.content }}{% endif %}"
    "{% for call in message.tool_calls %}{{ '\\n' if not loop.first }}"
    "<tool_call>{{ '\\n' ~ call.function | tojson ~ '\\n' }}</tool_call>{% endfor %}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SHAPE: dict[str, Any] = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def build_tokenizer(more: Sequence[str] = ()) -> Tokenizer:
    """A token for each byte, so that any text tokenizes, and one for each word of the tasks."""
    spaced = [f"Ġ{word}" for word in [*WORDS, *string.ascii_lowercase]]
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS, *spaced, *more]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


@dataclass
class Sample:
    """A clean conversation, then a noised copy of each block that holds part of an answer."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    noised: list[bool] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)

    def add(self, token: int, position: int, *, noised: bool, target: int = NO_LOSS) -> None:
        self.tokens.append(token)
        self.positions.append(position)
        self.noised.append(noised)
        self.targets.append(target)


def draw_sample(rng: random.Random, tokenizer: Tokenizer, turns: int) -> Sample:
    clean: list[int] = []
    if rng.random() < 0.15:
        words = ["".join(rng.choices(string.ascii_letters, k=rng.randint(1, 7))) for _ in range(6)]
        clean += [SYSTEM, *tokenizer.encode(" ".join(words[: rng.randint(1, 6)]) + ".").ids]
    answers = []
    for _ in range(turns):
        prompt, answer = draw_example(rng, held_out=False)
        clean += [USER, *tokenizer.encode(prompt).ids, ASSISTANT]
        start = len(clean)
        clean += [*tokenizer.encode(answer).ids, END]
        answers.append((start, len(clean)))
    return with_noise(rng, clean, answers)


def with_noise(rng: random.Random, clean: list[int], answers: list[tuple[int, int]]) -> Sample:
    """`answers` has the start and the end of each."""
    sample = Sample()
    for position in range((len(clean) - 1) // BLOCK * BLOCK):
        sample.add(clean[position], position, noised=False)
    last_block = -1
    for start, end in answers:
        for block in range(max(start // BLOCK, last_block + 1), (end - 1) // BLOCK + 1):
            last_block = block
            slots = range(block * BLOCK, (block + 1) * BLOCK)
            free = [position for position in slots if position >= start]
            count = len(free) if rng.random() < 0.4 else rng.randint(1, len(free))
            masked = rng.sample(free, count)
            for position in slots:
                token = clean[position] if position < end else END
                if position in masked:
                    sample.add(MASK, position, noised=True, target=token)
                else:
                    sample.add(token, position, noised=True)
    return sample


def batch_loss(model: Qwen3ForCausalLM, samples: list[Sample], width: int) -> torch.Tensor:
    length = max(len(sample.tokens) for sample in samples)

    def padded(name: str, fill: int) -> torch.Tensor:
        rows = [getattr(sample, name) for sample in samples]
        return torch.tensor([row + [fill] * (length - len(row)) for row in rows])

    # Padding counts as a noised block far to the right, so nothing else sees it.
    positions, noised = padded("positions", FAR), padded("noised", True)
    block = positions // width
    earlier_clean = (block[:, None, :] < block[:, :, None]) & ~noised[:, None, :]
    own = (block[:, None, :] == block[:, :, None]) & (noised[:, None, :] == noised[:, :, None])
    logits = model(
        input_ids=padded("tokens", END),
        position_ids=positions,
        attention_mask=(earlier_clean | own)[:, None],
        use_cache=False,
    ).logits
    return F.cross_entropy(logits.flatten(0, 1), padded("targets", NO_LOSS).flatten())


def draw_batches(rng: random.Random, tokenizer: Tokenizer) -> list[list[Sample]]:
    """Batches of similar length waste few rows on padding."""
    batches = []
    for turns in (1, 1, 1, 2, 3, 4):
        samples = [draw_sample(rng, tokenizer, turns) for _ in range(192 // turns)]
        samples.sort(key=lambda sample: len(sample.tokens))
        size = len(samples) // 3
        batches += [samples[i : i + size] for i in range(0, len(samples), size)]
    rng.shuffle(batches)
    return batches


def new_model(tokenizer: Tokenizer, seed: int) -> Qwen3ForCausalLM:
    torch.manual_seed(seed)
    return Qwen3ForCausalLM(Qwen3Config(vocab_size=tokenizer.get_vocab_size(), **SHAPE))


def train(
    model: Qwen3ForCausalLM, draw: Callable[[], list[list[Sample]]], steps: int, width: int = BLOCK
) -> None:
    torch.set_flush_denormal(True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    batches: list[list[Sample]] = []
    for step in range(steps):
        batches = batches or draw()
        loss = batch_loss(model, batches.pop(), width)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.4f}", flush=True)


def save(model: Qwen3ForCausalLM, tokenizer: Tokenizer, template: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=SPECIAL_TOKENS[END],
        mask_token=SPECIAL_TOKENS[MASK],
        chat_template=template,
    ).save_pretrained(folder)
    # The class name that transformers 5 writes is unknown to transformers 4.
    settings = folder / "tokenizer_config.json"
    text = settings.read_text("utf-8").replace("TokenizersBackend", "PreTrainedTokenizerFast")
    settings.write_text(text, "utf-8")
    config = {
        "architectures": ["SDARForCausalLM"],
        "model_type": "sdar",
        "vocab_size": tokenizer.get_vocab_size(),
        **SHAPE,
        "hidden_act": "silu",
        "attention_bias": False,
        "torch_dtype": "bfloat16",
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "eos_token_id": END,
    }
    for name, content in (("config", config), ("generation_config", {"eos_token_id": [END]})):
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer, rng = build_tokenizer(), random.Random(args.seed)
    model = new_model(tokenizer, args.seed)
    train(model, lambda: draw_batches(rng, tokenizer), args.steps)
    save(model, tokenizer, CHAT_TEMPLATE, args.folder)


if __name__ == "__main__":
    main()
