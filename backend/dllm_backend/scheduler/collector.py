"""Keeps Python's cycle collector out of the scheduler's way. It affects the whole process."""

import gc


def calm_collector() -> None:
    """Call it once everything is loaded."""
    gc.freeze()  # a full collection would walk all of torch and transformers, mid-stream
    gc.set_threshold(20_000)  # above what a large step makes and frees again
