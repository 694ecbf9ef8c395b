"""The processes of the ranks above 0, and the pipes that rank 0 speaks to them through."""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from dllm_backend.errors import report_death

PR_SET_PDEATHSIG = 1


class Followers:
    """They end with the worker's `death`, and the end of any is that death.

    Make it on a thread that lasts: the kernel kills them when that thread ends.
    """

    def __init__(self, module: str, ranks: int, death: Future[str]) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._started = threading.Semaphore(0)
        # They import what this process does, and a terminal's Ctrl-C is not for them.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        for rank in range(1, ranks):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(rank)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                process_group=0,
            )
            self._processes.append(process)
            threading.Thread(target=self._watch, args=(process, rank, death), daemon=True).start()
        death.add_done_callback(self._kill)

    def wait_for_start(self) -> None:
        """Until each listens, or has exited."""
        for _ in self._processes:
            self._started.acquire()

    def send(self, message: object, rank: int | None = None) -> None:
        """To that rank, or else to all."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for process in [self._processes[rank - 1]] if rank else self._processes:
            assert process.stdin
            process.stdin.write(data)
            process.stdin.flush()

    def _watch(self, process: subprocess.Popen[bytes], rank: int, death: Future[str]) -> None:
        assert process.stdout
        if has_started := bool(process.stdout.readline()):
            self._started.release()
        cause = process.stdout.read().decode(errors="replace")
        ending = f"tensor-parallel rank {rank} exited with status {process.wait()}"
        report_death(death, f"{ending}: {cause}" if cause else ending)
        if not has_started:
            self._started.release()

    def _kill(self, _: object) -> None:
        for process in self._processes:
            process.kill()


def messages() -> Iterator[Any]:
    """In a follower. Rank 0 is told of an exception that ends the process."""
    # A rank that waits in a collective would never see its input close.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # open requests may still finish
    to_leader = os.dup(1)
    os.dup2(2, 1)  # for libraries that print

    def report(*exception: Any) -> None:
        os.write(to_leader, f"{exception[1]!s:.2000}".encode())
        sys.__excepthook__(*exception)
        os._exit(1)  # a process group could wait for the others

    sys.excepthook = report
    os.write(to_leader, b"\n")
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(sys.stdin.buffer)
