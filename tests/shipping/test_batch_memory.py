"""A batch's memory does not grow with its lines. The model is a stand-in, to be quick."""

import subprocess
import sys

import pytest

RUN = """
import json, sys
from dllm_client import Completion, Sample, Unavailable
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.results import ResultFile
from dllm_client.commands.batch.run import Batch
from dllm_client.commands.batch.tasks import Options
from dllm_client.commands.target import Target

async def send(inputs):
    if "late" in inputs.get("text_input", "") and sys.argv[3] == "first":
        raise Unavailable("deadline: too late")
    text = json.dumps({"model": "m" * 400, "fingerprint": "f", "parameters": []})
    yield Completion([Sample(text, [], "stop", [])], 1, None)

batch = Batch(read_lines(sys.argv[1]), ResultFile(sys.argv[2]), Options(str))
failed = batch.run(Target(None, send), 32)
print(failed, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
FORMS = {  # the opening, each further line, and the end
    "in.jsonl": ('"late"\n', '{"prompt": "%s"}\n', ""),
    "in.json": ('["late"', ',{"prompt": "%s"}', "]"),
    "in.tsv": ("prompt\tn\nlate\t1\n", "%s\t1\n", ""),
}


@pytest.mark.parametrize(
    ("name", "lines", "output"),
    [("in.jsonl", 200_000, "out"), ("in.json", 30_000, "out.gz"), ("in.tsv", 30_000, "out")],
)
def test_running_and_resuming(tmp_path, name, lines, output):
    def peaks_mb(count):
        opening, line, end = FORMS[name]
        with (tmp_path / name).open("w") as file:
            file.writelines([opening, *[line % ("x" * 950)] * count, end])
        for run, failed in (("first", 1), ("second", 0)):
            command = [sys.executable, "-c", RUN, name, output, run]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.stdout.startswith(f"{failed} "), done.stderr
            assert f"{count + 1} results" in done.stderr
            yield int(done.stdout.split()[1]) / 1024
        for file in tmp_path.iterdir():
            file.unlink()

    few, many = max(peaks_mb(1000)), max(peaks_mb(lines))
    assert many < few + 15
