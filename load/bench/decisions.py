"""What 16 questions about a 1,000-token input cost at the gateway, relative to one."""

import json
import random
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import httpx
from safetensors.torch import load_file, save_file

from load.bench.report import spread
from load.checkpoints import BENCH, write
from load.gpu import models
from load.server import free_ports, serve

INPUT_TOKENS, QUESTIONS = 1000, 16
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]  # a token each


def measure(repeats: int) -> dict[str, str]:
    ratios, rng = defaultdict(list), random.Random(0)
    gemma = models.MODELS["diffusion-gemma"].with_layers(2)
    with tempfile.TemporaryDirectory() as root, models.random_checkpoint(gemma, "cpu") as noisy:
        folders = {
            "blocks of 4": write(BENCH, Path(root, "4")),
            "blocks of 32": write(replace(BENCH, block=32), Path(root, "32")),
            "DiffusionGemma": noisy,
            "Nemotron Decision": _as_decision_model(write(BENCH, Path(root, "decision"))),
        }
        for name, folder in folders.items():
            (port,) = free_ports(1)
            with serve("--model", folder, f"--openai-port={port}", "--max-images=0"):
                _seconds(port, 2, rng)
                for _ in range(repeats):
                    ratios[name].append(_seconds(port, QUESTIONS, rng) / _seconds(port, 1, rng))
    return {name: spread(values) for name, values in ratios.items()}


def _seconds(port: int, count: int, rng: random.Random) -> float:
    """Each call has an input of its own, so none starts with a warm cache."""
    questions = [
        {"type": "predicate", "instructions": " ".join(rng.choices(WORDS, k=12))}
        for _ in range(count)
    ]
    body = {"input": " ".join(rng.choices(WORDS, k=INPUT_TOKENS)), "questions": questions}
    started = time.perf_counter()
    url = f"http://127.0.0.1:{port}/v1/decisions"
    reply = httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status()
    print(count, reply.json()["usage"], time.perf_counter() - started)
    return time.perf_counter() - started


def _as_decision_model(folder: Path) -> Path:
    tensors = {
        name.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if not name.endswith(("q_norm.weight", "k_norm.weight"))
    }
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    config |= {"architectures": ["NemotronForDecision"], "state_end_token_id": 2}
    config["decision_attention_layout"] = "state_sees_no_questions"
    rules = {"labels": dict.fromkeys(("noul", "choice", "score"), ("A", "B")), "max_questions": 64}
    rules |= {"max_input_tokens": 4096, "max_candidates_per_read": 2}
    for name, content in {"config.json": config, "decision.json": rules}.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    (folder / "decision_template.jinja").write_text("{{ decision_content }}<|mask|>", "utf-8")
    return folder
