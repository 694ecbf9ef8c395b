"""Which adapter is in which slot on the device, and so which slot each row of a pass uses."""

from collections.abc import Callable

import numpy as np

from dllm_backend.batch import Segment
from dllm_backend.kernels.transfer import Indices
from dllm_backend.models.adapters import AdapterSlots
from dllm_backend.models.peft import Adapter
from dllm_backend.workers.plan import StepPlan


class AdapterCache:
    """Admission sees to it that a pass's adapters fit. The least recently used makes room."""

    def __init__(self, slots: AdapterSlots, write: Callable[[int, Adapter], None]) -> None:
        self._slots, self._write, self._drafting = slots, write, slots.room.drafting
        self._held: dict[bytes, int] = {}  # by key, the least recently used first

    def slots_for(self, plan: StepPlan) -> Indices | None:
        """None if every row uses the base model."""
        adapters = [segment.sample.adapter for segment in plan.segments]
        drafts = [i for i, own in enumerate(plan.segments) if self._drafting and _drafts(own)]
        wanted = {own.key: own for own in (*adapters, drafts and self._drafting) if own}
        if not wanted:
            return None
        for key in wanted.keys() & self._held.keys():
            self._held[key] = self._held.pop(key)
        for key in wanted.keys() - self._held.keys():
            self._load(wanted[key])

        rows = plan.rows
        slots = np.array([self._held[own.key] if own else 0 for own in adapters]).repeat(
            rows.counts
        )
        for index in drafts:
            segment, end = plan.segments[index], rows.first_rows[index] + rows.counts[index]
            assert segment.canvas and self._drafting
            # Rows before these are context, whose keys and values are kept.
            slots[end - (segment.end - segment.canvas.first_row) : end] = self._held[
                self._drafting.key
            ]
        return slots

    def _load(self, adapter: Adapter) -> None:
        if len(self._held) == self._slots.count:
            del self._held[next(iter(self._held))]
        slot = min(set(range(1, self._slots.count + 1)) - set(self._held.values()))
        self._write(slot, adapter)
        self._held[adapter.key] = slot


def _drafts(segment: Segment) -> bool:
    sample = segment.sample
    return segment.opens_canvas and sample.attention.layout.speculates and not sample.adapter
