"""Every family, and requests that between them use every built-in algorithm and option."""

import json
from pathlib import Path

from support import checkpoints, families
from support.engine import ask
from support.oracle import random_prompt

MAKERS = [checkpoints.sdar, checkpoints.llama, families.sdar_moe, families.llada2, families.llada22]
MAKERS += [families.a2d, families.fast_dllm, families.nemotron, families.dream, families.llada]
FAMILIES = {make.__name__: make for make in [*MAKERS, families.diffusion_gemma]}
# These differ from one of those only in their declarations, so fewer tests take them all.
KIN = {
    "llada_moe": families.llada_moe,
    "llada_moe2": families.llada_moe2,
    "illada": families.illada,
    "stable_diffcoder": families.stable_diffcoder,
    "nemotron_decision": families.nemotron_decision,
    "qwen2-mdlm": families.a2d_qwen2,
    "llama-bd3lm": families.a2d_llama,
}
MASK_RULES = [
    {"algorithm": "low_confidence", "threshold": 0.3},
    {"algorithm": "low_confidence", "threshold": 0},
    {"algorithm": "fast_diffuser", "threshold": 0.4},
    {"algorithm": "factor", "factor": 2},
    {"algorithm": "fixed_steps", "steps": 3, "ranking": "margin"},
    {"algorithm": "entropy_bound", "entropy_bound": 2},
    {"algorithm": "joint_threshold", "max_post_edit_steps": 2, "penalty_lambda": 1},
]
RULES = {
    "llama": [{}],
    "diffusion_gemma": [{"steps": 3}, {"steps": 1}],
    "nemotron": [*MASK_RULES, {"algorithm": "self_speculation"}, {"algorithm": "jacobi"}],
    "llada22": [*MASK_RULES, {"algorithm": "joint_threshold_indel", "max_post_edit_steps": 2}],
}
SAMPLING = [{"temperature": 0}, {"temperature": 0.9, "seed": 7, "top_p": 0.9, "top_k": 50}]
OPTIONS = [
    {"stop_token_ids": list(range(5, 45))},
    {"stop_token_ids": list(range(5, 200)), "min_tokens": 7, "logprobs": 2},
    {"logprob_token_ids": [5, 6, 7], "diffusion_constrained": True},
]


def requests_for(family):
    rules = RULES.get(family, MASK_RULES)
    sampling = [{"seed": 1}, {"temperature": 2, "seed": 7}] if "gemma" in family else SAMPLING
    cases = [rule | own for rule in rules for own in sampling]
    cases += [rules[0] | sampling[0] | options for options in OPTIONS]
    return [
        ask(random_prompt(1 + 7 * index % 23, index), max_tokens=19, **case)
        for index, case in enumerate(cases)
    ]


def released_cases(family):
    """Requests, and the tokens that the first release answered them with."""
    lines = (Path(__file__).parents[1] / "stored/answers-0.1.jsonl").read_text().splitlines()
    cases = [case for case in map(json.loads, lines) if case["family"] == family]
    for case in list(cases):
        parameters = case["request"]["sampling_parameters"]
        parameters["confidence"] = "sampled"  # as it was then
        if parameters.get("algorithm") == "joint_threshold_indel" and parameters["temperature"]:
            cases.remove(case)  # that release edited with the drawn token, unlike the authors
    for case in cases if family == "diffusion_gemma" else ():
        # That release stopped at Gemma's usual ids whatever the vocabulary, so ask for those.
        parameters = case["request"]["sampling_parameters"]
        stops = [*parameters.get("stop_token_ids", []), 1, 50, 106]
        parameters |= {"ignore_eos": True, "stop_token_ids": stops}
    return [case["request"] for case in cases], [case["token_ids"] for case in cases]
