"""Keeps work on a large request or answer from holding up the event loop's other streams."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

HEAVY_BYTES = 256 << 10  # of JSON, which takes a few milliseconds to read or write
_threads = ThreadPoolExecutor(2, "dllm-heavy")  # more would leave the loop too little of the GIL


async def in_turns(work: Callable[[], T], size: int) -> T:
    """`size` is roughly that of the JSON that it reads or writes, in bytes."""
    if size < HEAVY_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


def dumps_in_parts(value: object, depth: int) -> str:
    """As `json.dumps`, which holds the GIL throughout and so is called only this far down."""
    if depth and isinstance(value, list):
        return f"[{', '.join([dumps_in_parts(item, depth - 1) for item in value])}]"
    if depth and isinstance(value, dict):
        pairs = [f"{json.dumps(k)}: {dumps_in_parts(v, depth - 1)}" for k, v in value.items()]
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value)
