"""Counts the bytes that a rank takes from a checkpoint's files."""

from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dllm_backend.kernels.collectives import Ranks
from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Target
from dllm_backend.models.checkpoint import Checkpoint, TensorFile
from dllm_backend.models.slices import NamedWeight, Section
from dllm_backend.models.stored import StoredTensors
from dllm_backend.models.weights import Weights


class MappedReads(TorchDispatchMode):
    """The bytes of a file's mapping that torch's operators are given, unless they only view it."""

    def __init__(self):
        super().__init__()
        self.views, self.bytes = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        mapped = {view.untyped_storage().data_ptr() for view in self.views}
        for own in [] if func.is_view else tree_leaves(args):
            if isinstance(own, torch.Tensor) and own.untyped_storage().data_ptr() in mapped:
                self.bytes += own.nbytes
        return func(*args, **kwargs or {})


def _bytes_by_system_calls():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


def read_slice(folder, name, shape, axis, rank, ranks):
    """That rank's slice of one matrix, and the bytes that it read for it."""
    target = Target(torch.device("cpu"), torch.float32, ranks=Ranks(rank, ranks))
    weights = Weights(StoredTensors(Checkpoint.open(str(folder))), Kernels(target, "plain"), {})
    reads, view = MappedReads(), TensorFile.view

    def noted_view(*arguments):
        reads.views.append(view(*arguments))
        return reads.views[-1]

    with mock.patch.object(TensorFile, "view", noted_view), reads:
        torch.ones(1).clone()  # the mode imports modules at its first operator
        before = _bytes_by_system_calls()
        matrix = weights._read(name, NamedWeight(tuple(shape), axis, [Section(shape[axis])]))
        return matrix, reads.bytes + _bytes_by_system_calls() - before
