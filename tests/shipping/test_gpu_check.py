import re
import subprocess
import sys

from support.server import ROOT


def make(*arguments):
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_part_runs_in_the_rehearsal(tmp_path):
    result = make(f"ARGS=--rehearse --wheels {tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    for line in ("2 passed", "--no-overlap: 8 answers right", "2 at once: top-p", "aten::"):
        assert line in result.stdout
    assert "2 at once: int4" in result.stdout
    errors = dict(re.findall(r"\d  ([a-z][\w' ]+), error (\S+)%", result.stdout))
    assert len(errors) == 5 and max(map(float, errors.values())) < 1


def test_without_a_gpu_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = make(f"ARGS=--wheels {tmp_path}")
    assert result.returncode and "needs a GPU" in result.stderr
