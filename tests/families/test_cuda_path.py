"""What can be shown about the CUDA path without running it."""

import itertools
from concurrent.futures import Future

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dllm_backend import IncomingMessage, Settings
from dllm_backend.engine import loading
from dllm_backend.kernels.selection import Kernels
from dllm_backend.kernels.target import Precision
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.workers.graphs import bucket_sizes
from dllm_backend.workers.torch_runner import TorchRunner
from support.cases import FAMILIES, requests_for

NO_NEXT_CANVAS = ("llama", "dream")  # one guesses, and the other has room for one canvas


class Recorder(TorchDispatchMode):
    """A meta tensor has no values, so reading one raises. Only copies that don't wait get by."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
        self.calls.append((function, [(x.device.type, x.shape) for x in tensors]))
        if "to" in function.__name__ and tensors and tensors[0].is_meta:
            device, waits = (kwargs or {}).get("device"), not (kwargs or {}).get("non_blocking")
            if device == torch.device("cpu") and not waits:
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("family", "drafts"), [*((f, 0) for f in FAMILIES), ("llada22", 4)])
def test_a_step_never_waits_for_the_device_nor_mixes_in_the_hosts_tensors(
    tmp_path, monkeypatch, family, drafts
):
    monkeypatch.setattr(loading, "_warm_up", lambda *_: None)
    monkeypatch.setattr(Kernels, "_check", lambda *_: None)  # it would read values
    model = str(FAMILIES[family](tmp_path / family.replace("a2d", "bd3lm")).folder)
    settings = Settings(
        model=model, max_total_tokens=4096, overlap=True, draft_states=drafts, kernels="untuned"
    )
    precision = Precision(torch.device("meta"), torch.bfloat16)
    monkeypatch.setattr(loading, "load_runner", lambda *parts: TorchRunner(*parts[:3], precision))
    worker, build = loading.load(settings)
    step, graphs, batches = worker.executor._step, [], []

    def recorded(*arguments):
        with Recorder() as recorder:
            reports = step(*arguments)
        graphs.append(recorder.calls)
        return reports

    def submit(batch, follows):
        batches.append(batch)
        with Recorder():
            worker.launch(batch, [], follows)
        return Future()

    worker.executor._step, worker.submit = recorded, submit
    loop, requests = (
        DllmScheduler(worker, request_builder=build, settings=settings),
        requests_for(family),
    )
    for part in (requests[:-1], requests[-1:]):
        for request in part:
            loop.inbox.put(IncomingMessage(id(request), "new_request", request))
        loop.receive(wait=False)
        loop.turn()
    assert loop.outbox.empty() and len(graphs) == 2
    assert any(segment.drafts and segment.drafts.pages for segment in batches[1]) == bool(drafts)
    assert any(segment.next_canvas for segment in batches[1]) == (family not in NO_NEXT_CANVAS)
    for graph in graphs:
        assert {"paged_attention.default", "sample.default"} <= {f.__name__ for f, _ in graph}
        assert {device for _, tensors in graph for device, _ in tensors} == {"meta"}


def test_buckets_cover_a_whole_batch_with_little_padding():
    sizes = bucket_sizes(4096)
    assert sizes[-1] == 4096 and len(sizes) < 40
    assert all(larger <= max(1.25 * size, size + 8) for size, larger in itertools.pairwise(sizes))
