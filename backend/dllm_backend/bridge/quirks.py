"""Workarounds for Triton. Those for 2.51, the wheel's version, do nothing on any other."""

import contextlib
import json
import locale
import os
import re
import sys
import time
from collections import deque
from functools import cache
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dllm_backend.collector import collect_seldom
from dllm_backend.errors import RequestError
from dllm_backend.logs import start_logging
from dllm_backend.wire.inputs import take_header
from dllm_backend.wire.outputs import Arrays
from dllm_client.protocol.tracing import TRACE_HEADER, valid_traceparent

LARGE_BYTES = 64 << 10
NO_MODEL = "no/such/model"
KEEP_RESPONSES_S = 5.0
CHECK_S = 0.5
# In the words of several versions. From 2.67 the first also means that `is_ready` was too slow.
REFUSED_AS_UNLOADING = re.compile("not ready|not at ready state|no available versions|exiting")


def prepare_process() -> None:
    # The stub starts in the C locale, where imports fail on sources that are not ASCII.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    # It also ignores PYTHONPATH, where plugins may be.
    sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    start_logging()
    collect_seldom()


@cache
def is_2_51() -> bool:
    """A model can't ask. NVIDIA's images name the version, and from 2.55 responses have parameters.

    Triton adds its classes to the module only once the model has been imported.
    """
    named = os.environ.get("TRITON_SERVER_VERSION", "2.51")
    return named.startswith("2.51") and not hasattr(pb_utils.InferenceResponse, "parameters")


def take_traceparent(request: Any, parameters: dict[str, Any]) -> str | None:
    """Of Triton's span for the request, or else the caller's own, which it takes from `parameters`.

    Over gRPC, Triton 2.51 now and then starts no span for a call that has a good header.
    """
    callers = take_header(parameters, TRACE_HEADER)
    tritons = json.loads(request.trace().get_context() or "{}").get(TRACE_HEADER)
    return next(filter(None, map(valid_traceparent, [tritons, *callers])), None)


def reserve_shared_memory(arrays: Arrays, tensors: list[Any]) -> None:
    """Puts a large response's tensors there now. Raises RequestError if it is full.

    A last response that fails to be sent still closes its sender, and then nothing can end the
    call. A tensor stays in shared memory once it has been sent anywhere, so it is first sent to a
    model that does not exist.
    """
    size = sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in arrays.values())
    if size > LARGE_BYTES and is_2_51() and NO_MODEL not in _refusal_of(tensors):
        raise RequestError(
            f"internal error: a response of {size} bytes does not fit the server's /dev/shm"
        )


class KeptResponses:
    """Triton lets go of the responses to a model's call a moment after the last, on a thread
    without the GIL. If those were the last references, freeing them would corrupt Python's heap.
    """

    def __init__(self) -> None:
        self._kept: deque[tuple[float, list[Any]]] = deque()  # each until that time

    def add(self, responses: list[Any]) -> None:
        if is_2_51():
            self._kept.append((time.monotonic() + KEEP_RESPONSES_S, responses))

    def release_old(self) -> None:
        while self._kept and self._kept[0][0] < time.monotonic():
            self._kept.popleft()

    def release_all(self) -> None:
        self._kept.clear()


def _refusal_of(tensors: list[Any]) -> str:
    request = pb_utils.InferenceRequest(
        model_name=NO_MODEL, inputs=tensors, requested_output_names=[]
    )
    try:
        return str(request.exec().error().message())
    except pb_utils.TritonModelException as error:
        return str(error)


class UnloadWatch:
    """One answer may mislead, so it counts how long all of them have agreed."""

    def __init__(self, model: str, version: int) -> None:
        self._model, self._version = model, version
        self._since: float | None = None
        self._next_check = 0.0

    def note_in_service(self) -> None:
        """Triton gives an unloading model no request, and does not ask whether it is ready."""
        self._since = None

    def has_lasted(self, seconds: float) -> bool:
        """Call it often, and only while requests are open."""
        if (now := time.monotonic()) < self._next_check:
            return False
        self._next_check = now + CHECK_S
        if not any(map(REFUSED_AS_UNLOADING.search, self._probe())):
            self._since = None
            return False
        if (since := self._since) is None:
            self._since = now
        return since is not None and now - since >= seconds

    def _probe(self) -> list[str]:
        """Sends the model a request that Triton refuses either way. Returns the reasons.

        `is_model_ready` would be plainer, but in 2.51 it can kill the stub while the server exits.
        """
        probe = pb_utils.InferenceRequest(
            model_name=self._model,
            model_version=self._version,
            inputs=[pb_utils.Tensor("no_such_input", np.zeros(1, np.int32))],
            requested_output_names=[],
        )
        try:
            return [r.error().message() for r in probe.exec(decoupled=True) if r.has_error()]
        except pb_utils.TritonModelException as error:
            return [str(error)]
