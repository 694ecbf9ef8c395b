import random
import tracemalloc

from dllm_backend.batch import Capacity
from dllm_backend.layout import Layout
from dllm_backend.request import Generation, GenerationRequest, SequenceSpec
from dllm_backend.scheduler.sequence import BranchedTokens, RequestState, Sequence
from support.fake_worker import MASK, FakeAlgorithm


def test_branched_tokens_read_as_a_list_does():
    rng, prompt = random.Random(0), list(range(7))
    tokens, expected = BranchedTokens(prompt), list(range(12))
    tokens.extend(expected[7:])
    assert (list(tokens), tokens[-1], len(prompt)) == (expected, 11, 7)
    bounds = [None, *range(-14, 15)]
    for _ in range(2000):
        part = slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, None, 2, -1]))
        assert tokens[part] == expected[part]


def test_128_samples_hold_a_long_prompt_and_its_cache_keys_once():
    prompt, capacity = [5] * 128_000, Capacity(9000, 16, 130_000, 64, 32, 128, False, MASK)
    sample = SequenceSpec(prompt, Layout("grid").pattern(4, len(prompt), 8))
    state = RequestState("r", GenerationRequest([sample] * 128, Generation(FakeAlgorithm(), 8)), 0)
    tracemalloc.start()
    sequences = [
        Sequence(state, sample, state.request.generation, capacity, shares_prompt=True)
        for _ in range(128)
    ]
    keys = [sequence.page_keys() for sequence in sequences]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(keys[0]) == 8000 and keys[-1][-1] is keys[0][-1]
    assert peak < 12e6  # 8 MB are each sample's references to the keys
