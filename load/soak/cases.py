"""The soak's requests, each with the answer that it gets alone."""

import random
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from dllm_client import Client, Completion
from load.soak.changes import ADAPTERS
from training.tasks import draw_example

POOL_TOKENS = 768
BLOCK = 8  # of the bundled model
# Admission foresees short answers so well that they are hardly ever preempted. This one takes a
# block per pass, up to twice the maximum that is reserved for an answer.
LONG_ANSWER = {
    "algorithm": "low_confidence",
    "threshold": 0,
    "diffusion_canvas_length": BLOCK,
    "ignore_eos": True,
    "max_tokens": POOL_TOKENS // 2,
}
CASES_PER_LONG_ANSWER = 40
PLAIN_PER_MIXED = 4  # short ones with the usual parameters, which fill the passes cheaply
NEAR_TIE = 1e-4
ALGORITHMS = ["low_confidence", "joint_threshold", "entropy_bound", "factor", "fixed_steps"]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
GRAMMARS: list[dict[str, Any]] = [
    {"regex": "[a-z ]+"},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}},
    {"tools": [TOOL], "tool_choice": "required"},
]
EXTRAS: list[dict[str, Any]] = [
    *[{}] * 8,
    *GRAMMARS,
    {"ignore_eos": True},
    {"temperature": 0.7, "seed": 1},
    {"temperature": 1, "seed": 2, "top_p": 0.9, "n": 3},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {70: 5}},
    {"stop": ["hundred", " d"]},
    {"prompt_logprobs": 1, "diffusion_canvas_length": BLOCK},
    {"template": "{{2}} and{{2}}", "diffusion_canvas_length": BLOCK},
    {"suffix": " seven", "max_tokens": 2, "diffusion_canvas_length": BLOCK},
]
CASES_PER_MANY_SAMPLES = 101
MANY_SAMPLES = {"temperature": 1, "seed": 3, "n": 24, "max_tokens": 8}
TOLERANCE = 1e-3  # in a score or an embedding, which are not rounded to a token


@dataclass(frozen=True)
class Case:
    prompt: str | list[dict[str, Any]]
    parameters: dict[str, Any]
    alone: Completion
    texts: list[str] = field(default_factory=list)  # to embed
    vectors: list[list[float]] = field(default_factory=list)

    def judge(self, tokens: list[int], *, is_whole: bool, sample: int = 0) -> str:
        own = self.alone.samples[sample]
        if tokens == (own.token_ids if is_whole else own.token_ids[: len(tokens)]):
            return "right"
        # Only a tie in the first block that differs can explain the difference.
        pairs = enumerate(zip_longest(tokens, own.token_ids))
        parting = next(i for i, (a, b) in pairs if a != b)
        nearby = own.logprobs[max(0, parting - BLOCK + 1) : parting + BLOCK]
        gaps = [e.alternatives[0].logprob - e.alternatives[-1].logprob for e in nearby]
        return "near-tie" if any(0 < gap < NEAR_TIE for gap in gaps) else "WRONG"

    def judge_whole(self, answer: Completion) -> str:
        verdicts = {
            self.judge(own.token_ids, is_whole=True, sample=index)
            for index, own in enumerate(answer.samples)
        }
        if verdicts != {"right"}:
            return min(verdicts)
        is_same = _words(answer) == _words(self.alone)
        return judge_numbers(_scores(answer), _scores(self.alone)) if is_same else "WRONG"


def judge_numbers(found: list[Any], expected: list[Any]) -> str:
    is_close = len(found) == len(expected) and np.allclose(found, expected, atol=TOLERANCE)
    return "right" if is_close else "WRONG"


def _words(answer: Completion) -> list[object]:
    return [
        (s.text, s.finish_reason, [c["function"] for c in s.tool_calls]) for s in answer.samples
    ]


def _scores(answer: Completion) -> list[float]:
    return [entry.logprob for entry in answer.prompt_logprobs if entry]


def make_cases(client: Client, count: int) -> list[Case]:
    rng = random.Random(0)
    cases = []
    turns = [draw_example(rng, held_out=True) for _ in range(4)]
    for number in range(count):
        messages = []
        for prompt, answer in turns[rng.randrange(3) :][: rng.randrange(3)]:
            messages += [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": answer},
            ]
        messages.append({"role": "user", "content": draw_example(rng, held_out=True)[0]})
        extra = rng.choice(EXTRAS) if number % CASES_PER_MANY_SAMPLES else MANY_SAMPLES
        parameters = {
            "algorithm": rng.choice(ALGORITHMS),
            "diffusion_canvas_length": rng.choice([BLOCK, BLOCK, BLOCK, 4, 3]),
            "max_tokens": rng.choice([3, 24, 40]),
            "priority": rng.randrange(3),
        } | (extra if number % CASES_PER_LONG_ANSWER != 1 else LONG_ANSWER)
        if number % 3 == 0:
            parameters["lora_name"] = rng.choice(ADAPTERS)
        if "tools" in parameters:
            messages = messages[-1:]  # the tools' description takes most of the pool as it is
        # This prompt's five tokens leave room for the suffix in their block.
        question = f"<|user|>spell {number % 10}<|assistant|>"
        asked = question if "suffix" in parameters else messages
        alone = client.generate(asked, logprobs=2, **parameters)
        drafts = rng.choice([0, "auto"] if extra in GRAMMARS else [0, 0, "auto", 1, 3, 7])
        texts = [message["content"] for message in messages]
        vectors = client.embed(texts)
        cases.append(Case(asked, parameters | {"draft_states": drafts}, alone, texts, vectors))
    return cases + PLAIN_PER_MIXED * [_plain_case(client, number) for number in range(count)]


def _plain_case(client: Client, number: int) -> Case:
    messages = [{"role": "user", "content": f"parity {number}"}]
    parameters = {"algorithm": "low_confidence", "max_tokens": BLOCK}
    return Case(messages, parameters, client.generate(messages, logprobs=2, **parameters))
