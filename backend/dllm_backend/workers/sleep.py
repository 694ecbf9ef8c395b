"""Gives the device's memory back for a while. Tensors stay as objects, and lose their storage."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from dllm_backend.models.stored import return_freed_memory
from dllm_backend.workers.torch_runner import TorchRunner


class Sleeper:
    """For the worker's thread, with no graph left. A call that fails can be repeated."""

    def __init__(self, runner: TorchRunner) -> None:
        self._runner = runner
        self._weights: list[tuple[UntypedStorage, UntypedStorage]] = []  # with the host's copy
        self._pools: list[tuple[UntypedStorage, int]] = []  # with its size

    def sleep(self) -> None:
        runner = self._runner
        for storage in _storages(runner.pool):
            self._pools.append((storage, storage.nbytes()))
            storage.resize_(0)
        if runner.kernels.target.is_gpu:
            factors = runner.adapters.factors if runner.adapters else []
            of_adapters = [tensor for own in factors for tensor in (own.down, own.up)]
            for storage in _storages(runner.weights.tensors + of_adapters):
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
