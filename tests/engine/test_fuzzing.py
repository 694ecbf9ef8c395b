"""Whatever a request holds, it gets an answer or INVALID_ARG. FUZZ_EXAMPLES makes it longer."""

import math
import os
from collections import Counter

import pytest
import tokenizers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dllm_backend import RequestError
from dllm_backend.inputs import builder
from dllm_backend.inputs.parameters import SamplingParameters
from dllm_backend.logits_processors.logit_bias import LogitBias
from dllm_backend.logits_processors.penalties import Penalties
from dllm_backend.settings import BUNDLED_MODEL
from support.checkpoints import END, MASK

DECODER = tokenizers.Tokenizer.from_file(str(BUNDLED_MODEL / "tokenizer.json"))
# These change which tokens are written, but not how an answer ends or is spelled.
PLAIN = {"max_tokens", "algorithm", "temperature", "top_p", "top_k", "seed", "n", "logprobs"}
TEXT = st.text(st.characters(exclude_categories=()), max_size=8) | st.sampled_from(
    [
        "",
        "1",
        "nan",
        "true",
        "{{2}}a",
        "a{{1}}",
        "<|end|>",
        "[a-c]+",
        "{}",
        "\ud800",
        "even",
        "margin",
    ]
)
NUMBERS = st.integers(-1, 9) | st.integers() | st.floats() | st.floats(0, 1) | st.booleans()
JSON = st.recursive(
    st.none() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=5,
)
IDS = st.lists(st.integers(0, 9), max_size=12)
OF_RULES = ["threshold", "edit_threshold", "steps", "factor", "sub_block_size", "ranking"]
OF_PROCESSORS = [*LogitBias.Parameters.model_fields, *Penalties.Parameters.model_fields]
NAMES = st.sampled_from(
    [*SamplingParameters.model_fields, *OF_PROCESSORS, *OF_RULES, "entropy_bound"]
)
ALGORITHMS = st.sampled_from(["joint_threshold", "factor", "fixed_steps", "entropy_bound", None])
MESSAGE = st.fixed_dictionaries({"role": st.just("user") | JSON, "content": TEXT | JSON})
PROMPTS = st.one_of(
    st.fixed_dictionaries({"text_input": st.just("sort b a") | TEXT}),
    st.fixed_dictionaries({"input_ids": IDS | JSON}),
    st.fixed_dictionaries({"messages": st.lists(MESSAGE, max_size=2) | JSON}),
    st.fixed_dictionaries({"embedding_request": st.fixed_dictionaries({"input": JSON}) | JSON}),
)


def test_any_request_is_answered_or_refused(bundled):
    seen = Counter()

    @settings(
        max_examples=int(os.environ.get("FUZZ_EXAMPLES", 1500)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(PROMPTS, ALGORITHMS, st.dictionaries(NAMES, NUMBERS | TEXT | IDS | JSON, max_size=3))
    def ask_once(prompt, algorithm, parameters):
        if "embedding_request" not in prompt:
            parameters = {"max_tokens": 12, "algorithm": algorithm} | parameters
        bundled.log.clear()
        (end,) = bundled.run([prompt | {"sampling_parameters": parameters}])
        if isinstance(end, RequestError):
            assert end.code == "INVALID_ARG" or str(end).startswith("deadline:")
            assert len(str(end).encode()) < 600
        else:
            for sample in end.samples:
                check_sample(sample, prompt, parameters)
        seen[isinstance(end, RequestError)] += 1

    ask_once()
    assert min(seen[False], seen[True]) > seen.total() / 20


def check_sample(sample, prompt, parameters):
    if "embedding_request" in prompt:
        assert math.hypot(*sample.embedding) == pytest.approx(1)
        return
    tokens, most = sample.token_ids, int(float(parameters["max_tokens"] or 1024))
    assert 1 <= len(tokens) <= most and MASK not in tokens
    assert [entry.token_id for entry in sample.logprobs] in ([], tokens)
    assert all(entry.logprob <= 1e-5 for entry in sample.logprobs)
    if parameters.keys() <= PLAIN:
        assert END not in tokens[:-1]
        assert sample.finish_reason == ("stop" if tokens[-1] == END else "length")
        assert sample.finish_reason == "stop" or len(tokens) == most
        before = prompt.get("input_ids", [])
        text = DECODER.decode(before + tokens)
        assert text.endswith(sample.text) if before else text == sample.text


def test_a_value_error_of_our_own_is_no_refusal(bundled, monkeypatch, caplog):
    monkeypatch.setattr(builder, "size_sequence", lambda *_, **__: int("a bug"))
    (end,) = bundled.run([{"text_input": "x"}])
    assert end.code == "INTERNAL" and "a bug" not in str(end) and "a bug" in caplog.text
