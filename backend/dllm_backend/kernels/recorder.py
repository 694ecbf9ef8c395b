"""Captures work as CUDA graphs, and owns them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dllm_backend.collector import collector_paused

Work = Callable[[], Sequence[Tensor]]


class Recorder(ABC):
    """Its graphs are destroyed all together, or not at all.

    Destroying one frees the cuBLAS workspace of its stream, which the others may still use
    (pytorch#193402). So a graph that failed, or that nobody will replay, is kept too.
    """

    def __init__(self) -> None:
        self._graphs: list[object] = []

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def record(self, work: Work) -> Work:
        """Returns a call that repeats the work's kernels, on the very same memory, until `close`.

        The caller must keep every tensor that the work reads alive. It may run the work, which is
        harmless: a step never reads what it has stored.
        """
        # Garbage collection could destroy another recorder's graphs, which ruins a capture.
        with collector_paused():
            return self._capture(work)

    @abstractmethod
    def _capture(self, work: Work) -> Work:
        """Must add its graph to `_graphs` first, so that the graph is kept if the capture fails."""

    @abstractmethod
    def close(self) -> None:
        """Destroys every graph. It can record again afterwards."""


class CudaRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self._graphs: list[torch.cuda.CUDAGraph]  # type: ignore[assignment]
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def _capture(self, work: Work) -> Work:
        stream = self._stream
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                work()  # libraries set themselves up here, which a capture does not allow
                # torch has only 32 streams, so another recorder may share ours. With no workspace
                # at hand, cuBLAS takes one from our pool, where no other graph's end can free it.
                torch._C._cuda_clearCublasWorkspaces()
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    outputs = work()
        except Exception:
            # A capture that could not be ended leaves the allocator serving the pool, which is then
            # unfit for reuse. Otherwise this call raises, and the pool's memory serves on.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device_index, self._pool)
                self._pool = torch.cuda.graph_pool_handle()
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return outputs

        return replay

    def close(self) -> None:
        torch.cuda.synchronize()
        while self._graphs:
            self._graphs.pop().reset()
        self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph


def recorder_for(device: torch.device) -> Recorder | None:
    return CudaRecorder() if device.type == "cuda" else None
