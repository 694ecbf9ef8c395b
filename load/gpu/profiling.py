"""Where a step's time goes, by kernel."""

import itertools
from typing import Any
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from load.bench.local import Direct

STEPS = 8
SHOWN = 8


def profile_steps(
    system: Direct, prompts: list[list[int]], length: int, parameters: dict[str, Any]
) -> list[dict[str, Any]]:
    """Each kernel's microseconds and calls in one step, the slowest first. It prints the top."""
    worker = system.worker
    numbers = itertools.count()
    on_gpu = worker.runner.device.type == "cuda"
    launch = worker.launch
    first = 2 + sum(map(len, prompts)) // worker.capacity.chunked_prefill_size  # after prefill
    steps = STEPS if on_gpu else 2
    activities = [ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    with profile(activities=activities):
        pass  # the tracer can only be set up on the thread that imported torch
    profiler = profile(activities=activities)

    def profiled(*arguments: Any) -> Any:
        number = next(numbers)
        if number == first:
            profiler.start()  # here, because on a CPU it sees only its own thread
        elif number == first + steps:
            profiler.stop()
        return launch(*arguments)

    with mock.patch.object(worker, "launch", profiled):
        system.run(prompts, length, **parameters)
    rows = [
        {
            "us": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / steps,
            "calls": event.count / steps,
            "kernel": event.key[:100],
        }
        for event in profiler.key_averages()
        if event.device_type.name == ("CUDA" if on_gpu else "CPU")
    ]
    rows.sort(key=lambda row: -row["us"])
    total = {key: sum(row[key] for row in rows) for key in ("us", "calls")} | {"kernel": "all"}
    print(f"A step by kernel, {len(prompts)} at once\n      us   calls  kernel")
    for row in [*rows[:SHOWN], total]:
        print(f"{row['us']:8.1f} {row['calls']:7.1f}  {row['kernel'][:70]}")
    return rows
