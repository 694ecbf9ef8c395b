"""Gives the device's memory back for a while. Tensors stay as objects, and lose their storage."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from dllm_backend.models.stored import return_freed_memory


class Sleeper:
    """For the worker's thread, with no graph left. A call that fails can be repeated."""

    def __init__(self) -> None:
        self._weights: list[tuple[UntypedStorage, UntypedStorage]] = []  # with the host's copy
        self._pools: list[tuple[UntypedStorage, int]] = []  # with its size

    def sleep(self, pools: Iterable[Tensor], weights: Iterable[Tensor]) -> None:
        """The weights' values wait on the host, and the pools' are lost."""
        for storage in _storages(pools):
            self._pools.append((storage, storage.nbytes()))
            storage.resize_(0)
        for storage in _storages(weights):
            saved = UntypedStorage(storage.nbytes())
            saved.copy_(storage)
            self._weights.append((storage, saved))
            storage.resize_(0)
        torch.cuda.empty_cache()
        return_freed_memory()

    def wake_weights(self) -> None:
        while self._weights:
            storage, saved = self._weights[-1]
            storage.resize_(saved.nbytes())
            storage.copy_(saved)
            self._weights.pop()

    def wake(self) -> None:
        self.wake_weights()
        while self._pools:
            storage, size = self._pools[-1]
            storage.resize_(size)
            self._pools.pop()


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Each once, and none that is empty already."""
    storages = {(own := tensor.untyped_storage()).data_ptr(): own for tensor in tensors}
    return [own for own in storages.values() if own.nbytes() and own.resizable()]
