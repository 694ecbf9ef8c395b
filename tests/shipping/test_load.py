import json
import random
import re
import subprocess
import sys

import pytest

from dllm_backend.scheduler.fairness import Fairness
from dllm_client import Completion, Sample, TokenChoice, TokenLogprob
from load.bench import step
from load.faults import without_faults
from load.faulty_plugin import ENDLESS
from load.server import serve
from load.soak.cases import Case
from load.soak.run import soak
from support import families, pictures
from support.engine import Engine, ask
from support.server import ROOT, WEB, eventually

# A soak ends after a count of requests, which takes minutes on a slow and busy machine.
pytestmark = pytest.mark.timeout(900)


def locust(server, *arguments):
    command = [sys.executable, "-m", "locust", "-f", ROOT / "load/locustfile.py", "--headless"]
    command += [
        "--only-summary",
        "--host",
        server.http,
        "--grpc-url",
        server.grpc,
        "--spawn-rate=100",
    ]
    return subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def locust_until(server, outcome, count, *arguments):
    """Its exit code and report. A count ends it: a busy machine does little in a set time."""

    def ended():
        return server.metric("requests_total", f'"{outcome}"')

    before = ended()
    with locust(server, "--run-time=90s", *arguments) as run:
        try:
            eventually(lambda: ended() >= before + count, 60)
        finally:
            run.terminate()
            report = run.communicate()[0]
    return run.returncode, report


def test_50_grpc_users_are_50_requests_in_the_server(server):
    slow = json.dumps(ENDLESS | {"max_tokens": 2000})
    with locust(server, "GrpcUser", "--users=50", "--run-time=20s", f"--parameters={slow}") as run:
        try:
            eventually(
                lambda: server.metric("requests_running") + server.metric("requests_waiting") >= 50,
                20,
            )
        finally:
            run.terminate()
            run.communicate()
    server.wait_until_idle()


def test_a_run_of_all_users_passes_and_reports_the_figures(server):
    code, report = locust_until(server, "ok", 100, "--users=9")
    assert code == 0, report
    for name in ("time to first token", "time between blocks", "tokens/s", "grpc", "http", "sync"):
        assert name in report
    counts = re.findall(r"^(grpc|http|sync| +Aggregated) [a-z -]*?(\d+) +0\(", report, re.M)
    *calls, total = (int(count) for _, count in counts)
    assert sum(calls) == total > 0  # the figures are no requests


@pytest.mark.parametrize(
    ("argument", "outcome", "reported"),
    [
        (f"--parameters={json.dumps(ENDLESS | {'timeout_s': 0.4})}", "deadline", "deadline"),
        ("--max-first-token-p95-ms=0.01", "ok", "time to first token"),
    ],
    ids=["an error inside a stream", "a threshold"],
)
def test_what_fails_a_run(server, argument, outcome, reported):
    code, report = locust_until(server, outcome, 9, "HttpStreamUser", "--users=3", argument)
    assert reported in report
    assert code == 1


@pytest.mark.parametrize(
    ("tokens", "is_whole", "verdict"),
    [
        ([5] * 32, True, "right"),
        ([5] * 8, False, "right"),
        ([5] * 8, True, "WRONG"),
        ([5] * 33, True, "WRONG"),
        ([5] * 17 + [6] * 15, True, "near-tie"),
        ([6] * 32, True, "WRONG"),
    ],
)
def test_the_soak_excuses_only_a_tie_where_the_answers_part(tokens, is_whole, verdict):
    def entry(gap):
        return TokenLogprob(5, "", 0, 0, [TokenChoice(5, "", 0), TokenChoice(6, "", -gap)])

    entries = [entry(1e-6 if position == 20 else 1) for position in range(32)]
    alone = Completion([Sample("", [5] * 32, "length", entries)], 1, None)
    assert Case([], {}, alone).judge(tokens, is_whole=is_whole) == verdict


def test_a_minute_of_the_soak():
    assert soak(60, min_requests=500, reloads=3) == []


def test_a_soak_with_images(tmp_path):
    def make(client, count):
        cases = []
        for seed in range(45):
            messages = pictures.shown(pictures.noise(48, 48, seed % 12), f"what is {seed}?")
            options = {"max_tokens": 32, "seed": seed, "diffusion_max_steps": 3}
            alone = client.generate(messages, logprobs=2, **options)
            cases.append(Case(messages, options | {"priority": seed % 3}, alone))
        return cases

    flags = [f"--model={pictures.gemma(tmp_path).folder}", "--max-total-tokens=1024"]
    # Memory rises for the first 700 requests or so, until the allocator has seen the worst pass.
    assert soak(15, 2000, flags, make) == ["drafts were accepted"]  # none was asked for


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_soak_with_an_approximate_cache(tmp_path, cache):
    def make(client, count):
        cases = []
        for seed in range(30):
            prompt = f"question {seed}" * (1 + seed % 3)
            options = {"max_tokens": 16, "diffusion_canvas_length": 8, "ignore_eos": True}
            options |= {"algorithm": "low_confidence", "threshold": 1}
            alone = client.generate(prompt, logprobs=2, **options)
            options |= {"priority": seed % 3, "draft_states": seed % 4}
            cases.append(Case(prompt, options, alone))
        return cases

    families.llada(tmp_path)
    flags = [f"--model={tmp_path}", f"--approximate-cache={cache}", "--max-total-tokens=768"]
    assert soak(10, 2000, flags, make) == []


def test_a_benchmark_in_which_a_pass_fails_gives_no_figure(monkeypatch):
    def fails_once_and_answers():
        with Engine() as engine:
            failures = [ValueError()]

            def fails_once(*arguments, launch=engine.worker.launch):
                if failures:
                    raise failures.pop()
                return launch(*arguments)

            engine.worker.launch = fails_once
            assert all(engine.tokens([ask("a", max_tokens=1), ask("b", max_tokens=1)]))

    def fails_in_a_server():
        body = {"text_input": "x", "algorithm": "faulty", "fault": "exception"}
        with serve("--plugins=load.faulty_plugin") as server:
            WEB.post(f"{server.http}/v2/models/dllm/generate", json=body)

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for part in (fails_once_and_answers, fails_in_a_server):
        with pytest.raises(RuntimeError, match="passes or requests failed"):
            without_faults(part)


def test_the_step_benchmark_replays_the_same_batches_however_slow_a_pass_is(monkeypatch):
    rng, adapt = random.Random(0), Fairness.adapt_prompt_budget

    def at_random(fairness, prompt_rows, seconds):
        adapt(fairness, prompt_rows, rng.choice([0.001, 0.5]) if prompt_rows else 0)

    monkeypatch.setattr(Fairness, "adapt_prompt_budget", at_random)
    assert len(without_faults(step.host_ms, 64, "greedy", 2)) == 2
