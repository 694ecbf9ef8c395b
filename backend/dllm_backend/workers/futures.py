"""Keeps recent steps' canvases on the device, so that the next step need not wait for the host."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from dllm_backend.algorithms.base import Canvases


@dataclass(slots=True)
class StepCanvases:
    """One step's results, by group, and each segment's row within its group."""

    step: int
    groups: dict[Hashable, Canvases] = field(default_factory=dict)
    rows: dict[int, int] = field(default_factory=dict)


class FutureRing:
    """A step reads its predecessor's slot and writes the other, so none in use is overwritten."""

    def __init__(self) -> None:
        self._slots: list[StepCanvases | None] = [None, None]

    def put(self, canvases: StepCanvases) -> None:
        self._slots[canvases.step % 2] = canvases

    def get(self, step: int) -> StepCanvases:
        canvases = self._slots[step % 2]
        if canvases is None or canvases.step != step:
            raise RuntimeError(f"a placeholder refers to step {step}, which left no result")
        return canvases
