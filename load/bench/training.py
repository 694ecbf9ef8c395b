"""What adapters cost a pass, how long an update takes, and what sleep gives back."""

import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil
from safetensors import safe_open

from dllm_backend import LLM
from dllm_backend.models.weights import Weights
from dllm_backend.workers.torch_runner import TorchRunner
from load.bench.report import spread
from load.bench.workload import EIGHT
from load.checkpoints import BENCH, write, write_adapter

ADAPTERS, RANK, POOL_TOKENS = 4, 16, 4096
ROUNDS_PER_REPEAT = 3
Figures = dict[str, list[float]]


def measure(repeats: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        model = write(BENCH, Path(folder, "model"))
        figures = _adapters(model, repeats * ROUNDS_PER_REPEAT)
        for quantization in ("none", "int4"):
            own = _updates(model, quantization, repeats * ROUNDS_PER_REPEAT)
            figures |= {f"{name}, quantization {quantization}": own[name] for name in own}
        figures["pool_returned_by_sleep"] = [_sleep(model) for _ in range(repeats)]
    return {name: spread(values) for name, values in figures.items()}


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _adapters(model: Path, rounds: int) -> Figures:
    """Speeds, relative to that of an engine with no room for adapters."""
    modules = {
        f"{i}": write_adapter(model, model.with_name(f"{i}"), RANK, i) for i in range(ADAPTERS)
    }
    figures: Figures = defaultdict(list)
    with LLM(model) as base, LLM(model, lora_modules=modules) as adapted:
        cases: list[tuple[str, LLM, list[str | None]]] = [
            ("base", base, [None]),
            ("room_unused", adapted, [None]),
            ("four_adapters", adapted, [*modules]),
        ]
        for turn in range(1 + rounds):
            seconds = {}
            for label, llm, names in cases[:: 1 if turn % 2 else -1]:
                prompts = [
                    {"input_ids": prompt, "lora_name": names[index % len(names)]}
                    for index, prompt in enumerate(EIGHT.prompts(turn, BENCH.vocab))
                ]
                options = {"max_tokens": EIGHT.answer, "ignore_eos": True}
                seconds[label] = _seconds(partial(llm.generate, prompts, **options))
            for label in seconds.keys() - {"base"} if turn else ():
                figures[label].append(seconds["base"] / seconds[label])
    return figures


def _updates(model: Path, quantization: str, rounds: int) -> Figures:
    figures: Figures = defaultdict(list)
    size = (model / "model.safetensors").stat().st_size
    with LLM(model, quantization=quantization) as llm:
        worker = llm._open().worker
        assert isinstance(worker.runner, TorchRunner)
        bare = partial(worker.run_alone, partial(_read_and_pack, model, worker.runner.weights))
        for _ in range(rounds):
            bare_s, update_s = _seconds(bare), _seconds(partial(llm.update_weights, model))
            figures["update_s"].append(update_s)
            figures["update_over_read_and_pack"].append(update_s / bare_s)
            added = _peak_added_bytes(partial(llm.update_weights, model))
            figures["added_memory_over_checkpoint"].append(added / size)
    return figures


def _read_and_pack(model: Path, weights: Weights) -> None:
    with safe_open(model / "model.safetensors", "pt") as file:
        for name, weight in weights.named.items():
            tensor = file.get_tensor(name)
            for write_rows in weight.writers:
                write_rows(tensor)


def _peak_added_bytes(work: Callable[[], object]) -> int:
    process, thread = psutil.Process(), threading.Thread(target=work)
    before = peak = process.memory_info().rss
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.001)
    return int(peak - before)


def _sleep(model: Path) -> float:
    """Real prompts fill the pool first, since its pages become resident only then."""
    with LLM(model, max_total_tokens=POOL_TOKENS) as llm:
        runner = llm._open().worker.runner
        assert isinstance(runner, TorchRunner)
        size = sum(tensor.nbytes for tensor in runner.pool)
        llm.generate([[token] * 256 for token in range(5, 7 + POOL_TOKENS // 256)], max_tokens=1)
        before = psutil.Process().memory_info().rss
        llm.sleep()
        return float((before - psutil.Process().memory_info().rss) / size)
