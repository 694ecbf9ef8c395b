"""The rules that SGLang lacks, against their definitions. tests/with_sglang has the others."""

import pytest
import torch

from dllm_backend.algorithms.entropy_bound import EntropyBound
from dllm_backend.algorithms.factor import Factor
from dllm_backend.algorithms.fixed_steps import FixedSteps
from support.stepping import MASK, history

CONFIDENCE = [0.6, 0.99, 0.8, 0.999, 0.7, 0.9]
# Each slot chooses between tokens 2 and 3. Entropies: .673 .056 .500 .008 .611 .325
LOGITS = torch.tensor([[0, 0, p, 1 - p] for p in CONFIDENCE]).log()


@pytest.mark.parametrize(
    ("rule", "pass_of_each_slot"),
    [
        (Factor(), [3, 1, 1, 1, 2, 1]),
        (Factor(factor=0.1), [5, 1, 3, 1, 4, 2]),
        (Factor(factor=0, sub_block_size=3), [3, 1, 2, 4, 6, 5]),
        (EntropyBound(), [4, 1, 2, 1, 3, 1]),
        (EntropyBound(entropy_bound=0.55, ranking="margin"), [3, 1, 1, 1, 2, 1]),
        (EntropyBound(entropy_bound=0, ranking="confidence"), [6, 2, 4, 1, 5, 3]),
        (FixedSteps(steps=4), [4, 1, 2, 1, 3, 2]),
        (FixedSteps(), [6, 2, 4, 1, 5, 3]),
        (FixedSteps(steps=2, schedule="linear_time"), [2, 1, 2, 1, 2, 2]),
    ],
)
def test_the_order_in_which_slots_settle(rule, pass_of_each_slot):
    seen = history(rule, [MASK] * 6, lambda _: LOGITS, 4)
    assert [1 + column.count(MASK) for column in zip(*seen, strict=True)] == pass_of_each_slot
    assert seen[-1] == [2] * 6
