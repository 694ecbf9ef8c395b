"""Measures everything that docs/performance.md reports. Prints tables; writes JSON and plots."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from load.bench import (
    approximate,
    checks,
    close,
    decisions,
    drafts,
    footprint,
    gateway,
    gemma,
    images,
    isolation,
    mixture,
    offline,
    overload,
    quality,
    quantized,
    release,
    report,
    sampler,
    scaling,
    scheduling,
    speed,
    step,
    training,
)
from load.faults import without_faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("bench-results"))
    parser.add_argument("--against", default=release.LAST_RELEASE, help="For release and loading.")
    parser.add_argument("parts", nargs="*", help="Only these parts.")
    args = parser.parse_args()
    parts: dict[str, Callable[[], Any]] = {
        "speed": partial(speed.measure, args.repeats),
        "close": partial(close.measure, args.repeats),
        "footprint": footprint.measure,
        "checks": partial(checks.measure, args.repeats),
        "gateway": partial(gateway.measure, args.repeats),
        "images": partial(images.measure, args.repeats),
        "tradeoff": quality.tradeoff,
        "llama": partial(quantized.speed, args.repeats),
        "mixture": partial(mixture.speed, args.repeats),
        "loading": partial(mixture.loading, args.repeats, args.against),
        "gemma": partial(gemma.measure, args.repeats),
        "drift": quantized.drift,
        "drafts": partial(drafts.measure, args.repeats),
        "approximate": partial(approximate.measure, args.repeats),
        "jacobi": quality.jacobi,
        "scheduler": partial(scheduling.step_costs, args.repeats),
        "step": partial(step.measure, args.repeats),
        "sampler": partial(sampler.measure, args.repeats),
        "release": partial(release.measure, args.repeats, args.against),
        "batching": partial(scheduling.batching, args.repeats),
        "prefix": scheduling.cached_prefix,
        "decisions": partial(decisions.measure, args.repeats),
        "isolation": isolation.measure,
        "offline": partial(offline.measure, args.repeats),
        "training": partial(training.measure, args.repeats),
        "ranks": scaling.ranks,
        "actors": partial(scaling.actors, args.repeats),
        "routing": partial(scaling.routing, args.repeats),
        "overload": partial(overload.goodput, args.repeats),
    }
    for name in set(args.parts) - parts.keys():
        parser.error(f"{name} is not one of {', '.join(parts)}")
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.parts or parts:
        # Each part has its own process, so that no part's threads are left to slow the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            result = child.submit(without_faults, parts[name]).result()
        (args.output / f"{name}.json").write_text(json.dumps(result, indent=1), "utf-8")
        _show(name, result, args.output)


def _show(name: str, result: Any, folder: Path) -> None:
    if name == "speed":
        report.plot_speed(result, folder / "speed.png")
        lines = [*report.table(result), "", *report.speed_bars(result), ""]
        lines += [f"Resident MB: {result['resident_mb']}", f"Answers: {result['agreement']}"]
    elif name == "close":
        lines = list(report.close_bars(result))
    else:
        lines = [f"{name} {json.dumps(result)}"]
    print(*lines, sep="\n", flush=True)
    if name == "tradeoff":
        report.plot_tradeoff(result, folder / "tradeoff.png")
    if name == "speed" and result["agreement"]["different"]:
        sys.exit("The systems wrote different tokens, and no near-tie explains it.")


if __name__ == "__main__":
    main()
