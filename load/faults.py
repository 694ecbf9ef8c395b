"""Notices a pass or a request that has failed. The engine retries a pass, and so hides it."""

import contextlib
import logging.handlers
import re
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

# This matches the lines that the engine logs for a failure.
FAULT = re.compile(r'a pass over \d+ sequences failed|out of memory at \d+ rows|"outcome": "error"')


def refuse_faults(log: str) -> None:
    if found := FAULT.findall(log):
        raise RuntimeError(f"{len(found)} passes or requests failed; the first: {found[0]}")


def without_faults(work: Callable[..., T], *arguments: object) -> T:
    """Runs the work, and raises if an engine in this process logs a failure meanwhile."""
    with _engines_log() as records:
        result = work(*arguments)
    refuse_faults("\n".join(record.getMessage() for record in records))
    return result


@contextlib.contextmanager
def _engines_log() -> Iterator[list[logging.LogRecord]]:
    logger = logging.getLogger("dllm_backend")
    handler = logging.handlers.BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    shown = logging.StreamHandler() if not logger.handlers else logging.NullHandler()
    logger.handlers += [handler, shown]
    try:
        yield handler.buffer
    finally:
        logger.handlers = [own for own in logger.handlers if own not in (handler, shown)]
