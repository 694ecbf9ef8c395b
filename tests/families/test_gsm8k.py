import hashlib
import json
from decimal import Decimal

import httpx
import pytest

from dllm_backend import Settings, StartupError
from dllm_backend.check import gsm8k
from support import checkpoints
from support.engine import Engine, ask, user
from support.server import run_cli

QUESTIONS = ["What is 2 + 2?", "Tom has 3 apples and buys 4. How many has he now?"]
LINE = json.dumps({"question": "é?", "answer": "2 * 500 = <<2*500=1000>>1,000\n#### 1,000"})


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"So 3 + 4 = \boxed{7}, in 2 steps.", "7"),
        (r"\boxed{\$1{,}250.00}", "1250"),
        (r"\boxed{5} no: \boxed{\text{-3}}", "-3"),
        (r"It is 12. \boxed{}", "12"),
        ("She earns $1,250.50.", "1250.5"),
        ("pages 10-12", "12"),
        ("#### -10", "-10"),
        ("I don't know.", None),
    ],
)
def test_the_final_number(text, number):
    assert gsm8k.final_number(text) == (number and Decimal(number))


def test_the_command_scores_smollm_beside_its_published_figure(tmp_path):
    """The file's first answer is the model's own, and its second is not."""
    with Engine(checkpoints.SMOLLM) as engine:
        outputs = engine.run([ask(user(q + gsm8k.INSTRUCTION), max_tokens=40) for q in QUESTIONS])
    answers = [gsm8k.final_number(outputs[0].samples[0].text), 987654]
    lines = [
        {"question": q, "answer": f"#### {a}"} for q, a in zip(QUESTIONS, answers, strict=True)
    ]
    (file := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, lines * 2)))
    options = "--questions", file, "--limit", 2, "--max-tokens", 40
    result = run_cli("gsm8k", checkpoints.SMOLLM, *options)
    assert result.returncode == 0, result.stderr
    assert "GSM8K: 50.0 (1 of 2;" in result.stdout
    assert "Published: 1.4 for SmolLM2-135M-Instruct" in result.stdout


def test_a_file_from_windows_reads_the_same_and_a_bad_line_is_named(tmp_path):
    (file := tmp_path / "test.jsonl").write_text(f"{LINE}\n\n", "utf-8-sig", newline="\r\n")
    assert gsm8k.read_problems(file) == [("é?", 1000)]
    for text, named in ((f"{LINE}\n{{}}", "line 2 of"), ("\n", "holds no question")):
        file.write_text(text)
        with pytest.raises(StartupError, match=named):
            gsm8k.score(Settings(), file, None, None)


def test_the_download_must_be_the_test_set(monkeypatch):
    response = httpx.Response(200, text=LINE, request=httpx.Request("GET", gsm8k.TEST_SET))
    monkeypatch.setattr(httpx, "get", lambda *_, **__: response)
    with pytest.raises(StartupError, match=r"not GSM8K's test set.*--questions"):
        gsm8k.read_problems(None)
    monkeypatch.setattr(gsm8k, "TEST_SET_SHA256", hashlib.sha256(response.content).hexdigest())
    assert gsm8k.read_problems(None) == [("é?", 1000)]
