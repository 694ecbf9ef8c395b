"""Workarounds for life inside Triton's stub process."""

import contextlib
import locale
import os
import sys

from dllm_backend.collector import collect_seldom
from dllm_backend.logs import start_logging


def prepare_process() -> None:
    # The stub starts in the C locale, where imports fail on sources that are not ASCII.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    # It also ignores PYTHONPATH, where plugins may be.
    sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    start_logging()
    collect_seldom()
