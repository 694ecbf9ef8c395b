"""The ranks that share a model, and the sums and broadcasts between them."""

import itertools
import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Ranks may finish loading far apart. A pass that hangs is ended much sooner, by `stall_timeout`.
TIMEOUT = timedelta(hours=2)
LOOPBACK = "127.0.0.1"

backends: Any = dist  # whose classes depend on how torch was built
_groups: dict[int, Any] = {}  # by number, since an operator takes only plain values
_numbers = itertools.count()


class Ranks:
    """Every rank must make the same calls in the same order. For one alone, they do nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._number, self._device = next(_numbers), torch.device("cpu")
        self._store: Any = None

    def listen(self) -> int:
        """For rank 0. Returns the port that all must connect to."""
        listener = socket.create_server((LOOPBACK, 0))  # the store's own would take any address
        port: int = listener.getsockname()[1]
        self._store = self._open_store(port, master_listen_fd=listener.detach())
        return port

    def connect(self, port: int, device: torch.device) -> None:
        """On loopback. The group is not torch's default one, which may be a trainer's."""
        store, self._device = self._store or self._open_store(port), device
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(device)
            kind = backends.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = backends.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=LOOPBACK)]
        options._timeout = TIMEOUT
        _groups[self._number] = kind(store, self.rank, self.size, options)

    def close(self) -> None:
        """On any thread. It ends a collective that waits for a rank which is gone."""
        if (group := _groups.pop(self._number, None)) and self._device.type == "cuda":
            # It may wait for the CUDA graphs that hold its collectives, and our caller must not.
            threading.Thread(target=group.abort, daemon=True).start()
        self._store = None

    def keep_once_(self, x: Tensor) -> None:
        """Before each rank adds its part to a value that all have, so that the sum has it once."""
        if self.rank:
            x.zero_()

    def sum_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            _all_reduce(x, self._number)
        return x

    def broadcast_(self, x: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            _groups[self._number].broadcast(x, source).wait()
        return x

    def least(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.zeros(self.size, dtype=torch.long, device=self._device)
        values[self.rank] = value
        return int(self.sum_(values).min())

    def most(self, value: int) -> int:
        return -self.least(-value)

    def agree(self, holds: bool) -> bool:
        return bool(self.least(int(holds)))

    def _open_store(self, port: int, **options: int) -> Any:
        return backends.TCPStore(
            LOOPBACK, port, self.size, self.rank == 0, TIMEOUT, wait_for_workers=False, **options
        )


ALONE = Ranks()


@torch.library.custom_op("dllm::all_reduce", mutates_args={"x"})
def _all_reduce(x: Tensor, group: int) -> None:
    _groups[group].allreduce([x]).wait()
