"""Nearly greedy settings give nearly greedy answers."""

import pytest
import torch

from dllm_backend.algorithms.joint_threshold_indel import JointThresholdInDel
from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.request import Sampling
from support import checkpoints, families
from support.engine import Engine, ask
from support.oracle import random_prompt
from support.stepping import MASK, steps

NEARLY_GREEDY = [
    {"temperature": 1e-4},
    {"temperature": 1, "top_k": 1},
    {"temperature": 1, "top_p": 1e-6},
    {"temperature": 1, "min_p": 1},
]
ON_MASKS = ["low_confidence", "fast_diffuser", "factor", "entropy_bound", "fixed_steps"]


def test_roberta_at_a_coding_clients_temperature():
    def answer(**parameters):
        output = engine.one("The history of Rome is", max_tokens=12, seed=0, **parameters)
        return output.samples[0].text, output.stats.passes

    with Engine(checkpoints.ROBERTA) as engine:
        greedy = answer()
        assert greedy[0] == " a story of love, war, betrayal, and triumph."
        assert answer(temperature=0.01) == answer(temperature=1, top_k=1) == greedy
        assert answer(temperature=1, top_k=1, confidence="sampled")[1] == 1


@pytest.mark.parametrize(
    ("make", "algorithms"),
    [
        (families.llada22, [*ON_MASKS, "joint_threshold", "joint_threshold_indel"]),
        (families.nemotron, ["fast_diffuser", "jacobi", "self_speculation"]),
    ],
)
def test_every_algorithm(tmp_path, make, algorithms):
    with Engine(make(tmp_path).folder) as engine:
        for algorithm in algorithms:
            options = {"algorithm": algorithm, "max_tokens": 16, "ignore_eos": True, "seed": 0}
            greedy, *others = engine.tokens(
                [ask(random_prompt(9, 0), **options | own) for own in [{}, *NEARLY_GREEDY]]
            )
            assert others == [greedy] * len(others), algorithm


def test_a_low_temperature_does_not_make_renoise_sure(tmp_path):
    def passes(**parameters):
        options = {"max_tokens": 4, "steps": 12, "seed": 0, "ignore_eos": True}
        return engine.one(random_prompt(9, 0), **options, **parameters).stats.passes

    with Engine(families.diffusion_gemma(tmp_path).folder, overlap=False) as engine:
        assert passes(temperature=1e-4) == passes() == 12
        assert passes(temperature=1e-4, confidence="sampled", confidence_threshold=0.01) <= 12


@pytest.mark.parametrize("sampled_confidence", [False, True])
def test_llada_2_2_edits_with_the_best_token(sampled_confidence):
    logits = torch.tensor([1e-9, 1e-9, 1e-9, 1e-9, 0.6, 0.4]).log().repeat(32, 1)
    rule = JointThresholdInDel(delete_token_id=2, split_token_id=3)
    sampling = Sampling(0.7, sampled_confidence=sampled_confidence)
    seen = steps(rule, [MASK] * 32, lambda _: logits, Vocabulary(6, MASK), sampling)
    assert len(seen) <= 8 and seen[-1].tokens.tolist() == [[4] * 32]
