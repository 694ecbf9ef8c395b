"""Timing candidates, on a clock that only the candidates move."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dllm_backend.kernels import operation, recorder, tuning
from dllm_backend.kernels.linear import make_head, make_linear
from dllm_backend.kernels.operation import Candidate, Operation, Trial
from dllm_backend.kernels.selection import Kernels
from load.standin import cuda_path
from support.kernels import target
from support.mixtures import make_experts


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuning, "clock", clock := Clock())
    monkeypatch.setattr(operation, "MAX_REPEATS", 20)
    return clock


class Doubling(Operation):
    """`costs` has each candidate's seconds: one figure, or one for each of the two trials."""

    kind = "doubling"

    def __init__(self, kernels, costs, shape="", bounds=(), compile_s=0, wrong=()):
        self.costs, self.compile_s, self.wrong = costs, compile_s, wrong
        super().__init__(kernels, shape, bounds)

    def candidates(self, max_rows):
        return [Candidate(name, lambda name=name: self.compile(name)) for name in self.costs]

    def compile(self, name):
        tuning.clock.now += self.compile_s
        calls = []

        def kernel(x):
            cost = self.costs[name]
            cost = cost(int(x[0]), len(calls)) if callable(cost) else cost
            tuning.clock.now += cost[len(x) - 1] if isinstance(cost, tuple) else cost
            calls.append(x)
            return x * (3 if name in self.wrong else 2)

        return kernel

    def trials(self, max_rows):
        inputs = torch.ones(1) * max_rows, torch.ones(2) * max_rows
        return [Trial(lambda kernel, x=x: [kernel(x)], lambda x=x: [2 * x]) for x in inputs]


def start(costs, mode="auto", dtype=torch.float32, **options):
    Doubling(kernels := Kernels(target(dtype=dtype), mode), costs, **options)
    return kernels


def chosen(*arguments, **options):
    return [choice.name for choice in start(*arguments, **options).choices]


@pytest.mark.parametrize(
    ("costs", "winner"),
    [
        ({"ours": 0.010, "other": 0.011, "torch": 0.02}, "ours"),
        ({"ours": 0.010, "other": 0.0096, "torch": 0.02}, "ours"),
        ({"ours": 0.010, "other": 0.0094, "torch": 0.02}, "other"),
        ({"ours": 0.010, "other": 0.009, "torch": 0.005}, "torch"),
        ({"ours": 0.010, "other": (0.001, 0.011), "torch": 0.02}, "ours"),
    ],
)
def test_the_default_stays_unless_it_loses_every_trial_by_5_percent(costs, winner):
    assert chosen(costs) == [winner]


def test_each_class_of_rows_has_its_own_winner():
    costs = {"ours": lambda rows, _: rows / 1e4, "torch": 0.01}
    assert chosen(costs, bounds=[16, 64, 512]) == ["ours", "ours", "torch", "torch"]


def test_a_slow_first_call_and_a_noisy_moment_decide_nothing():
    costs = {
        "ours": 0.01,
        "other": lambda _, call: 1 if call in (0, 1, 4) else 0.005,
        "torch": 0.02,
    }
    assert chosen(costs) == ["other"]


def test_a_graph_is_never_replayed_once_its_kernels_are_freed():
    """A real graph has only addresses, and a kernel may own tensors, such as packed weights."""

    class AddressesOnly(recorder.Recorder):
        def _capture(self, work):
            return list

        def close(self):
            alive.append(len(kernels))

    def build_layers(candidate):
        layers = [torch.nn.Identity() for _ in range(2)]
        kernels.update(layers)
        return layers

    kernels, alive = weakref.WeakSet(), []
    candidates = [Candidate(name, None) for name in "abc"]
    with mock.patch.object(recorder, "recorder_for", return_value=AddressesOnly()):
        tuning.Tuner(target()).measure(candidates, build_layers, lambda: [Trial(id, list)], None)
    assert alive == [6]


def test_untuned_and_plain_neither_time_nor_read_timings():
    costs = {"ours": 0.01, "other": 0.001, "torch": 0.02}
    assert chosen(costs) == ["other"]
    for mode, name in (("untuned", "ours"), ("plain", "torch")):
        kernels = start(costs, mode)
        assert (kernels.choices[0].name, kernels.timing_s) == (name, 0)


def test_the_fastest_is_still_checked_at_every_start():
    costs = {"ours": 0.01, "other": 0.001, "third": 0.005, "torch": 0.02}
    assert chosen(costs) == ["other"]
    kernels = start(costs, wrong=["other"])
    assert (kernels.choices[0].name, kernels.fallbacks, kernels.timing_s) == ("third", 1, 0)


@pytest.mark.parametrize(
    ("broken", "winner", "fallbacks"), [("ours", "other", 1), ("other", "ours", 0)]
)
def test_one_that_raises_counts_only_if_it_would_have_been_used(broken, winner, fallbacks):
    costs = {"ours": 0.01, "other": 0.01, "torch": 0.02} | {broken: lambda *_: 1 / 0}
    for _ in range(2):
        kernels = start(costs)
        assert (kernels.choices[0].name, kernels.fallbacks) == (winner, fallbacks)


def test_timing_stops_within_its_budget_and_goes_on_at_the_next_start():
    def start_a_model():
        kernels = Kernels(target(), "auto")
        for shape in range(12):
            Doubling(kernels, {"ours": 0.01, "other": 0.001, "torch": 0.02}, shape, compile_s=4)
        assert kernels.timing_s <= tuning.BUDGET_S == 60
        tuned = sum(choice.name == "other" for choice in kernels.choices)
        assert tuned + kernels.untimed == 12
        return tuned, kernels.summary()[0]

    (first, summary), *later = (start_a_model() for _ in range(4))
    assert [first, *(tuned for tuned, _ in later)] == [4, 8, 12, 12]
    assert "8 left to tune at the next start" in summary and "tuned before" in later[-1][1]


FAST_DEFAULT, SLOW_DEFAULT = {"ours": 0.001, "torch": 0.01}, {"ours": 0.01, "torch": 0.001}


def test_the_choice_is_kept_between_starts():
    assert chosen(SLOW_DEFAULT) == chosen(FAST_DEFAULT) == ["torch"]


@pytest.mark.parametrize("change", ["threads", "torch", "sources", "dtype", "candidates"])
def test_timings_are_stale_once_anything_that_they_rest_on_changes(monkeypatch, tmp_path, change):
    assert chosen(SLOW_DEFAULT) == ["torch"]
    costs, options = FAST_DEFAULT, {}
    if change == "threads":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", "9.9")
    elif change == "sources":
        monkeypatch.setattr(tuning, "SOURCES", tmp_path)
    elif change == "dtype":
        options = {"dtype": torch.bfloat16}
    else:
        costs = {"ours": 0.001, "new": 1, "torch": 0.01}
    assert chosen(costs, **options) == ["ours"]


@pytest.mark.parametrize("damage", [b"", b"{", "half", "flipped", "folder"])
def test_a_damaged_cache_costs_only_time(tmp_path, damage):
    chosen(SLOW_DEFAULT)
    (file,) = tmp_path.glob("dllm-triton/timings-*")
    whole = file.read_bytes()
    file.unlink()
    if damage == "folder":
        file.mkdir()
    else:
        others = {"half": whole[: len(whole) // 2], "flipped": whole.replace(b"0.0", b"9.0")}
        file.write_bytes(others.get(damage, damage))
    kernels = start(FAST_DEFAULT)
    assert (kernels.choices[0].name, kernels.fallbacks) == ("ours", 0) and kernels.timing_s
    assert list(tmp_path.glob("dllm-triton/timings-*")) == [file]


def test_so_does_one_that_cannot_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert (chosen(SLOW_DEFAULT), chosen(FAST_DEFAULT)) == (["torch"], ["ours"])


def test_models_that_start_together_keep_each_others_timings():
    first, second = Kernels(target(), "auto"), Kernels(target(), "auto")
    Doubling(first, SLOW_DEFAULT, "a")
    Doubling(second, SLOW_DEFAULT, "b")
    assert chosen(FAST_DEFAULT, shape="a") == chosen(FAST_DEFAULT, shape="b") == ["torch"]


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ("int4", "torch-int4"),
        ("fp8", "torch-fp8"),
        ("none", "torch-grouped"),
        ("none", "torch-float32-out"),
    ],
)
def test_torchs_special_kernels_are_timed_in_graphs_and_pass_their_checks(
    monkeypatch, quantization, name
):
    """On an H100's path, where their CPU forms stand in for them."""
    timed = set()

    def prefer(candidates, timings):
        timed.update(timings)
        return sorted(candidates, key=lambda candidate: candidate.name != name)

    monkeypatch.setattr(tuning, "rank", prefer)
    weights = torch.randn(4, 32, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    with cuda_path((9, 0)):
        kernels = Kernels(target(dtype=torch.bfloat16, quantization=quantization, rows=64), "auto")
        make_linear(kernels, weights[0], weights[1, :, 0])
        make_head(kernels, weights[2])
        make_experts(kernels, weights, weights, weights.mT, top_k=2)
    assert name in timed and name in {choice.name for choice in kernels.choices}
    assert kernels.fallbacks == 0


def test_on_a_gpu_a_kernel_that_costs_a_step_its_graph_can_win_only_the_largest_passes():
    class Uncaptured(Doubling):
        def candidates(self, max_rows):
            ours, plain = super().candidates(max_rows)
            return [ours, replace(plain, can_be_captured=False)]

    with cuda_path(), mock.patch.object(recorder, "recorder_for", return_value=None):
        Uncaptured(kernels := Kernels(target(), "auto"), SLOW_DEFAULT, bounds=[512])
    assert [choice.name for choice in kernels.choices] == ["ours", "torch"]
    assert [kernels.can_capture(rows, with_decision=True) for rows in (512, 513)] == [True, False]
