"""Threads for work on pixels, whose single calls can take a core for seconds."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

NICENESS = 10  # on Linux this is a thread's own

_borrowers: set[int] = set()


def low_priority_threads(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, partial(os.nice, NICENESS))


@contextmanager
def borrowing_a_core() -> Iterator[None]:
    """Meanwhile the worker runs on one thread fewer.

    Otherwise Linux may put two of its threads on one core, where each spins while it waits for
    the other, and a pass takes up to ten times as long.
    """
    _borrowers.add(threading.get_ident())
    try:
        yield
    finally:
        _borrowers.remove(threading.get_ident())


def borrowed_cores() -> int:
    return len(_borrowers)
