"""What 16 questions about a 1,000-token input cost at the gateway, relative to one."""

import json
import random
import shutil
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import transformers
from safetensors.torch import load_file, save_file

from dllm_backend.settings import BUNDLED_MODEL
from load.bench.quality import SMOLLM
from load.bench.report import spread
from load.checkpoints import BENCH, write
from load.server import COMMAND, free_ports, running, serve

INPUT_TOKENS, QUESTIONS = 1000, 16
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]  # a token each


def measure(repeats: int) -> dict[str, str]:
    ratios, rng = defaultdict(list), random.Random(0)
    with tempfile.TemporaryDirectory() as root:
        folders = {
            "blocks of 4": write(BENCH, Path(root, "4")),
            "blocks of 32": write(replace(BENCH, block=32), Path(root, "32")),
            "DiffusionGemma": _write_gemma(Path(root, "gemma")),
            "Nemotron Decision": _as_decision_model(write(BENCH, Path(root, "decision"))),
        }
        for name, folder in folders.items():
            (port,) = free_ports(1)
            with (
                serve("--model", folder) as server,
                running(
                    [COMMAND, "gateway", "--url", server.grpc, "--port", port],
                    f"http://127.0.0.1:{port}/health",
                ),
            ):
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
    httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status()
    return time.perf_counter() - started


def _write_gemma(folder: Path) -> Path:
    """Small, but with the real canvas and window, and about the real head's share of the work."""
    text = {"vocab_size": 8192, "hidden_size": 768, "num_hidden_layers": 6, "sliding_window": 1024}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    text |= {"head_dim": 128, "global_head_dim": 256, "intermediate_size": 576}
    text |= {"num_experts": 16, "top_k_experts": 4, "moe_intermediate_size": 192}
    vision = {"hidden_size": 96, "intermediate_size": 96, "num_hidden_layers": 1}
    config: Any = transformers.DiffusionGemmaConfig
    model: Any = transformers.DiffusionGemmaForBlockDiffusion
    model(config(text_config=text, vision_config=vision)).bfloat16().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(BUNDLED_MODEL / name, folder)
    return folder


def _as_decision_model(folder: Path) -> Path:
    tensors = {
        name.replace("model.", "encoder.").replace("lm_head", "diffusion_head"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if not name.endswith(("q_norm.weight", "k_norm.weight"))
    }
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    # The bundled vocabulary would spell its JSON letter by letter.
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.save_pretrained(folder)
    config |= {"architectures": ["NemotronForDecision"], "state_end_token_id": 2}
    config["decision_attention_layout"] = "state_sees_no_questions"
    rules = {"labels": dict.fromkeys(("noul", "choice", "score"), ("A", "B")), "max_questions": 64}
    rules |= {"max_input_tokens": 4096, "max_candidates_per_read": 2}
    for name, content in {"config.json": config, "decision.json": rules}.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    template = "{{ decision_content }}" + tokenizer.decode(BENCH.mask)
    (folder / "decision_template.jinja").write_text(template, "utf-8")
    return folder
