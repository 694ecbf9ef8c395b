"""Makes Triton's stub process fit for ordinary Python code."""

import contextlib
import locale
import logging
import os
import sys


def prepare_process() -> None:
    # The stub starts in the C locale, where imports fail on sources that are not ASCII.
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    # It also ignores PYTHONPATH, where plugins may be.
    sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    logger = logging.getLogger("dllm_backend")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("dllm-triton: %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
