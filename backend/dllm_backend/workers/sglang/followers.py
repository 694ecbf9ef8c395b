"""The ranks above 0, one process each. They run whatever pass rank 0 sends them."""

import contextlib
import ctypes
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

from dllm_backend.workers.sglang.rank import Launch, Rank

PR_SET_PDEATHSIG = 1


class Followers:
    """Make it on a thread that lasts: the kernel kills the ranks when that thread ends."""

    def __init__(self, launch: Launch, on_death: Callable[[str], None]) -> None:
        self._processes = []
        for rank in range(1, launch.arguments["tp_size"]):
            command = [sys.executable, "-m", __name__, str(rank)]
            self._processes.append(process := subprocess.Popen(command, stdin=subprocess.PIPE))
            threading.Thread(target=_watch, args=(process, rank, on_death), daemon=True).start()
        self.send(launch)

    def send(self, message: object) -> None:
        for process in self._processes:
            assert process.stdin
            pickle.dump(message, process.stdin)
            process.stdin.flush()


def _watch(process: subprocess.Popen[bytes], rank: int, on_death: Callable[[str], None]) -> None:
    on_death(f"tensor-parallel rank {rank} exited with status {process.wait()}")


def _follow(rank_number: int) -> None:
    # A rank that waits in a collective would never see its input close.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    rank = Rank(pickle.load(sys.stdin.buffer), rank_number)
    with contextlib.suppress(EOFError):
        while True:
            rank.forward(pickle.load(sys.stdin.buffer), None)


if __name__ == "__main__":
    _follow(int(sys.argv[1]))
