"""Tests, serves and measures the CUDA path, within 8 minutes and with no package index.

Only the standard library is imported here: the parts run in an environment of their own.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from load.environment import ROOT, make_environment
from load.gpu.packages import ARCHIVE

USUAL_MODELS = ["sdar-8b", "llada2-mini", "diffusion-gemma", "sdar-8b-int4"]
MODELS = [*USUAL_MODELS, "sdar-1.7b", "diffusion-gemma-fp8"]
USUAL_PARTS, PARTS = (["tests", "serving", *models] for models in (USUAL_MODELS, MODELS))
# The two ends count from the start. The checks run side by side, and then each model is timed alone
# on the card.
CHECKS_END_S, ALL_ENDS_S, GRACE_S = 210, 465, 4
ROOMY_BYTES = 70e9  # a card that holds all the checks at once
PROBE = """
import json, platform, torch, triton
card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
versions = dict(torch=torch.__version__, triton=triton.__version__)
versions["python"] = platform.python_version()
print(json.dumps(dict(card=card and card.name, bytes=card.total_memory if card else 0, **versions)))
"""


class Report:
    """Both files are written again after each job, so a run that is cut off leaves them too."""

    def __init__(self, folder: Path, machine: dict[str, Any]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._log = ""
        self.figures: dict[str, Any] = {"machine": machine, "verdicts": {}}

    def add(self, name: str, verdict: str, log: str, figures: object) -> None:
        print(section := f"== {name}: {verdict}\n{log}", flush=True)
        self._log += section
        self.figures["verdicts"][name] = verdict
        self.figures |= {name: figures} if figures else {}
        (self._folder / "log.txt").write_text(self._log, "utf-8")
        (self._folder / "figures.json").write_text(json.dumps(self.figures, indent=1), "utf-8")


class Job:
    """A process with a log, and with a file that its figures go to."""

    def __init__(self, name: str, python: Path, arguments: list[str], **variables: str) -> None:
        self._name = name
        folder = python.parents[1]
        self._log, self._figures = folder / f"{name}.log", folder / f"{name}.json"
        # Each has its own cache, so timings that were taken on a busy card are not used again.
        own = {"GPU_CHECK_FIGURES": str(self._figures), "XDG_CACHE_HOME": str(folder / name)}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-u", "-m", *arguments],
                cwd=ROOT,
                env=os.environ | own | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, deadline: float, report: Report) -> None:
        try:
            code = self._process.wait(max(0, deadline - time.monotonic()))
            verdict = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            self.stop()
            verdict = "ran out of time"
        figures = json.loads(self._figures.read_bytes()) if self._figures.exists() else None
        report.add(self._name, verdict, self._log.read_text("utf-8", "replace"), figures)

    def interrupt(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGINT)  # so pytest reports, and a server stops

    def stop(self) -> None:
        self.interrupt()
        try:
            self._process.wait(GRACE_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-check ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Only these, of {', '.join(PARTS)}.")
    parser.add_argument("--output", type=Path, default=ROOT / "bench-results/gpu")
    parser.add_argument("--packages", type=Path, default=ARCHIVE, help="From `make wheels`.")
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, at a tiny size.")
    args = parser.parse_args()
    started = time.monotonic()
    for name in set(args.parts) - set(PARTS):
        parser.error(f"{name} is not one of {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory(prefix="dllm_gpu_check_") as folder:
        archive = args.packages if args.packages.exists() else None
        python = make_environment(Path(folder), ROOT, archive)
        machine = json.loads(subprocess.check_output([python, "-c", PROBE]))
        if not args.rehearse and not machine["card"]:
            sys.exit("gpu-check needs a GPU; ARGS=--rehearse runs it on the CPU")
        report = Report(args.output, machine)
        device = "cpu" if args.rehearse else "cuda"
        _run(args.parts or USUAL_PARTS, python, device, report, started)
    verdicts = report.figures["verdicts"]
    summary = ", ".join(f"{name} {verdict}" for name, verdict in verdicts.items())
    print(f"gpu-check on {device}, {time.monotonic() - started:.0f} s: {summary}")
    print(f"The figures and the log are in {args.output}")
    return set(verdicts.values()) != {"passed"}


def _run(parts: list[str], python: Path, device: str, report: Report, started: float) -> None:
    models = [name for name in MODELS if name in parts]
    jobs = []

    def start(name: str, *arguments: str, **variables: str) -> Job:
        jobs.append(Job(name, python, list(arguments), **variables))
        return jobs[-1]

    try:
        pytest = ["pytest", "--quiet", "--noconftest", "-p", "no:cacheprovider", "tests/cuda"]
        if "tests" in parts and device == "cpu":
            start("tests", *pytest, "-k", "sdar-4-True or noise_keys", TRITON_INTERPRET="1")
        elif "tests" in parts:
            workers = max(2, min(10, len(os.sched_getaffinity(0)) - len(models)))
            start("tests", *pytest, "--numprocesses", str(workers), OMP_NUM_THREADS="1")
        if "serving" in parts:
            start("serving", "load.gpu.serving", device, OMP_NUM_THREADS="1")
        # With fewer models to time, the checks get their share.
        spare = 1 - min(1, len(models) / len(USUAL_MODELS))
        checks_end = started + CHECKS_END_S + spare * (ALL_ENDS_S - CHECKS_END_S - 30)
        is_roomy = report.figures["machine"]["bytes"] > ROOMY_BYTES
        for name in models if is_roomy else ():
            start(f"layers of {name}", "load.gpu.layers", device, name, OMP_NUM_THREADS="1")
        for job in jobs:
            job.finish(checks_end, report)
        if models and not is_roomy:
            job = start(f"layers of {' '.join(models)}", "load.gpu.layers", device, *models)
            job.finish(started + ALL_ENDS_S, report)
        for done, name in enumerate(models):
            if (left_s := started + ALL_ENDS_S - time.monotonic()) < 2 * GRACE_S:
                report.add(
                    f"speed of {name}", "ran out of time", "Name this part to run it alone.", None
                )
                continue
            # It leaves out figures to keep to its share, and is stopped only at twice that.
            share_s = left_s / (len(models) - done)
            job = start(f"speed of {name}", "load.gpu.speed", device, name, f"{share_s:.0f}")
            job.finish(time.monotonic() + min(left_s, 2 * share_s), report)
    finally:
        for job in jobs:
            job.stop()


if __name__ == "__main__":
    sys.exit(main())
