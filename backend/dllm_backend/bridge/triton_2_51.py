"""Workarounds for tritonserver 2.51, which is the wheel's. On any other they do nothing."""

import os
import time
from collections import deque
from functools import cache
from typing import Any

import triton_python_backend_utils as pb_utils

from dllm_backend.errors import RequestError
from dllm_backend.wire.outputs import Arrays

LARGE_BYTES = 64 << 10
NO_MODEL = "no/such/model"
KEEP_RESPONSES_S = 5.0


@cache
def is_2_51() -> bool:
    """A model can't ask. NVIDIA's images name the version, and from 2.55 responses have parameters.

    Triton adds its classes to the module only once the model has been imported.
    """
    named = os.environ.get("TRITON_SERVER_VERSION", "2.51")
    return named.startswith("2.51") and not hasattr(pb_utils.InferenceResponse, "parameters")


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
