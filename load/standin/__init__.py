"""Runs the CUDA path's own code on a CPU, for the tests and for the benchmark's counts."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from dllm_backend.kernels import operation, recorder, target, tuning
from load.standin import kernels
from load.standin.replay import Activity, ReplayRecorder


@contextlib.contextmanager
def cuda_path(capability: tuple[int, int] = target.AMPERE) -> Iterator[Activity]:
    """Workers that are made in this context pad their steps and replay them, as on a GPU.

    Plain torch does each kernel's work, unless Triton's slow interpreter is on.
    """
    activity = Activity()
    patches = [
        mock.patch.object(recorder, "recorder_for", side_effect=lambda _: ReplayRecorder(activity)),
        mock.patch.object(target, "capability", return_value=capability),
        # One thread runs these kernels, so there is no race to find, and their times mean nothing.
        mock.patch.multiple(operation, MIN_REPEATS=0, MAX_REPEATS=0),
        mock.patch.multiple(tuning, ROUNDS=1, ROUND_S=1e-9, MIN_CALLS_PER_GRAPH=1),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        if not target.IS_INTERPRETED:
            stack.enter_context(mock.patch.object(target, "IS_INTERPRETED", True))
            for operator, plain in kernels.PLAIN.items():
                stack.enter_context(mock.patch.dict(operator._backend_fns, {None: plain}))
        yield activity
