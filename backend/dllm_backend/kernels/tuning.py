"""Times candidate kernels at a device's first start, and remembers the timings."""

import contextlib
import importlib
import itertools
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dllm_backend.kernels import cache, recorder
from dllm_backend.kernels.operation import Candidate, K, Trial
from dllm_backend.kernels.target import Target, synchronize

BUDGET_S = 60.0
MARGIN = 0.95  # to replace the default, a kernel needs at most this share of its time per trial
ROUNDS, ROUND_S = 5, 0.002
MAX_SLOWDOWN = 3  # a candidate this many times slower than the best gets no more rounds
MIN_CALLS_PER_GRAPH = 16  # so that the graph's launch counts for little
SOURCES = Path(__file__).parent
CPU_FIELDS = "model", "flags", "CPU part", "Features"  # in /proc/cpuinfo, on x86 and on Arm

Timings = dict[str, list[float]]  # by candidate: the seconds of one call, in each trial
clock = time.perf_counter


def rank(candidates: list[Candidate[K]], timings: Timings) -> list[Candidate[K]]:
    """Those that beat the default go before it, the fastest first. The others keep their order."""
    default = timings.get(candidates[0].name)
    if default is None:
        return candidates

    def cost(candidate: Candidate[K]) -> float:
        if candidate.name not in timings:
            return 1
        ratios = [own / usual for own, usual in zip(timings[candidate.name], default, strict=True)]
        return sum(ratios) / len(ratios) if max(ratios) <= MARGIN else 1

    return sorted(candidates, key=cost)


class Profile:
    """What earlier starts learned about this device, with these libraries and these kernels."""

    def __init__(self, target: Target) -> None:
        files = sorted([*SOURCES.rglob("*.py"), *SOURCES.rglob("*.[ch]")])
        sources = [file.read_bytes() for file in files]
        self._name = cache.name_for("timings", _identify(target), str(target.dtype), sources)
        self.timings: dict[str, Timings] = {}  # by site and class of rows
        self.fatal: dict[str, str] = {}  # the kinds of kernel that ruined a CUDA context, and how
        self._merge_stored()

    def save(self) -> None:
        self._merge_stored()  # another model may have been starting beside us
        cache.write(self._name, json.dumps([self.timings, self.fatal]).encode())

    def _merge_stored(self) -> None:
        timings, fatal = json.loads(cache.read(self._name) or "[{}, {}]")
        self.timings, self.fatal = timings | self.timings, fatal | self.fatal


class OutOfTime(Exception):
    """The budget is spent. The next start goes on from here."""


class Tuner:
    def __init__(self, target: Target) -> None:
        self._device = target.device
        self.spent_s = 0.0
        self._longest_step_s = self._step_started = 0.0

    @property
    def has_time(self) -> bool:
        """Compiling can't be interrupted, so there must be room for the longest step so far."""
        return self.spent_s + self._longest_step_s < BUDGET_S

    def measure(
        self,
        candidates: list[Candidate[K]],
        build_layers: Callable[[Candidate[K]], list[K]],
        make_trials: Callable[[], list[Trial[K]]],
        leave_out: Callable[[Candidate[K], Exception], None],
    ) -> Timings:
        """Each call goes to another layer's kernel, so that its weights are not in a cache.

        A candidate that raises goes to `leave_out`, and gets no timing.
        """
        if not self.has_time:
            raise OutOfTime
        self._step_started = clock()
        graphs = recorder.recorder_for(self._device)
        try:
            trials = make_trials()
            runs: dict[str, list[_Run]] = {}
            for candidate in candidates:
                self._next_step()
                own_graphs = graphs if candidate.can_be_captured else None
                try:
                    layers = build_layers(candidate)
                    runs[candidate.name] = [
                        _Run(trial, layers, own_graphs, self._device) for trial in trials
                    ]
                except Exception as error:
                    leave_out(candidate, error)
            self._time_rounds(runs)
            return {name: [run.best_s for run in own] for name, own in runs.items()}
        finally:
            if graphs:
                with contextlib.suppress(RuntimeError):  # `leave_out` has reported a dead device
                    graphs.close()
            self.spent_s += clock() - self._step_started

    def _time_rounds(self, runs: dict[str, list["_Run"]]) -> None:
        """A machine's speed drifts, so the candidates alternate, and their best times count."""
        for same_trial in zip(*runs.values(), strict=True):
            for number in range(ROUNDS):
                self._next_step()
                best_s = min(run.best_s for run in same_trial)
                for run in same_trial:
                    # A first call may load or compile something, so all get a second.
                    if number == 0 or run.best_s <= MAX_SLOWDOWN * best_s:
                        run.time_once()

    def _next_step(self) -> None:
        now = clock()
        self.spent_s += now - self._step_started
        self._longest_step_s = max(self._longest_step_s, now - self._step_started)
        self._step_started = now
        if not self.has_time:
            raise OutOfTime


class _Run:
    """One candidate in one trial."""

    def __init__(
        self,
        trial: Trial[Any],
        layers: list[Any],
        graphs: recorder.Recorder | None,
        device: torch.device,
    ) -> None:
        self._layers = layers  # a graph has only the addresses of their tensors
        self._calls = max(len(layers), MIN_CALLS_PER_GRAPH if graphs else 1)
        order = list(itertools.islice(itertools.cycle(layers), self._calls))

        def work() -> Sequence[Tensor]:
            for kernel in order:
                trial.run(kernel)
            return []

        self._work: recorder.Work = graphs.record(work) if graphs else work
        self._device = device
        self._repeats = 1
        self.best_s = math.inf
        self.time_once()

    def time_once(self) -> None:
        synchronize(self._device)
        started = clock()
        for _ in range(self._repeats):
            self._work()
        synchronize(self._device)
        seconds = max(clock() - started, 1e-9) / self._repeats
        self.best_s = min(self.best_s, seconds / self._calls)
        self._repeats = min(100, math.ceil(ROUND_S / seconds))


def _identify(target: Target) -> list[object]:
    versions = [str(torch.__version__)]
    if target.has_triton:
        versions.append(importlib.import_module("triton").__version__)
    if target.device.type == "cuda":
        card = torch.cuda.get_device_properties(target.device)
        return [card.name, card.multi_processor_count, card.major, card.minor, *versions]
    first_core = Path("/proc/cpuinfo").read_text("ascii", "replace").partition("\n\n")[0]
    model = [line for line in first_core.splitlines() if line.startswith(CPU_FIELDS)]
    return [*model, torch.get_num_threads(), target.is_gpu, *versions]
