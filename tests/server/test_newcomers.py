"""`sweep`, and the small things that a newcomer meets."""

import csv
import json
import os
import re
import shlex

import pytest
from PIL import Image

from dllm_backend import LLM
from dllm_backend.check.sweep import Trial, _verdict, is_right
from support import checkpoints
from support.server import run_cli
from training.tasks import unseen_examples


def rows_of(output):
    rows = re.findall(r"^(\S.*?) +([\d.]+)% +([\d.]+) +\d+$", output, re.M)
    return {label: (float(quality), float(speed)) for label, quality, speed in rows}


def test_sweep_names_the_fastest_setting_that_loses_nothing(tmp_path):
    examples = unseen_examples(100)
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows([("Prompt", "Expected"), *examples.items()])
    flags = "--input", tmp_path / "in.csv", "--plot", tmp_path / "a.png", "--max-tokens=32"
    result = run_cli(
        "sweep", "bundled:toy", *flags, "--try=low_confidence", "--try=joint_threshold"
    )
    rows = rows_of(result.stdout)
    reference = rows["low_confidence threshold=1"]
    assert len(rows) == 15 and reference[1] <= 1 and min(rows.values())[0] < reference[0]
    best = re.search(r"loses nothing: (.*), with", result.stdout)[1]
    assert rows[best][1] == max(speed for right, speed in rows.values() if right >= reference[0])
    assert "too few" not in result.stdout and Image.open(tmp_path / "a.png").width > 500

    _, algorithm, _, config = shlex.split(re.search("--algorithm .*", result.stdout)[0])
    with LLM(algorithm=algorithm, algorithm_config=json.loads(config)) as llm:
        answers = llm.generate([{"prompt": own} for own in examples], max_tokens=32)
    assert (
        sum(own.text == right for own, right in zip(answers, examples.values(), strict=True))
        == rows[best][0]
    )


def test_sweep_without_answers_and_with_too_few_prompts(tmp_path):
    (file := tmp_path / "in.txt").write_text("spell 987654321\nsort q c x a m z b t f k\n")
    output = run_cli("sweep", "bundled:toy", "--input", file, "--max-tokens=24").stdout
    rows = rows_of(output)
    assert rows["low_confidence threshold=1"][0] == 100 and "Same" in output
    assert {"factor factor=2", "entropy_bound entropy_bound=1"} < rows.keys()
    assert "2 prompts are too few to tell" in output
    (file := tmp_path / "in.jsonl").write_text('{"prompt": "a", "expected": 1}\n{"prompt": "b"}')
    assert "line 2 has no expected" in run_cli("sweep", "bundled:toy", "--input", file).stderr


@pytest.mark.parametrize(
    ("text", "expected", "verdict"),
    [
        ("So it is 1,200.", "1200", True),
        ("12, not 3", "12", False),
        (" Paris.\n", "paris", True),
        ("a b c", "a b", False),
    ],
)
def test_what_counts_as_right(text, expected, verdict):
    assert is_right(text, expected) == verdict


def test_answers_that_break_and_mend_widen_the_margin():
    before, after = [True] * 150 + [False] * 50, [False] * 20 + [True] * 150 + [False] * 30
    trials = (Trial({"algorithm": "a"}, own, 1, 1) for own in (after, before))
    assert "200 prompts are too few to tell: a loss of 5%" in list(_verdict(*trials))[-1]


def test_vllms_flags_work_or_point_to_ours(tmp_path):
    assert (
        run_cli("export", tmp_path, "-tp", 2, "--max-num-seqs", 3, "--enable-lora").returncode == 0
    )
    stored = json.loads((tmp_path / "dllm/1/model.json").read_text())
    assert stored == {"tensor_parallel_size": 2, "max_running_requests": 3, "enable_lora": True}
    assert "use --no-cuda-graphs" in run_cli("serve", "--enforce-eager").stderr
    assert "--http-port and --openai-port are both 8000" in run_cli("serve", "--port", 8000).stderr


def test_chat_has_help_and_set():
    lines = "/help\n/set max_tokens=1\nspell 21\n/clear\n/set max_tokens=\nspell 21\n/hlep\n"
    result = run_cli("chat", "--model", "bundled:toy", input=lines)
    assert "/set KEY=VALUE" in result.stdout and "/help" in result.stderr
    assert result.stdout.endswith('{"max_tokens": 1}\ntwenty\n{}\ntwenty one\n')


def test_a_download_shows_its_bytes(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    result = run_cli("plan", checkpoints.SMOLLM, env=environment)
    assert re.search(r"downloaded \d+ of \d+ MB", result.stderr) and "It fits" in result.stdout
    assert not list(tmp_path.rglob("*.safetensors"))
