"""`dllm-triton sweep`: quality against tokens per pass, on the user's own prompts."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dllm_backend.check.gsm8k import NUMBER, final_number
from dllm_backend.engine.llm import LocalClient
from dllm_backend.errors import StartupError
from dllm_backend.settings import Settings
from dllm_client.commands.batch.lines import read_lines
from dllm_client.commands.batch.tasks import Keys, Options, Task
from dllm_client.commands.terminal import harmless, progress_bar
from dllm_client.protocol.errors import DllmError

Json = dict[str, Any]

EXPECTED = "expected"
# The first of these that an algorithm has is the one that is varied.
RANGES = {
    "threshold": (0.99, 0.95, 0.9, 0.8, 0.7, 0.5, 0.3),
    "factor": (0.5, 1, 2, 4),
    "entropy_bound": (0.03, 0.1, 0.3, 1, 3),
}
# The first that the model can use decodes one token per pass, or as near to that as it can.
REFERENCES: list[Json] = [
    {"algorithm": "low_confidence", "threshold": 1},
    {"algorithm": "jacobi", "diffusion_canvas_length": 1},
    {"algorithm": "renoise", "entropy_bound": 0},
]
REPEATS = {"fast_diffuser": "low_confidence"}  # one rule, but for slots exactly at the threshold
TELLING_MARGIN = 0.03  # which 100 prompts reach, if no answer changes


class Trial(NamedTuple):
    parameters: Json
    scores: list[bool]  # of each answer
    tokens_per_pass: float
    tokens_per_s: float

    @property
    def quality(self) -> float:
        return sum(self.scores) / len(self.scores)

    @property
    def flags(self) -> str:
        others = {k: v for k, v in self.parameters.items() if k != "algorithm"}
        config = f" --algorithm-config '{json.dumps(others)}'" * bool(others)
        return f"--algorithm {self.parameters['algorithm']}{config}"

    @property
    def label(self) -> str:
        (_, name), *others = self.parameters.items()
        return " ".join([name, *(f"{key}={value}" for key, value in others)])


def sweep(
    settings: Settings, file: str, options: Options, algorithms: Sequence[str], plot: Path | None
) -> None:
    lines = read_lines(file, options.prompt_column)
    if plot and (plot.suffix.lower() not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise StartupError(f"--plot is {plot}: name a .png, .svg or .pdf in a folder that exists")
    client = LocalClient(settings)
    offer = client.describe()
    tasks, keys = [Task() for _ in lines], Keys(offer["parameters"])
    for task, line in zip(tasks, lines, strict=True):
        try:
            task.read(line, options, keys)
            client.check(task.inputs(options.parameters, {}))
            if task.embeds:
                raise StartupError(f"line {line.number} asks for an embedding, which has no passes")
        except DllmError as error:
            raise StartupError(f"line {line.number}: {error}") from None
    expected = _expected(tasks, [line.number for line in lines])
    grid = list(_grid(offer, algorithms))
    trials, first = [], None
    with client.engine, progress_bar("answers", len(grid) * len(tasks)) as advance:
        print(
            f"{'Setting':44}{'Right' if expected else 'Same':>8}{'Tokens/pass':>13}{'Tokens/s':>10}"
        )
        for parameters in grid:
            texts, *speeds = _run(client, tasks, options.parameters, parameters, advance)
            first = first or texts
            scores = map(is_right, texts, expected) if expected else map(str.__eq__, texts, first)
            trials.append(own := Trial(parameters, list(scores), *speeds))
            figures = f"{own.quality:8.1%}{own.tokens_per_pass:13.2f}{own.tokens_per_s:10.0f}"
            print(harmless(f"{own.label:44}{figures}"), flush=True)
    reference = trials[0]
    best = max(
        (own for own in trials if own.quality >= reference.quality),
        key=lambda own: own.tokens_per_pass,
    )
    print(harmless("\n".join(["", *_verdict(best, reference)])))
    if plot:
        _plot(trials, best, "Right answers" if expected else "Same as the first setting", plot)


def is_right(text: str, expected: str) -> bool:
    """A number must be the answer's last or boxed one. Other text must be all of the answer."""
    if NUMBER.fullmatch(expected.strip()):
        return final_number(text) == final_number(expected)
    one, other = (re.sub(r"\s+", " ", own).strip(" .").casefold() for own in (text, expected))
    return one == other


def _expected(tasks: list[Task], numbers: list[int]) -> list[str]:
    values = [{k.strip().lower(): v for k, v in own.extra.items()}.get(EXPECTED) for own in tasks]
    missing = [
        n for n, own in zip(numbers, values, strict=True) if own is None or not str(own).strip()
    ]
    if 0 < len(missing) < len(tasks):
        raise StartupError(f"line {missing[0]} has no {EXPECTED} answer, and other lines have one")
    return [] if missing else list(map(str, values))


def _grid(offer: Json, chosen: Sequence[str]) -> Iterator[Json]:
    """The reference comes first."""
    known = offer["algorithms"]
    for name in set(chosen) - known.keys():
        raise StartupError(f"--try is {name!r:.80}: this model can use {', '.join(known)}")
    yield next(
        (own for own in REFERENCES if own["algorithm"] in known), {"algorithm": next(iter(known))}
    )
    for name in chosen or [own for own in known if REPEATS.get(own) not in known]:
        key = next((own for own in (*RANGES, "steps") if own in known[name]), None)
        steps = sorted({max(1, offer["block_size"] // part) for part in (2, 4, 8)}, reverse=True)
        yield from (
            [{"algorithm": name, key: v} for v in RANGES.get(key, steps)]
            if key
            else [{"algorithm": name}]
        )


def _run(
    client: LocalClient, tasks: list[Task], common: Json, fixed: Json, advance: Callable[[], None]
) -> tuple[list[str], float, float]:
    """The answers, and their tokens per pass and per second."""
    client.admin.call({"call": "reset_prefix_cache"})  # or the first setting alone would prefill
    texts, tokens, passes, started = [""] * len(tasks), 0, 0, time.monotonic()
    inputs = (task.inputs({"seed": 0} | common, fixed) | {"stream": False} for task in tasks)
    for index, output in client.outputs(map(client.prepare, inputs)):
        assert output.stats
        texts[index] = output.samples[0].text
        tokens, passes = tokens + len(output.samples[0].token_ids), passes + output.stats.passes
        advance()
    return texts, tokens / passes, tokens / (time.monotonic() - started)


def _verdict(best: Trial, reference: Trial) -> Iterator[str]:
    if not reference.quality:
        yield f"No answer of the first setting is right, so check the column {EXPECTED}."
        return
    if best is reference:
        yield "Every faster setting loses something."
    else:
        gain = best.tokens_per_pass / reference.tokens_per_pass
        yield f"The fastest that loses nothing: {best.label}, with {gain:.1f}x the tokens per pass."
        yield f"  {best.flags}"
    pairs, count = list(zip(reference.scores, best.scores, strict=True)), len(best.scores)
    broken, mended = pairs.count((True, False)), pairs.count((False, True))
    if broken:
        yield f"It got {broken} answers wrong that were right, and {mended} the other way."
    # At 95% confidence. The first bound is for no change at all.
    margin = max(
        1 - 0.05 ** (1 / count), (broken - mended + 1.645 * math.sqrt(broken + mended)) / count
    )
    if margin > TELLING_MARGIN:
        yield f"{count} prompts are too few to tell: a loss of {margin:.0%} could go unseen."
    else:
        yield f"With {count} prompts, a loss of about {margin:.1%} could still go unseen."


def _plot(trials: list[Trial], best: Trial, measure: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Tokens per pass", ylabel=f"{measure}, %")
    for name in dict.fromkeys(own.parameters["algorithm"] for own in trials):
        points = [
            (t.tokens_per_pass, 100 * t.quality)
            for t in trials
            if t.parameters["algorithm"] == name
        ]
        axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=4, label=name)
    axes.plot(best.tokens_per_pass, 100 * best.quality, "k*", markersize=13, label=best.label)
    axes.legend(fontsize="small")
    figure.savefig(file)
