"""Threads for work on pixels, which gives way to the model's passes."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

# On Linux this is a thread's own. At the same priority, such work would push two of the worker's
# threads onto one core, where each spins while it waits for the other.
NICENESS = 10


def low_priority_threads(count: int, name: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, name, partial(os.nice, NICENESS))
