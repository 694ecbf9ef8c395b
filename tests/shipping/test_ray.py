"""Data sets on a real Ray cluster of two nodes."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from dllm_backend import StartupError
from load.fleet import ray_cluster
from support.engine import user
from support.server import ROOT
from training.tasks import number_words


@pytest.fixture(scope="module")
def ray():
    with ray_cluster([2, 1]) as cluster:
        import ray.data

        import dllm_backend.ray

        ray.generate, ray.address = dllm_backend.ray.generate, cluster.address
        yield ray


def actors():
    ours = psutil.Process().children(recursive=True)
    named = (own for own in psutil.process_iter(["cmdline"]) if own in ours)
    return [own for own in named if re.search("ray::.*Replica", str(own.info["cmdline"]))]


def test_an_actor_dies_and_no_row_is_lost_or_doubled(ray):
    rows = ray.data.range(600, override_num_blocks=1).map(
        lambda row: row | {"prompt": f"spell {row['id']}"}
    )
    slow = {"algorithm": "faulty", "delay": 0.03}
    options = {"plugins": ["load.faulty_plugin"], "max_running_requests": 8}
    options["ray_options"] = {"runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}}
    found, killed = [], None
    answers = ray.generate(rows, replicas=2, parameters=slow, **options)
    for row in answers.iter_rows():
        found.append(row)
        if len(found) == 100:
            killed, other = actors()
            assert killed.ppid() != other.ppid()  # each node has one
            killed.kill()
    assert re.search(
        r"Operator \d+ MapBatches\(Replica\): 150 tasks", answers.stats()
    )  # small ones
    assert sorted(row["id"] for row in found) == list(range(600))
    assert all(row["text"] == " ".join(number_words(row["id"])) for row in found)


def test_rows_are_read_as_a_batch_files_and_a_bad_one_costs_no_other(ray):
    rows = [
        {"prompt": "spell 21", "text": "mine", "labels": b"data"},
        {"prompt": "spell 21", "max_tokens": 1},
        {"messages": user("sort b a"), "sampling_parameters": {"logprobs": 1}},
        {"text_input": "<|user|>spell 3<|assistant|>", "sampling_parameters": {"n": 2}},
        {"prompt": "spell 1", "sampling_parameters": {"top_p": 7.0}},
        {"prompt": None},
    ]
    keys = {key: None for row in rows for key in row}
    dataset = ray.data.from_items([keys | row | {"id": i} for i, row in enumerate(rows)])
    found = ray.generate(dataset, parameters={"max_tokens": 8}).take_all()
    found.sort(key=lambda row: row["id"])
    assert [row["text"] for row in found] == ["twenty one", "twenty", "a b", "three", None, None]
    assert (found[0]["input_text"], found[0]["labels"]) == ("mine", b"data")
    assert json.loads(found[2]["samples"])[0]["logprobs"][0]["token"] == "a"
    assert len(json.loads(found[3]["samples"])) == 2
    assert "top_p" in found[4]["error"] and "exactly one of" in found[5]["error"]
    with pytest.raises(StartupError, match="max_total_token"):
        ray.generate(dataset, max_total_token=5)


def test_an_actor_takes_a_gpu_for_each_rank(ray, monkeypatch):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 8, "GPU": 4}}])
    dataset = ray.generate(ray.data.range(1), tensor_parallel_size=2)
    assert dataset._logical_plan.dag.ray_remote_args["num_gpus"] == 2


def test_the_docs_example(ray):
    page = (ROOT / "docs/scaling.md").read_text()
    code, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.S).groups()
    environment = os.environ | {"RAY_ADDRESS": ray.address}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert printed in output
