"""The results as tables, held against the bars, and as plots."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from load.bench import speed as systems
from load.bench.workload import CROWD, EIGHT, LONG_CONTEXT, LONG_PROMPT, MANY, ONE, Workload
from load.checkpoints import BENCH

Results = dict[str, Any]
COLUMNS = ["tokens_per_s", "first_token_s", "between_blocks_s", "tokens_per_pass"]
# The workload, the system, the one that it is held against, and the bar.
Ratio = tuple[Workload, str, str, float]
SPEED: list[Ratio] = [
    (ONE, systems.OURS, systems.SGLANG, 4),
    (EIGHT, systems.OURS, systems.SGLANG, 2.5),
    (LONG_PROMPT, systems.OURS, systems.SGLANG, 15),
    (ONE, systems.OURS, systems.LOOP, 3),
    (EIGHT, systems.OURS, systems.LOOP, 1),
    (MANY, systems.OURS, systems.LOOP, 1),
    (ONE, systems.SGLANG_WORKER, systems.SGLANG, 1.15),
    (LONG_PROMPT, systems.SGLANG_WORKER, systems.SGLANG, 5),
]
CLOSE: list[Ratio] = [
    (ONE, systems.OURS, systems.LIMIT, 0.6),
    (EIGHT, systems.OURS, systems.LIMIT, 0.75),
    (MANY, systems.OURS, systems.LIMIT, 0.75),
    (ONE, systems.OURS, systems.DIRECT, 0.95),
    (EIGHT, systems.OURS, systems.DIRECT, 0.95),
    (EIGHT, systems.INT8, systems.OURS, 1.4),
]


def spread(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})" if values else ""


def _speeds(speed: Results, workload: Workload, system: str) -> list[float]:
    return [run["tokens_per_s"] for run in _runs(speed, workload, system)]


def _runs(speed: Results, workload: Workload, system: str) -> list[dict[str, float]]:
    """SGLang counts at the faster of its two batching modes."""
    runs = speed["runs"][workload.name]
    names = {system, systems.SGLANG_SYNC} if system == systems.SGLANG else {system}
    candidates: list[list[dict[str, float]]] = [runs[name] for name in names & runs.keys()]
    return max(candidates, key=lambda own: median(run["tokens_per_s"] for run in own))


def table(speed: Results) -> Iterator[str]:
    yield "| Workload | System | Tokens/s | First token, s | Between blocks, s | Tokens per pass |"
    yield "|---" * 6 + "|"
    for workload, by_system in speed["runs"].items():
        for system, runs in by_system.items():
            medians = [
                f"{median(r[c] for r in runs):.3g}" if c in runs[0] else "" for c in COLUMNS[1:]
            ]
            cells = [workload, system, spread([run[COLUMNS[0]] for run in runs]), *medians]
            yield f"| {' | '.join(cells)} |"


def speed_bars(speed: Results) -> Iterator[str]:
    yield from _bars(speed, SPEED)
    crowd, eight = (_speeds(speed, workload, systems.OURS) for workload in (CROWD, EIGHT))
    yield _bar("80 at once over 8 at once", crowd, eight, 1)


def close_bars(close: Results) -> Iterator[str]:
    yield from _bars(close, CLOSE)
    long, short = (
        [1 / run["between_blocks_s"] for run in _runs(close, workload, systems.OURS)]
        for workload in (LONG_CONTEXT, ONE)
    )
    min_ratio = _multiplications(ONE) / _multiplications(LONG_CONTEXT)
    yield _bar("Blocks per second at ten times the context", long, short, min_ratio)


def _bars(results: Results, ratios: list[Ratio]) -> Iterator[str]:
    yield "| Measure | Result | Bar | Met |\n|---|---|---|---|"
    for workload, a, b, min_ratio in ratios:
        ours, theirs = (_speeds(results, workload, name) for name in (a, b))
        yield _bar(f"{workload.name}: {a} over {b}", ours, theirs, min_ratio)


def _bar(name: str, ours: list[float], theirs: list[float], min_ratio: float) -> str:
    """Each ratio is taken within a round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    verdict = "yes" if median(ratios) >= min_ratio else "no"
    return f"| {name} | {spread(ratios)} | {min_ratio:.3g} | {verdict} |"


def _multiplications(workload: Workload) -> float:
    """Counted per row, in the middle of the answer. Half of a block's rows reach the head."""
    *layers, head = (outputs * inputs for outputs, inputs in BENCH.products())
    context = workload.prompt + workload.answer / 2
    return sum(layers) + head / 2 + 2 * context * BENCH.layers * BENCH.heads * BENCH.head_dim


def plot_speed(speed: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    shown = [systems.OURS, systems.SGLANG_WORKER, systems.SGLANG, systems.LOOP, systems.LIMIT]
    for axes, workload in zip(figure.subplots(1, 3), (ONE, EIGHT, LONG_PROMPT), strict=True):
        runs = speed["runs"][workload.name]
        key = "first_token_s" if workload is LONG_PROMPT else "tokens_per_s"
        values = {
            name: [run[key] for run in _runs(speed, workload, name)]
            for name in reversed(shown)
            if name in runs
        }
        colors = ["#2a7f62" if name in shown[:2] else "#a0a4a8" for name in values]
        drawn = axes.barh(list(values), list(map(median, values.values())), color=colors)
        axes.bar_label(drawn, fmt="%.3g", padding=3)
        unit = "seconds to first token (less is better)" if workload is LONG_PROMPT else "tokens/s"
        axes.set(title=workload.name, xlabel=unit)
        axes.margins(x=0.18)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def plot_tradeoff(points: list[Results], path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for algorithm, marker in zip(
        dict.fromkeys(p["algorithm"] for p in points), "osD^v", strict=False
    ):
        own = sorted(
            (p["tokens_per_pass"], 100 * p["accuracy"])
            for p in points
            if p["algorithm"] == algorithm
        )
        axes.plot(*zip(*own, strict=True), marker=marker, alpha=0.7, label=algorithm)
    axes.set(
        xlabel="tokens per pass", ylabel="% right of 500 unseen prompts", title="The bundled model"
    )
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
