"""The scheduler's own cost, its two ways of batching, and what its cache saves."""

import itertools
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import Future
from pathlib import Path
from tempfile import TemporaryDirectory

from dllm_backend import IncomingMessage, Settings
from dllm_backend.algorithms.low_confidence import LowConfidence
from dllm_backend.batch import CanvasOutcome, Capacity, PassResults, Segment, Worker
from dllm_backend.collector import calm_collector
from dllm_backend.engine import loading
from dllm_backend.engine.engine import Engine
from dllm_backend.inputs.builder import RequestBuilder
from dllm_backend.layout import Layout
from dllm_backend.request import Generation, GenerationRequest, SequenceSpec
from dllm_backend.scheduler.loop import DllmScheduler
from dllm_backend.scheduler.policies import POLICIES
from load.bench.quality import chat
from load.checkpoints import BENCH, BLOCK, write
from training.tasks import unseen_examples

RUNNING = 256


class TimedWorker:
    """Settles a slot a pass, and notes how long the scheduler took since the last one."""

    capacity = Capacity(1 << 16, 16, 4096, 8192, 2048, RUNNING, overlap=False, mask_token_id=1)
    kernel_fallbacks = 0

    def __init__(self) -> None:
        self.death: Future[str] = Future()
        self.gaps: list[float] = []
        self._left_at = time.perf_counter()
        self._steps: dict[int, int] = {}

    def submit(self, batch: list[Segment], *, follows: bool) -> Future[PassResults]:
        if len(batch) > 0.9 * RUNNING:
            self.gaps.append(time.perf_counter() - self._left_at)
        results = PassResults({}, {}, [])
        for index, segment in enumerate(batch):
            if segment.canvas:
                step = 1 if segment.opens_canvas else self._steps[segment.sequence_id] + 1
                self._steps[segment.sequence_id] = step
                if step == BLOCK:
                    results.canvases[index] = CanvasOutcome(
                        [7] * BLOCK, [0] * BLOCK, step, BLOCK, 0
                    )
        future: Future[PassResults] = Future()
        future.set_result(results)
        self._left_at = time.perf_counter()
        return future

    def release(self, sequence_id: int) -> None:
        self._steps.pop(sequence_id, None)


def step_ms(policy: str, waiting: int) -> float:
    """The mean over 400 steps, with the queue kept full."""
    settings = Settings.model_validate(
        {
            "schedule_policy": policy,
            "max_running_requests": RUNNING,
            "max_waiting_requests": waiting,
        }
    )
    rng, worker = random.Random(0), TimedWorker()
    scheduler = DllmScheduler(worker, settings=settings)

    def request(number: int) -> IncomingMessage:
        prompt = [2 + number % 8] * 128 + rng.choices(range(9, 999), k=32)
        generation = Generation(LowConfidence(), rng.randint(64, 256), opens_ahead=True)
        sample = SequenceSpec(prompt, Layout("grid").pattern(BLOCK, len(prompt), 0))
        return IncomingMessage(
            str(number), "new_request", GenerationRequest([sample], generation, stream=True)
        )

    messages = [request(number) for number in range(RUNNING + waiting + 1000)][::-1]
    for _ in range(RUNNING + waiting):
        scheduler.inbox.put(messages.pop())
    while len(worker.gaps) < 420:  # turned by hand, so that it can be fed
        scheduler.receive(wait=False)
        scheduler.turn()
        while not scheduler.outbox.empty():
            message = scheduler.outbox.get()
            if message.type == "error":
                raise message.data
            if message.type != "stream":
                scheduler.inbox.put(messages.pop())
    return 1000 * statistics.mean(worker.gaps[20:])


def batching(repeats: int) -> list[dict[str, dict[str, float]]]:
    loaded = loading.load(Settings())
    calm_collector()  # as the server does
    return [{mode: _batched(mode, *loaded) for mode in ("fdfo", "sync")} for _ in range(repeats)]


def _batched(mode: str, worker: Worker, build: RequestBuilder) -> dict[str, float]:
    """32 callers on the bundled model, at a threshold that makes blocks differ in their passes."""
    settings = Settings.model_validate({"batching": mode, "max_running_requests": 32})
    requests = [
        build.build(chat(p, max_tokens=32, threshold=0.9999)) for p in unseen_examples(1000)
    ]
    with Engine.local(worker, settings) as engine:
        started = time.perf_counter()
        outputs = engine.answer(requests)
        seconds = time.perf_counter() - started
    return {
        "tokens_per_s": sum(len(output.samples[0].token_ids) for output in outputs) / seconds,
        "passes": engine.scheduler.stats.forward_passes_total,
        "running_ms": 1000
        * statistics.median(o.stats.total_s - o.stats.queue_s for o in outputs if o.stats),
    }


def cached_prefix() -> dict[str, float]:
    """Seconds to the first block after a prefix of 1,024 tokens, on the bench shape."""
    with TemporaryDirectory() as folder:
        worker, build = loading.load(Settings(model=str(write(BENCH, Path(folder)))))
    engine = Engine.local(worker)
    seconds: dict[str, list[float]] = {"cold_s": [], "cached_s": []}
    for _ in range(5):
        prefix = random.choices(range(5, BENCH.vocab), k=1024)
        for timings in seconds.values():
            prompt = prefix + random.choices(range(5, BENCH.vocab), k=4)
            request = {
                "input_ids": prompt,
                "sampling_parameters": {"max_tokens": 4, "ignore_eos": True},
            }
            timings += [o.stats.total_s for o in engine.answer([build.build(request)]) if o.stats]
    engine.close()
    return {name: statistics.median(timings) for name, timings in seconds.items()}


def step_costs(repeats: int) -> dict[str, list[float]]:
    calm_collector()  # as the server does
    costs = defaultdict(list)
    for _, policy, waiting in itertools.product(range(repeats), POLICIES, (1024, 10240)):
        costs[f"{policy}, {waiting} waiting"].append(step_ms(policy, waiting))
    return costs
