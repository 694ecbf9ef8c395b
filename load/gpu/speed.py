"""One model's start, its kernels' timings, and a pass's time, with the card to itself."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from dllm_backend.kernels import tuning
from dllm_backend.logs import start_logging
from load.bench.local import Direct
from load.bench.workload import Workload, figures
from load.gpu import models
from load.gpu.figures import note
from load.gpu.profiling import profile_steps

ROUNDS = 3
PROMPT = 128
ANSWER = 64
WEIGHTS_SHARE = 0.7  # of a card. A model that needs more loses layers.
VARIANTS: dict[str, dict[str, Any]] = {
    "top-p": {"temperature": 1, "top_p": 0.9},
    "3 drafts": {"draft_states": 3},
}


def measure(name: str, device: str, seconds: float) -> int:
    """The figures come in order of worth, and stop when time is up. Returns the fallbacks."""
    deadline = time.monotonic() + seconds
    model = _fitting(models.find(name, device), device)
    note("layers", model.sizes.layers)
    note("peaks", _measure_card(device))
    prompt, answer = (PROMPT, max(ANSWER, model.width)) if device == "cuda" else (8, 8)
    workloads = [Workload(f"{count} at once", count, prompt, answer) for count in model.crowds]
    settings = {"dtype": "bfloat16", "max_total_tokens": max(model.crowds) * 4 * (prompt + answer)}
    left_out = []

    def if_time_allows(label: str, expected_s: float = 0) -> bool:
        if not (has_time := time.monotonic() + expected_s < deadline):
            left_out.append(label)
            note("left out for lack of time", left_out)
        return has_time

    started = time.monotonic()
    with models.started(model, device, overlap=True, **settings) as system:
        kernels = system.worker.runner.kernels
        start_s = time.monotonic() - started
        note("start", {"seconds": round(start_s, 1), "kernels": kernels.summary()})
        note("choices", list(map(asdict, kernels.choices)), prints=False)
        fallbacks = kernels.fallbacks
        reload_s = start_s - kernels.timing_s
        for workload in workloads:
            if workload is workloads[0] or if_time_allows(workload.name):
                note(workload.name, _time(system, model, workload))
        for workload in {workloads[0]: None, workloads[-1]: None}:
            if if_time_allows(label := f"profile, {workload.name}"):
                prompts = workload.prompts(-1, model.sizes.vocab)
                note(label, profile_steps(system, prompts, answer, model.parameters), prints=False)
        for variant, options in VARIANTS.items() if not model.parameters else ():
            if if_time_allows(label := f"{workloads[0].name}, {variant}"):
                note(label, _time(system, model, workloads[0], **options))
    if if_time_allows("no overlap", reload_s):
        with models.started(model, device, overlap=False, **settings) as system:
            for workload in workloads:
                if if_time_allows(label := f"{workload.name}, no overlap"):
                    note(label, _time(system, model, workload))
    return fallbacks


def _fitting(model: models.Model, device: str) -> models.Model:
    room = WEIGHTS_SHARE * torch.cuda.mem_get_info()[1] if device == "cuda" else float("inf")
    while model.stored_bytes > room and model.sizes.layers > 2:
        model = model.with_layers(model.sizes.layers - 1)
    return model


def _time(
    system: Direct, model: models.Model, workload: Workload, **options: Any
) -> dict[str, Any]:
    """A pass's time is the mean over a whole run, so it includes the prompts' passes."""
    runs = []
    stats = system.engine.scheduler.stats
    for round_index in range(1 + ROUNDS):
        prompts = workload.prompts(round_index + 100 * len(options), model.sizes.vocab)
        passes = stats.forward_passes_total
        started = time.perf_counter()
        answers = system.run(prompts, workload.answer, **model.parameters, **options)
        pass_ms = 1000 * (time.perf_counter() - started) / (stats.forward_passes_total - passes)
        runs.append(figures(answers) | {"ms_per_pass": pass_ms})
    runs = runs[1:]  # the first round captures what graphs it lacks
    result: dict[str, Any] = {
        key: round(statistics.median(run[key] for run in runs), 4) for key in runs[0]
    }
    return result | {"each_ms_per_pass": [round(run["ms_per_pass"], 3) for run in runs]}


def _measure_card(device: str) -> dict[str, float]:
    """Measures the card's peak rates with a large copy and a large matmul."""
    size = 64 if device == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device).bfloat16()

    def rate(work: Callable[[], torch.Tensor]) -> float:
        work().sum().item()
        started = time.perf_counter()
        for _ in range(50):
            result = work()
        result[0, 0].item()
        return 50 / (time.perf_counter() - started)

    return {
        "TB_per_s": round(2 * a.nbytes * rate(a.clone) / 1e12, 2),
        "TFLOP_per_s": round(2 * size**3 * rate(lambda: a @ b) / 1e12, 1),
    }


if __name__ == "__main__":
    start_logging("warning")
    device, name, seconds = sys.argv[1:]
    tuning.BUDGET_S = min(tuning.BUDGET_S, float(seconds) / 2)  # the summary says what is left
    if measure(name, device, float(seconds)):
        sys.exit("A kernel failed its check, and was replaced.")
