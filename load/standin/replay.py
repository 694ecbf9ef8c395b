"""A stand-in for CUDA graphs: it records the operations once, and repeats them on the same memory.

So what breaks a real graph breaks it too: a Python value that is baked in, a buffer that is
replaced, a shape that varies, a transfer, or the end of another graph.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dllm_backend.kernels.recorder import Recorder, Work

HOST_READS = {"tolist", "numpy", "item", "cpu", "__bool__", "__int__", "__float__", "__index__"}
UPLOAD = "aten::lift_fresh"  # how a tensor that is made from the host's data enters


@dataclass(frozen=True, slots=True)
class Operation:
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[Tensor]

    @property
    def name(self) -> str:
        return str(self.function._schema.name)

    @property
    def inputs(self) -> list[Tensor]:
        return _tensors((self.arguments, self.keywords))

    @property
    def is_kernel(self) -> bool:
        """Whether a GPU would do anything for it. Views and allocations run only on the host."""
        if self.function._schema.is_mutable:
            return True
        given = {x.untyped_storage().data_ptr() for x in self.inputs}
        is_view = all(x.untyped_storage().data_ptr() in given for x in self.outputs)
        return not is_view and "empty" not in self.name


class Tape(TorchDispatchMode):
    """Notes every operation that this thread runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operations.append(Operation(func, args, kwargs or {}, _tensors(result)))
        return result


@dataclass
class Activity:
    """What all the recorders that share this object have done."""

    replays: int = 0
    last_replayed: Sequence[Operation] = ()


class Graph:
    """As in torch 2.13, destroying one frees a workspace that the others on its stream use."""

    def __init__(self, workspace: list[bool]) -> None:
        self.kernels: list[Operation] = []
        weakref.finalize(self, workspace.clear)


class ReplayRecorder(Recorder):
    def __init__(self, activity: Activity | None = None) -> None:
        super().__init__()
        self._activity = activity or Activity()
        self._workspace = [True]  # emptied when freed

    def _capture(self, work: Work) -> Work:
        if gc.isenabled():
            raise RuntimeError("a collection during a capture could destroy a graph")
        workspace = self._workspace
        activity = self._activity
        self._graphs.append(graph := Graph(workspace))
        with _NoHostReads(), Tape() as tape:
            outputs = work()
        for operation in tape.operations:
            _check(operation)
        graph.kernels = [operation for operation in tape.operations if operation.is_kernel]

        def replay() -> Sequence[Tensor]:
            if not workspace:
                raise RuntimeError("illegal address: a graph of this stream has been destroyed")
            with _disable_current_modes():
                for kernel in graph.kernels:
                    results = _tensors(kernel.function(*kernel.arguments, **kernel.keywords))
                    for old, new in zip(kernel.outputs, results, strict=True):
                        if old is not new:
                            old.copy_(new)
            activity.replays += 1
            activity.last_replayed = graph.kernels
            return outputs

        return replay

    def close(self) -> None:
        self._graphs.clear()
        self._workspace.clear()
        self._workspace = [True]


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in HOST_READS:
            raise RuntimeError(f"a graph can't hold {func.__name__}, which reads the device")
        return func(*args, **(kwargs or {}))


def _check(operation: Operation) -> None:
    tags = operation.function.tags
    is_indexing = operation.name.startswith("aten::index")
    by_mask = is_indexing and any(
        index.dtype == torch.bool for index in _tensors(operation.arguments[1])
    )
    varies = torch.Tag.dynamic_output_shape in tags and not is_indexing
    if operation.name == UPLOAD or by_mask or varies or torch.Tag.data_dependent_output in tags:
        raise RuntimeError(f"a graph can't hold {operation.name}, which needs the host")


def _tensors(values: object) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    values = list(values.values()) if isinstance(values, dict) else values
    return [x for own in values for x in _tensors(own)] if isinstance(values, list | tuple) else []
