"""Notices that Triton is unloading this model. It calls `finalize` only after the last request."""

import re
import time

import numpy as np
import triton_python_backend_utils as pb_utils

CHECK_S = 0.5
# In the words of several versions. From 2.67 the first also means that `is_ready` was too slow.
REFUSED_AS_UNLOADING = re.compile("not ready|not at ready state|no available versions|exiting")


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
