"""Whatever a request holds, it gets an answer or INVALID_ARG. FUZZ_EXAMPLES makes it longer."""

import os

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dllm_backend import RequestError
from dllm_backend.text.parameters import SamplingParameters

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
NAMES = st.sampled_from([*SamplingParameters.model_fields, *OF_RULES, "entropy_bound"])
ALGORITHMS = st.sampled_from(["joint_threshold", "factor", "fixed_steps", "entropy_bound", None])
MESSAGE = st.fixed_dictionaries({"role": st.just("user") | JSON, "content": TEXT | JSON})
PROMPTS = st.one_of(
    st.fixed_dictionaries({"text_input": st.just("sort b a") | TEXT}),
    st.fixed_dictionaries({"input_ids": IDS | JSON}),
    st.fixed_dictionaries({"messages": st.lists(MESSAGE, max_size=2) | JSON}),
    st.fixed_dictionaries({"embedding_request": st.fixed_dictionaries({"input": JSON}) | JSON}),
)


@settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 1500)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(PROMPTS, ALGORITHMS, st.dictionaries(NAMES, NUMBERS | TEXT | IDS | JSON, max_size=3))
def test_any_request_is_answered_or_refused(bundled, prompt, algorithm, parameters):
    if "embedding_request" not in prompt:
        parameters = {"max_tokens": 12, "algorithm": algorithm} | parameters
    bundled.log.clear()
    (end,) = bundled.run([prompt | {"sampling_parameters": parameters}])
    if isinstance(end, RequestError):
        assert end.code == "INVALID_ARG" or str(end).startswith("deadline:")
        assert len(str(end).encode()) < 600
