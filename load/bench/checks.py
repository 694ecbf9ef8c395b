"""What checking and tuning the kernels add to a start, and what `plain` costs in speed."""

import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from dllm_backend.settings import BUNDLED_MODEL
from load.bench.local import Direct
from load.bench.report import spread
from load.bench.workload import Workload, figures
from load.checkpoints import SDAR_1_7B, write

ONE = Workload("1 at once", 1, 4, 8)


def measure(repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        models = {"bundled": BUNDLED_MODEL, "SDAR-1.7B": write(SDAR_1_7B, Path(name, "model"))}
        return {label: _measure(model, repeats, Path(name)) for label, model in models.items()}


def _measure(model: Path, repeats: int, scratch: Path) -> dict[str, str]:
    checking, tuning, ratios = [], [], []
    plain = Direct(model, kernels="plain", max_total_tokens=1024)
    for round_index in range(repeats):
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=tempfile.mkdtemp(dir=scratch)):
            ours = Direct(model, max_total_tokens=1024)
        checking.append(ours.worker.runner.kernels.checking_s)
        tuning.append(ours.worker.runner.kernels.timing_s)
        prompts = ONE.prompts(round_index, vocab=300)
        fast, slow = (
            figures(own.run(prompts, ONE.answer))["tokens_per_s"] for own in (ours, plain)
        )
        ratios.append(fast / slow)
        ours.close()
    plain.close()
    return {
        "checking_s": spread(checking),
        "tuning_s": spread(tuning),
        "auto over plain": spread(ratios),
    }
