"""What follows from an algorithm's class. Other code asks here, and does not test `canvas_kind`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm


@dataclass(frozen=True, slots=True)
class Traits:
    denoises: bool  # it fills its canvas to the end, unlike one that checks guesses
    starts_from_noise: bool
    is_built_in: bool  # so it is known to keep fixed shapes, and can be captured in a graph
    opens_ahead: bool  # the device can start its next canvas without the host
    numbers: tuple[str, ...]  # the parameters that may differ between canvases stepped together
    texts: tuple[str, ...]  # the others


@cache
def traits_of(algorithm: type[Algorithm]) -> Traits:
    denoises = algorithm.canvas_kind in ("masks", "noise")
    is_built_in = algorithm.__module__.startswith(f"{__package__}.")
    # A plugin's `guess` may read the canvas before, and its state is kept by the host.
    has_own_opening = (
        algorithm.guess is not Algorithm.guess
        or algorithm.initial_state is not Algorithm.initial_state
    )
    fields = algorithm.model_fields
    numbers = tuple(name for name in fields if fields[name].annotation in (int, float, bool))
    return Traits(
        denoises,
        starts_from_noise=algorithm.canvas_kind == "noise",
        is_built_in=is_built_in,
        opens_ahead=denoises and (is_built_in or not has_own_opening),
        numbers=numbers,
        texts=tuple(name for name in fields if name not in numbers),
    )


def shared_parameters(algorithm: Algorithm, rows: Tensor) -> dict[str, Any]:
    """Those that are the same for all canvases of a step. A number among them, which a field such
    as `int | None` may hold, has the shape of any other: that of `rows`, [n, 1].
    """
    values = {name: getattr(algorithm, name) for name in traits_of(type(algorithm)).texts}
    return {
        name: torch.full_like(rows, value) if isinstance(value, int | float) else value
        for name, value in values.items()
    }
