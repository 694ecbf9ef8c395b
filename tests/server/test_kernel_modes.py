"""The setting `kernels` through tritonserver, on real weights."""

import re

import pytest

from dllm_client import Client
from support.cases import FAMILIES, released_cases
from support.checkpoints import ROBERTA, SMOLLM
from support.engine import user
from support.server import Server, eventually, run_cli

MODES = "auto", "untuned", "plain"
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 3}
CASES = {
    "bundled:toy": (user("spell 1207"), "one thousand two hundred seven"),
    SMOLLM: (user("What is the capital of France?"), "Paris"),
    ROBERTA: ("The history of Rome is", "a story of love, war, betrayal, and triumph"),
}


@pytest.mark.parametrize("model", CASES)
def test_all_three_give_the_same_tokens_over_http_and_grpc(tmp_path, model):
    for mode in MODES:
        settings = "--model", model, "--kernels", mode, "--max-total-tokens", 2048
        assert run_cli("export", tmp_path / "models", "--name", mode, *settings).returncode == 0
    (prompt, expected), answers = CASES[model], []
    with Server("--model-repository", tmp_path / "models") as server:
        for mode in MODES:
            for url in (server.http, server.grpc):
                with Client(url, model=mode) as client:
                    results = [
                        client.generate(prompt, max_tokens=12, **own) for own in ({}, SAMPLED)
                    ]
                assert expected in results[0].text
                answers.append([result.token_ids for result in results])
    assert answers == answers[:1] * 6
    assert re.search(r"kernels +auto: [1-9]\d* checked in \S+ s, 0 replaced, tuned", server.log)
    assert re.search(r"kernels +untuned: [1-9]\d* checked.*\n.*sampler: C", server.log)
    assert re.search(r"kernels +plain: torch's own operators", server.log)


def test_a_kernel_that_is_replaced_shows_in_the_log_and_the_metrics(tmp_path):
    """A gcc that miscompiles one function."""
    (gcc := tmp_path / "gcc").write_text('#!/bin/sh\nexec /usr/bin/gcc -Dsqrtf=fabsf "$@"\n')
    gcc.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "XDG_CACHE_HOME": str(tmp_path)}
    # No pool is made on a card that is not there, but tritonserver must take the flag.
    flags = "--kernels=untuned", "--", "--cuda-memory-pool-byte-size=0:0"
    with Server(*flags, env=variables) as server, Client(server.grpc) as client:
        assert client.generate(user("spell 1207")).text == "one thousand two hundred seven"
        assert eventually(lambda: server.metric("kernel_fallbacks_total")) == 2
    assert "the kernel 'C' is replaced: for norm 128, it differs from plain torch" in server.log
    assert "norm: torch; attention: torch; gating: C" in server.log


@pytest.mark.parametrize("family", ["llada2", "diffusion_gemma"])
def test_both_mixtures_give_the_released_answers_on_the_c_kernels(tmp_path, family):
    FAMILIES[family](tmp_path)
    requests, expected = released_cases(family)
    limits = "--max-batch-tokens=96", "--max-running-requests=3", "--max-total-tokens=4096"
    with Server("--model", tmp_path, *limits) as server, Client(server.grpc) as client:
        results = [
            client.generate(own["input_ids"], **own["sampling_parameters"]) for own in requests
        ]
    assert [result.token_ids for result in results] == expected
    assert "0 replaced" in server.log and "experts: C" in server.log
