"""Measurements that need a model whose confidence is real."""

import time
from typing import Any

from dllm_backend import Settings
from dllm_backend.engine import loading
from dllm_backend.request import Output
from training.tasks import unseen_examples

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SWEEPS: dict[str, tuple[str, list[float]]] = {
    "low_confidence": ("threshold", [0, 0.5, 0.95, 0.999, 0.9999, 1]),
    "joint_threshold": ("threshold", [0, 0.5, 0.95, 0.9999]),
    "entropy_bound": ("entropy_bound", [0, 0.001, 0.01, 0.1, 10]),
    "factor": ("factor", [0, 0.001, 0.1, 1]),
    "fixed_steps": ("steps", [1, 2, 4, 8]),
}


def chat(text: str, **parameters: object) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "sampling_parameters": parameters}


def tokens_per_pass(outputs: list[Output]) -> float:
    passes = sum(output.stats.passes for output in outputs if output.stats)
    return sum(len(output.samples[0].token_ids) for output in outputs) / passes


def tradeoff() -> list[dict[str, Any]]:
    """Measures accuracy against tokens per pass, on the bundled model."""
    examples = unseen_examples(500)
    loaded = loading.load(Settings())
    points = []
    for algorithm, (name, values) in SWEEPS.items():
        for value in values:
            parameters = {"algorithm": algorithm, name: value, "max_tokens": 32}
            outputs = loading.answer(*loaded, [chat(prompt, **parameters) for prompt in examples])
            texts = [output.samples[0].text for output in outputs]
            right = sum(map(str.__eq__, texts, examples.values())) / len(examples)
            points.append(
                parameters | {"accuracy": right, "tokens_per_pass": tokens_per_pass(outputs)}
            )
    return points


def jacobi() -> list[dict[str, Any]]:
    loaded = loading.load(Settings(model=SMOLLM, block_size=8))
    rows = []
    text = (
        "The quick brown fox jumps over the lazy dog, and then it runs back into the dark forest."
    )
    prompts = {"free": "Explain how a rainbow forms.", "copying": f"Repeat this twice: {text}"}
    for kind, prompt in prompts.items():
        for width in (1, 4, 8):
            started = time.perf_counter()
            outputs = loading.answer(
                *loaded, [chat(prompt, max_tokens=96, diffusion_canvas_length=width)]
            )
            speed = len(outputs[0].samples[0].token_ids) / (time.perf_counter() - started)
            rows.append(
                {
                    "prompt": kind,
                    "width": width,
                    "tokens_per_s": speed,
                    "tokens_per_pass": tokens_per_pass(outputs),
                }
            )
    return rows
