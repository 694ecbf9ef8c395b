"""Keeps work on a large request or answer from holding up the event loop's other streams."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

HEAVY_BYTES = 256 << 10  # of JSON, which takes a few milliseconds to read or write
_threads = ThreadPoolExecutor(2, "dllm-heavy")  # more would leave the loop too little of the GIL


async def offload_if_large(work: Callable[[], T], size: int) -> T:
    """Runs large work on a thread. `size` is roughly the bytes of JSON that it reads or writes."""
    if size < HEAVY_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


def json_parts(value: object, depth: int) -> Iterator[str]:
    """`json.dumps` in pieces, split `depth` levels down, since one call holds the GIL for long."""
    if depth and value and isinstance(value, list):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from json_parts(item, depth - 1)
        yield "]"
    elif depth and value and isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from json_parts(item, depth - 1)
        yield "}"
    else:
        yield json.dumps(value)


def free_in_parts(value: object, depth: int) -> None:
    """Empties lists and dicts this far down. Freeing a million objects at once holds the GIL."""
    while depth and value and isinstance(value, list | dict):
        free_in_parts(value.pop() if isinstance(value, list) else value.popitem()[1], depth - 1)
