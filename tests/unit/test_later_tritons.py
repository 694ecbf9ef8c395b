"""The bridge against a stand-in for later Tritons, with the words of their source."""

import importlib
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dllm_client import InvalidRequest, Unavailable
from dllm_client.gateway.errors import ApiError
from dllm_client.protocol.errors import error_for
from support.server import ROOT

IN_SERVICE = "unexpected inference input 'no_such_input' for model 'dllm'"
NOT_READY = "Failed for execute the inference request. Model 'dllm' is not ready."


@pytest.fixture
def triton():
    utilities = mock.Mock(TritonModelException=RuntimeError)
    with mock.patch.dict(sys.modules, triton_python_backend_utils=utilities):
        yield utilities


@pytest.fixture
def lasted(triton, monkeypatch):
    """Asks once a second, with a grace of 2 s. A reason of None is a sign of service."""
    unloading, clock = importlib.import_module("dllm_backend.bridge.quirks"), iter(range(1, 99))
    monkeypatch.setattr(unloading, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    watch = unloading.UnloadWatch("dllm", 1)

    def ask(reason):
        if reason is None:
            watch.note_in_service()
        triton.InferenceRequest().exec.side_effect = RuntimeError(reason or NOT_READY)
        return watch.has_lasted(2)

    return ask


@pytest.mark.parametrize(
    "reason",
    [NOT_READY, "'dllm' version 1 is not at ready state", "'dllm' has no available versions"],
)
def test_unloading_is_noticed_in_each_versions_words(lasted, reason):
    assert [lasted(own) for own in (IN_SERVICE, reason, reason, reason)] == [False] * 3 + [True]


def test_a_slow_readiness_check_is_not_taken_for_unloading(lasted):
    assert not any(
        map(lasted, [NOT_READY, NOT_READY, IN_SERVICE, NOT_READY, None, NOT_READY] + [None] * 5)
    )


@pytest.mark.parametrize(
    ("has_parameters", "variables", "applies"),
    [(False, {}, True), (True, {}, False), (False, {"TRITON_SERVER_VERSION": "2.53.0"}, False)],
)
def test_workarounds_apply_to_2_51_alone(triton, has_parameters, variables, applies):
    triton.InferenceResponse = type("Response", (), {"parameters": None} if has_parameters else {})
    triton.InferenceRequest().exec.side_effect = RuntimeError("no/such/model")
    with mock.patch.dict("os.environ", variables):
        workarounds = importlib.import_module("dllm_backend.bridge.quirks")
        assert workarounds.is_2_51() == applies
    kept = workarounds.KeptResponses()
    workarounds.reserve_shared_memory({"x": np.zeros(1 << 20)}, [])
    response = triton.InferenceResponse()
    kept.add([response])
    response = weakref.ref(response)
    assert triton.InferenceRequest().exec.called == (response() is not None) == applies


def test_a_grpc_server_that_is_shutting_down_is_503():
    text = "GRPC server is shutting down and has stopped accepting new requests."
    error = error_for(text, InvalidRequest, is_vague=True)
    assert isinstance(error, Unavailable) and ApiError.of(error).status == 503


def test_the_images_pythonpath_is_cleared_before_the_install():
    before, _, _ = (ROOT / "Dockerfile").read_text().partition("\nRUN ")
    assert '\nENV PYTHONPATH=""\n' in before
