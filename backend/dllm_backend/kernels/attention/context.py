"""What attention needs to know about a pass: its rows, and where their keys and values are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from dllm_backend.kernels.transfer import Indices

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Rows:
    """A pass's rows, segment after segment. A segment's keys are its positions 0 to `ends`."""

    counts: Indices  # [segments]
    ends: Indices  # [segments]
    first_rows: Indices  # [segments]
    first_pages: Indices  # [segments]: where each one's pages start in `pages`
    pages: Indices
    page_size: int
    segment: Indices  # [rows]
    positions: Indices  # [rows]
    visible_until: Indices  # [rows]
    window_end: Indices  # [rows]: a sliding window counts back from here
    # [3, segments], in a pass with drafts. A draft shares its sequence's pages, so its own
    # positions, from the first figure to the second, lie the third further on in its page list.
    displaced: Indices | None = None

    def slots(self, segment: Indices, positions: Indices) -> Indices:
        """Where in the KV pool these positions are."""
        if self.displaced is not None:
            start, end, distance = self.displaced[:, segment]
            positions = positions + distance * ((start <= positions) & (positions < end))
        page = positions // self.page_size
        return (self.pages[self.first_pages[segment] + page] - page) * self.page_size + positions


@dataclass(frozen=True, slots=True)
class PaddedRows:
    """The rows on a GPU, padded to a fixed count. A graph may read these, but not `Rows`."""

    page_size: int
    slots: Tensor  # [rows]: where each row's keys and values go
    # [rows] each. With overlap the device changes these, so they overrule those of `Rows`.
    visible_until: Tensor
    window_end: Tensor
    tiles: Tensor  # their count, then what `cut_into_tiles` made
    pages: Tensor
    arrivals: Tensor  # int32 [MAX_SPLIT_TILES * heads]: zeros, which the kernel leaves as zeros


@dataclass(frozen=True, slots=True)
class KVContext:
    rows: Rows
    pool: list[Tensor]  # [slots, 2 * kv_heads, size] for each layer, with keys before values
    padded: PaddedRows | None = None
    _plans: dict[object, Any] = field(default_factory=dict)

    def plan(self, key: object, make: Callable[[], T]) -> T:
        """A kernel's own view of the pass: made for its first layer, and shared by the rest."""
        if key not in self._plans:
            self._plans[key] = make()
        planned: T = self._plans[key]
        return planned
