"""What drafts save, in passes and in time, and what `auto` costs where they save nothing."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from dllm_backend import Settings
from dllm_backend.engine import loading
from dllm_backend.settings import BUNDLED_MODEL
from load.bench.local import Direct
from load.bench.quality import chat
from load.bench.report import spread
from load.bench.workload import Workload
from load.checkpoints import BENCH, write
from training.tasks import unseen_examples

ALGORITHMS: dict[str, dict[str, Any]] = {
    "fixed_steps": {"algorithm": "fixed_steps"},
    "threshold 0.9999": {"threshold": 0.9999},
    "threshold 0.95": {},
}
BUNDLED_VOCAB = 300  # its vocabulary has at least this many tokens


def measure(repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        random = _auto_over_none(write(BENCH, Path(folder)), {1: 64, 8: 16, 128: 4}, 5 * repeats)
    trained = _auto_over_none(BUNDLED_MODEL, {1: 128, 8: 32, 128: 4}, 50 * repeats)
    return {"alone": _alone(repeats), "auto": {"bundled": trained, "random": random}}


def _alone(repeats: int) -> dict[str, dict[str, Any]]:
    """The bundled model answers 100 unseen prompts, one at a time."""
    loaded = loading.load(Settings())
    prompts = unseen_examples(100)
    rows = {}
    for name, parameters in ALGORITHMS.items():
        passes = {}
        seconds = defaultdict(list)
        answers = []
        for drafts in [0, 1, 3, 7, 16] * repeats:
            started = time.perf_counter()
            requests = [chat(prompt, draft_states=drafts, **parameters) for prompt in prompts]
            outputs = loading.answer(*loaded, requests, Settings(max_running_requests=1))
            seconds[drafts].append(time.perf_counter() - started)
            passes[drafts] = sum(output.stats.passes for output in outputs if output.stats)
            answers.append([output.samples[0].token_ids for output in outputs])
        if any(answer != answers[0] for answer in answers):
            raise RuntimeError(f"drafts changed an answer, with {name}")
        for drafts, own in seconds.items():
            speed = spread([plain / s for plain, s in zip(seconds[0], own, strict=True)])
            rows[f"{name}, {drafts} drafts"] = {"passes": passes[drafts], "times_as_fast": speed}
    return rows


def _auto_over_none(model: Path, lengths: dict[int, int], num_rounds: int) -> dict[int, str]:
    """`lengths` has the answers' length for each number of requests.

    The ratio is of the total times, since a median would leave out the few rounds with a trial.
    """
    system = Direct(model, max_total_tokens=16384)
    ratios = {}
    for count, length in lengths.items():
        workload = Workload(f"{count} at once", count, 4, length)
        seconds = defaultdict(list)
        for round_index in range(-1, num_rounds):  # the first round warms up
            prompts = workload.prompts(round_index + 1, BUNDLED_VOCAB)
            for drafts in (0, "auto") if round_index % 2 else ("auto", 0):
                options = {
                    "algorithm": "fixed_steps",
                    "draft_states": drafts if round_index >= 0 else 0,
                }
                answers = system.run(prompts, length, **options)
                seconds[drafts].append(max(answer.times[-1] for answer in answers))
        plain, auto = np.array(seconds[0][1:]), np.array(seconds["auto"][1:])
        ratio = plain.sum() / auto.sum()
        error = (plain - ratio * auto).std(ddof=1) / auto.mean() / num_rounds**0.5
        ratios[count] = f"{ratio:.3f}, with a standard error of {error:.3f}"
    return ratios
