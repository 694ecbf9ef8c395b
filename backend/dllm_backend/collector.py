"""Keeps Python's cycle collector out of the scheduler's way. It affects the whole process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For importing torch and transformers, which make millions of objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def calm_collector() -> None:
    """Call it once everything is loaded."""
    gc.freeze()  # a full collection would walk all of torch and transformers, mid-stream
    collect_seldom()


def collect_seldom() -> None:
    """A process that is ours alone calls it first, which spares its imports many collections."""
    gc.set_threshold(20_000)  # above what a large step makes and frees again
