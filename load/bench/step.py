"""What a step on a GPU costs the host, counted and timed by running that code on the CPU."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch

from dllm_backend import Settings
from dllm_backend.batch import Segment
from dllm_backend.collector import calm_collector
from dllm_backend.engine import loading
from dllm_backend.inputs.builder import RequestBuilder
from dllm_backend.kernels.cuda.sampling import sample
from dllm_backend.kernels.recorder import Work
from dllm_backend.scheduler.fairness import Fairness
from dllm_backend.workers import graphs
from dllm_backend.workers.padded import PaddedExecutor
from dllm_backend.workers.torch_runner import TorchRunner
from dllm_backend.workers.worker import Reader, ThreadedWorker
from load.bench.workload import Workload
from load.checkpoints import SDAR_1_7B, Shape, write
from load.gpu import models
from load.standin import cuda_path
from load.standin.replay import UPLOAD, Activity, Tape

# The host's work does not depend on the model's size.
TINY = Shape(1, 32, 2, 1, 16, 48, 499)
SAMPLING: dict[str, dict[str, float]] = {"greedy": {}, "top_p": {"temperature": 1, "top_p": 0.9}}


def measure(repeats: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    result: dict[str, Any] = {}
    for name in SAMPLING:
        for requests in (1, 16, 128):
            times = host_ms(requests, name, repeats)
            result[f"{name}, {requests} at once"] = {
                **count_operations(requests, name),
                "host_ms": times,
            }
    result["kernels a layer"] = {f"{n} at once": kernels_a_layer(n) for n in (1, 16)}
    for name in ("llada2-mini", "diffusion-gemma"):
        model = replace(models.find(name, "cpu"), width=32)
        result["kernels a layer"][name] = kernels_a_mixture_layer(model)
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
    ):
        result["times the logits are read or written"] = child.submit(logit_traffic).result()
    return result


def count_operations(requests: int, sampling: str, shape: Shape = TINY) -> dict[str, int]:
    """Each count is the most that any step had, of those that replayed a graph captured before."""
    most: Counter[str] = Counter()
    with _engine(shape) as (worker, build, activity):
        launch = worker.launch

        def counted(*arguments: Any) -> Reader:
            replays, captured = activity.replays, len(_graphs(worker))
            with Tape() as tape:
                read = launch(*arguments)
            if captured < len(_graphs(worker)):
                return read
            names = [operation.name for operation in tape.operations]
            kernels = activity.last_replayed
            logits = next(k.inputs[0] for k in kernels if k.name == "dllm::sample")
            counts = Counter(
                operations=len(names),
                uploads=names.count(UPLOAD),
                readbacks=names.count("aten::to") + names.count("aten::_to_copy"),
                replays=activity.replays - replays,
                kernels=len(kernels),
                kernels_on_all_logits=sum(
                    any(x.shape == logits.shape for x in kernel.inputs + kernel.outputs)
                    for kernel in kernels
                ),
            )
            most.update(counts - most)
            return read

        with mock.patch.object(worker, "launch", counted):
            loading.answer(worker, build, _requests(requests, sampling, 0, prompt=4, answer=8))
    return dict(most)


def kernels_a_layer(requests: int) -> int:
    one, two = (count_operations(requests, "greedy", replace(TINY, layers=n)) for n in (1, 2))
    return two["kernels"] - one["kernels"]


def kernels_a_mixture_layer(model: models.Model) -> int:
    """With its attention. A model's first layer may be dense, so the third is counted."""
    counts = []
    for layers in (2, 3):
        with (
            mock.patch.object(PaddedExecutor, "_usual_shapes", return_value=[]),
            models.started(
                model.with_layers(layers), "cpu", kernels="untuned", cuda_graphs=False
            ) as system,
            torch.inference_mode(),
            Tape() as tape,
        ):
            runner = cast(TorchRunner, system.worker.runner)
            runner.run_largest_pass(replace(runner.capacity, max_batch_tokens=model.width), 1)
            counts.append(sum(operation.is_kernel for operation in tape.operations))
            del runner
    return counts[1] - counts[0]


def host_ms(requests: int, sampling: str, repeats: int) -> list[float]:
    """The mean time from one step to the next, on a device that takes no time at all.

    The first run's graphs compute their results. Later runs take the same steps, and are given
    those results. What is left is the scheduler, the worker and the text, with no overlap.
    """

    def every_row(*_: object) -> int:
        return worker.capacity.chunked_prefill_size

    with (
        _engine(TINY, overlap=False) as (worker, build, _),
        # Or the clock would choose the batches.
        mock.patch.object(Fairness, "prompt_budget", every_row),
    ):
        results: list[list[torch.Tensor]] = []
        marks: list[float] = []

        def run(turn: int) -> float:
            marks.clear()
            loading.answer(worker, build, _requests(requests, sampling, turn, 128, 64))
            return 1000 * (marks[-1] - marks[0]) / (len(marks) - 1)

        def timed(batch: list[Segment], *rest: Any, launch: Any = worker.launch) -> Any:
            if len(batch) == requests:
                marks.append(time.perf_counter())
            return launch(batch, *rest)

        def keep(replay: Work) -> list[torch.Tensor]:
            results.append([report.clone() for report in replay()])
            return results[-1]

        with mock.patch.object(worker, "launch", timed):
            run(0)  # captures the graphs
            replays = _graphs(worker)
            replays |= {shape: partial(keep, replay) for shape, replay in replays.items()}
            run(1)
            calm_collector()  # as the server does, once it is warm
            replays |= dict.fromkeys(replays, partial(next, itertools.cycle(results)))
            return [round(run(2 + turn), 3) for turn in range(repeats)]


def logit_traffic() -> dict[str, float]:
    """The head's one write, plus the sampler's loads as Triton's interpreter counts them."""
    from triton.runtime.interpreter import InterpreterBuilder

    load, loaded, result = InterpreterBuilder.create_masked_load, [], {}

    def counted(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        loaded.append(int(mask.data.sum()))
        return load(builder, pointers, mask, *rest)

    noise = torch.randn(1, SDAR_1_7B.vocab, generator=torch.Generator().manual_seed(0))
    for name, rule in {"greedy": (0, 1), "top_p 0.9": (1, 0.9), "top_p 0.999": (1, 0.999)}.items():
        reads = []
        for spread in (0.01, 1, 4):
            loaded.clear()
            rest = torch.zeros(1), torch.tensor([[*rule, 0.0, 0.0, 0.0]]), torch.zeros(1).int()
            with mock.patch.object(InterpreterBuilder, "create_masked_load", counted):
                sample(noise * spread, *rest)
            reads.append(sum(loaded) / SDAR_1_7B.vocab)
        result[name] = round(1 + max(reads), 2)
    return result


@contextlib.contextmanager
def _engine(
    shape: Shape, overlap: bool = True
) -> Iterator[tuple[ThreadedWorker, RequestBuilder, Activity]]:
    """Each shape is captured when it first comes, and none beforehand, which would be slow here."""
    with (
        tempfile.TemporaryDirectory() as folder,
        cuda_path() as activity,
        mock.patch.object(graphs, "STEPS_BEFORE_CAPTURE", 1),
        mock.patch.object(PaddedExecutor, "_usual_shapes", return_value=[]),
    ):
        model = str(write(shape, Path(folder)))
        settings = Settings(
            model=model,
            overlap=overlap,
            kernels="untuned",
            max_batch_tokens=4096,
            max_model_len=256,
        )
        worker, build = loading.load(settings)
        yield worker, build, activity


def _graphs(worker: ThreadedWorker) -> dict[graphs.Shape, Work]:
    return cast(PaddedExecutor, worker.executor).graphs.replays


def _requests(
    count: int, sampling: str, turn: int, prompt: int, answer: int
) -> list[dict[str, Any]]:
    parameters = {"max_tokens": answer, "ignore_eos": True, "threshold": 1, **SAMPLING[sampling]}
    prompts = Workload("step", count, prompt, answer).prompts(turn, TINY.vocab)
    return [{"input_ids": own, "sampling_parameters": parameters} for own in prompts]
