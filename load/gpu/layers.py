"""Two layers of each real shape, with our kernels, against plain torch in float32.

Tuning compiles every candidate here, so that the timing which follows need not wait for that.
"""

import random
import sys
from typing import Any

import torch

from dllm_backend.kernels import tuning
from dllm_backend.logs import start_logging
from load.gpu import models
from load.gpu.figures import note

TOKENS = list(range(5, 69))  # whose log-probabilities are compared


def check(name: str, device: str) -> bool:
    model = models.find(name, device).with_layers(2)
    ours, fallbacks = _read(model, device, kernels="auto", dtype="bfloat16")
    plain, _ = _read(model, device, kernels="plain", dtype="bfloat16")
    exact, _ = _read(model, device, kernels="plain", dtype="float32")
    # This takes the median, since rounding sends a row to another expert now and then.
    error, plain_error = (float((x - exact).abs().median()) for x in (ours, plain))
    figures = {"error": error, "error of plain bfloat16": plain_error, "fallbacks": fallbacks}
    note(name, figures | {"spread": float(exact.std())})
    # Inputs in FP8 keep 3 bits where bfloat16 keeps 7.
    allowed = 16 if model.quantization == "fp8" else 3
    return error <= allowed * plain_error and not fallbacks


def _read(model: models.Model, device: str, **settings: Any) -> tuple[torch.Tensor, int]:
    """A canvas's log-probabilities: alone, and in a batch with a prompt past the window."""
    rng = random.Random(0)
    vocab = range(5, model.sizes.vocab)
    options = {"diffusion_read_only": True, "diffusion_max_steps": 1, "logprob_token_ids": TOKENS}
    batches = [[1], [1, 3, 1280 // model.width]] if device == "cuda" else [[1], [1, 3]]
    values = []
    with models.started(
        model, device, max_total_tokens=8192, cuda_graphs=False, **settings
    ) as system:
        for blocks in batches:
            requests = [
                {
                    "input_ids": rng.choices(vocab, k=count * model.width),
                    "sampling_parameters": options
                    | {"diffusion_seed_canvas": rng.choices(vocab, k=model.width), "seed": 0},
                }
                for count in blocks
            ]
            for output in system.engine.answer(map(system.builder.build, requests)):
                entries = output.samples[0].logprobs or []
                values += [
                    [dict(entry.alternatives)[token] for token in TOKENS] for entry in entries
                ]
        fallbacks = system.worker.kernel_fallbacks
    return torch.tensor(values), fallbacks


if __name__ == "__main__":
    start_logging("warning")
    tuning.BUDGET_S *= 2  # compiling is slower beside the other checks
    device, *names = sys.argv[1:]
    if failed := [name for name in names if not check(name, device)]:
        sys.exit(f"A kernel was replaced, or the answers differ, for {', '.join(failed)}")
