"""This tree against another revision, side by side, each behind its own tritonserver."""

import contextlib
import io
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from dllm_backend.settings import BUNDLED_MODEL
from load.bench.report import spread
from load.bench.servers import Ours
from load.bench.workload import LONG_PROMPT, MANY, Workload, figures
from load.checkpoints import BENCH, write
from load.environment import ROOT, make_environment
from load.server import COMMAND

LAST_RELEASE = "9099dee"
# The differences are small beside a machine's drift, so there are many rounds, and short ones.
ROUNDS_PER_REPEAT = 10
ONE, EIGHT = Workload("1 at once", 1, 32, 16), Workload("8 at once", 8, 16, 8)


def measure(repeats: int, revision: str) -> dict[str, str]:
    """Our tokens a second over that revision's, each ratio taken within a round."""
    result = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        commands = [
            make_environment(folder / side, root).with_name(COMMAND.name)
            for side, root in (("ours", ROOT), ("theirs", check_out(revision, folder / "release")))
        ]
        bench = write(BENCH, folder / "model")
        cases: dict[str, tuple[Path, list[str], list[Workload]]] = {
            "bench shape": (bench, [], [ONE, EIGHT, LONG_PROMPT]),
            "int8": (bench, ["--quantization=int8"], [ONE, EIGHT]),
            "int4": (bench, ["--quantization=int4"], [ONE, EIGHT]),
            "bundled": (BUNDLED_MODEL, [], [replace(ONE, answer=64), replace(MANY, answer=16)]),
        }
        for model_name, (model, flags, workloads) in cases.items():
            with contextlib.ExitStack() as stack:
                ours, theirs = (Ours(stack, model, *flags, command=own) for own in commands)
                for workload in workloads:
                    turns = range(
                        1 + repeats * (2 if workload is LONG_PROMPT else ROUNDS_PER_REPEAT)
                    )
                    ratios = [_ratio(ours, theirs, workload, turn) for turn in turns]
                    result[f"{model_name}, {workload.name}"] = figure = spread(ratios[1:])
                    print(model_name, workload.name, figure, sep=", ", file=sys.stderr)
    return result


def check_out(revision: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _ratio(ours: Ours, theirs: Ours, workload: Workload, turn: int) -> float:
    prompts, order = workload.prompts(turn, vocab=300), [ours, theirs][:: 1 if turn % 2 else -1]
    speeds = {
        system: figures(system.run(prompts, workload.answer))["tokens_per_s"] for system in order
    }
    return speeds[ours] / speeds[theirs]
