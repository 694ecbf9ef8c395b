"""Workarounds for life inside Triton's stub process."""

import contextlib
import locale
import os
import sys
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dllm_backend.collector import collect_seldom
from dllm_backend.logs import start_logging


def prepare_process() -> None:
    # The stub starts in the C locale, where imports fail on sources that are not ASCII.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    # It also ignores PYTHONPATH, where plugins may be.
    sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    pb_utils.serialize_byte_tensor = _serialize
    start_logging()
    collect_seldom()


def _serialize(array: Any, serialize: Any = pb_utils.serialize_byte_tensor) -> Any:
    """Given bytes, the stub copies them into an array, and holds the GIL for 1 ms a megabyte."""
    data = serialize(array)
    return np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data


def is_being_unloaded(model: str, version: int) -> bool:
    """Sends the model a request that Triton refuses either way, and reads the reason.

    `is_model_ready` would be plainer, but in 2.51 it can kill the stub while the server exits.
    """
    probe = pb_utils.InferenceRequest(
        model_name=model,
        model_version=version,
        inputs=[pb_utils.Tensor("no_such_input", np.zeros(1, np.int32))],
        requested_output_names=[],
    )
    try:
        reasons = [r.error().message() for r in probe.exec(decoupled=True) if r.has_error()]
    except pb_utils.TritonModelException as error:
        reasons = [str(error)]
    return any("not ready" in reason or "exiting" in reason for reason in reasons)
