import json
import subprocess
import sys

import pytest

from load.gpu import __main__ as gpu_check
from load.gpu import models
from support.server import ROOT


def make(folder, arguments):
    arguments += f" --packages {folder}/none --output {folder}"
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.timeout(500)
def test_every_usual_part_runs_in_the_rehearsal_and_leaves_its_figures(tmp_path):
    result = make(tmp_path, "--rehearse")
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert "2 passed" in (tmp_path / "log.txt").read_text()
    assert figures["serving"]["--overlap"]["right answers"] == 120
    layers = figures[f"layers of {' '.join(gpu_check.USUAL_MODELS)}"]
    for name in gpu_check.USUAL_MODELS:
        assert 0 < layers[name]["error"] < 0.1 * layers[name]["spread"]
        speed = figures[f"speed of {name}"]
        assert speed["2 at once"]["ms_per_pass"] > 0
        assert any(len(choice["timings"]) > 1 for choice in speed["choices"])


def test_one_part_can_run_alone_and_a_failure_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    result = make(tmp_path, "--rehearse tests")
    assert result.returncode and "no-such-option" in result.stdout
    assert json.loads((tmp_path / "figures.json").read_text())["verdicts"] == {"tests": "failed"}


def test_without_a_gpu_it_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = make(tmp_path, "")
    assert result.returncode and "needs a GPU" in result.stderr


def test_the_shapes_have_the_published_numbers_of_weights():
    billions = {name: round(model.stored_bytes / 2e9, 1) for name, model in models.MODELS.items()}
    assert billions.keys() == set(gpu_check.MODELS)
    assert (billions["sdar-8b"], billions["llada2-mini"]) == (8.2, 16.3)
    assert billions["diffusion-gemma"] == 25.3  # without its vision tower
