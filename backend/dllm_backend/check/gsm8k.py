"""`dllm-triton gsm8k`: a model's score on grade-school maths, beside the one its authors give.

The questions are OpenAI's GSM8K (Cobbe et al., 2021; MIT licence).
"""

import hashlib
import json
import math
import re
import sys
import time
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import httpx

from dllm_backend.engine import loading
from dllm_backend.engine.engine import Engine
from dllm_backend.errors import StartupError
from dllm_backend.settings import Settings

TEST_SET = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl"
)
TEST_SET_SHA256 = "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14"
INSTRUCTION = "\nSolve this step by step, and put the final number in \\boxed{}."
NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)")
LATEX_SPACING = re.compile(r"\{,\}|,\\!|\\[,!$]")
REPORT_EVERY = 100
# By the model's name: the score, and where and how it was measured.
PUBLISHED = {
    "SDAR-1.7B-Chat": (80.1, "SDAR's README; greedy, 4 steps a block"),
    "SDAR-4B-Chat": (89.9, "SDAR's README; greedy, 4 steps a block"),
    "SDAR-8B-Chat": (91.3, "SDAR's README; greedy, 4 steps a block"),
    "SDAR-30B-A3B-Chat": (91.4, "SDAR's README; greedy, 4 steps a block"),
    "LLaDA-8B-Instruct": (78.6, "LLaDA's EVAL.md; 256 tokens in blocks of 8"),
    "LLaDA2.0-mini": (94.24, "LLaDA2.0's report; threshold 0.95"),
    "LLaDA2.0-flash": (96.06, "LLaDA2.0's report; threshold 0.95"),
    "Dream-v0-Instruct-7B": (81.0, "Dream's paper, as quoted by others; 256 tokens"),
    "Fast_dLLM_v2_1.5B": (62.0, "Fast-dLLM v2's paper; threshold 1"),
    "Fast_dLLM_v2_7B": (83.7, "Fast-dLLM v2's paper; threshold 1"),
    "Qwen3-0.6B-diffusion-bd3lm-v0.1": (46.3, "dllm's README; 256 tokens"),
    "Qwen3-0.6B-diffusion-mdlm-v0.1": (29.3, "dllm's README; 256 tokens in one block"),
    "Nemotron-Labs-Diffusion-3B": (88.40, "its report; diffusion mode"),
    "Nemotron-Labs-Diffusion-8B": (93.03, "its report; diffusion mode"),
    "diffusiongemma-26B-A4B-it": (95.8, "its report, as quoted by others; no thinking"),
    "SmolLM2-135M-Instruct": (1.4, "its model card; 5-shot"),
}


class Problem(NamedTuple):
    question: str
    answer: Decimal


def score(settings: Settings, file: Path | None, limit: int | None, max_tokens: int | None) -> None:
    if limit is not None and limit < 1:
        raise StartupError(f"--limit is {limit}: it must be at least 1")
    problems = read_problems(file)[:limit]
    worker, build = loading.load(settings)
    if max_tokens is None:  # under full attention every pass pays for all of them
        max_tokens = 256 if build.info.layout.context == "full" else 1024
    started, right, cut, tokens = time.monotonic(), 0, 0, 0
    requests = (build.build(_request(problem.question, max_tokens)) for problem in problems)
    with Engine.local(worker, settings) as engine:
        for done, (index, message) in enumerate(engine.messages(requests), 1):
            if message.type == "error":
                raise StartupError(f"a question failed: {message.data}")
            (sample,) = message.data.samples
            right += final_number(sample.text) == problems[index].answer
            cut += sample.finish_reason == "length"
            tokens += len(sample.token_ids)
            if done % REPORT_EVERY == 0 or done == len(problems):
                print(f"{done} of {len(problems)} answered", file=sys.stderr)

    count, share = len(problems), right / len(problems)
    error_bar = 100 * math.sqrt(share * (1 - share) / count)
    print(
        f"GSM8K: {100 * share:.1f} ({right} of {count}; standard error {error_bar:.1f}), zero-shot"
    )
    print(f"Published: {_published(loading.open_model(settings)[0].published_name)}")
    speed = tokens / (time.monotonic() - started)
    print(f"{cut} answers reached --max-tokens {max_tokens}; {speed:.0f} tokens/s")


def read_problems(file: Path | None) -> list[Problem]:
    try:
        text = file.read_text("utf-8-sig") if file else _download()
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"can't read {file} as UTF-8 text: {error}") from None
    problems = []
    for number, line in enumerate(text.split("\n"), 1):
        match _parsed(line):
            case {"question": str(question), "answer": str(solution)} if (
                answer := final_number(solution)
            ) is not None:
                problems.append(Problem(question, answer))
            case _ if line.strip():
                raise StartupError(
                    f"line {number} of {file} is not JSON with a question, and an answer that "
                    "ends in a number"
                )
    if not problems:
        raise StartupError(f"{file} holds no question")
    return problems


def final_number(text: str) -> Decimal | None:
    """The first number after the last box, or else the last one of the text."""
    text = LATEX_SPACING.sub("", text)
    *earlier, last = text.split("\\boxed")
    numbers = (NUMBER.findall(last)[:1] if earlier else []) or NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def _request(question: str, max_tokens: int) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": question + INSTRUCTION}],
        "sampling_parameters": {"max_tokens": max_tokens, "seed": 0},
    }


def _published(model: str) -> str:
    for name, (figure, source) in PUBLISHED.items():
        if PurePath(model).name.lower().rpartition("--")[2] == name.lower():
            return f"{figure} for {name} ({source}), with prompts of its own"
    return "we know of no score for a model of this name"


def _parsed(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None


def _download() -> str:
    way_out = f"fetch {TEST_SET} yourself, and name the file with --questions"
    try:
        content = httpx.get(TEST_SET, follow_redirects=True).raise_for_status().content
    except httpx.HTTPError as error:
        raise StartupError(f"can't download GSM8K ({type(error).__name__}); {way_out}") from None
    if hashlib.sha256(content).hexdigest() != TEST_SET_SHA256:
        raise StartupError(f"the download is not GSM8K's test set; {way_out}")
    return content.decode()
