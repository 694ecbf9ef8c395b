"""Removes what is left of a tritonserver. As a program, it does so once `serve` has gone.

That needs a process of its own, since `serve` may be killed outright. Only the standard library is
imported, to keep it small.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


def shared_memory_prefix(scratch: Path) -> str:
    return f"{scratch.name}_"


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def remove_shared_memory(scratch: Path) -> None:
    for region in SHARED_MEMORY.glob(f"{shared_memory_prefix(scratch)}*"):
        region.unlink(missing_ok=True)


if __name__ == "__main__":
    # tritonserver writes its process id here. The pipe closes when `serve` exits.
    if written := sys.stdin.read():
        kill_group(int(written))
        time.sleep(0.2)  # a system call that is under way may still make a file
    scratch = Path(sys.argv[1])
    remove_shared_memory(scratch)
    shutil.rmtree(scratch, ignore_errors=True)
