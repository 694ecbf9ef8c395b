"""What attention needs to know about a pass: its rows, its pages, and on a GPU its tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dllm_backend.kernels.transfer import Indices

T = TypeVar("T")
# A tile's fields: its first row, its row count, its first page, which part of the keys it takes,
# the number of parts, and the three figures of `Rows.displaced`.
TILE_FIELDS = 8
# A tile with a large share of the pass's keys is split, or the GPU would wait for it alone.
MAX_SPLIT_TILES, MAX_PARTS, MIN_PART_KEYS = 64, 16, 256
MAX_HEADS = 1024


class Tiling(NamedTuple):
    """How a GPU cuts up the rows, for one kind of layer. A lane is one row and one head."""

    lanes: int  # of a tile
    shared: int  # a tile's heads, all on one KV head, so that they share its reads
    window: int = 0

    @property
    def rows(self) -> int:
        return self.lanes // self.shared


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
    # As `pages`, if sliding layers have a pool of their own. Those behind a window mean nothing.
    window_pages: Indices | None = None

    def sliding(self) -> "Rows":
        """As a layer with a sliding window sees them."""
        return self if self.window_pages is None else replace(self, pages=self.window_pages)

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
    tiling: Tiling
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
    padded_sliding: PaddedRows | None = None
    _plans: dict[object, Any] = field(default_factory=dict, init=False)

    def sliding(self) -> "KVContext":
        """As a layer with a sliding window sees it."""
        padded = self.padded_sliding or self.padded
        return self.plan("sliding", lambda: KVContext(self.rows.sliding(), self.pool, padded))

    def plan(self, key: object, make: Callable[[], T]) -> T:
        """A kernel's own view of the pass: made for its first layer, and shared by the rest."""
        if key not in self._plans:
            self._plans[key] = make()
        planned: T = self._plans[key]
        return planned


def new_arrivals(device: torch.device) -> torch.Tensor:
    return torch.zeros(MAX_SPLIT_TILES * MAX_HEADS, dtype=torch.int32, device=device)


def max_tiles(padded_rows: int, max_segments: int, tiling: Tiling) -> int:
    return min(padded_rows, max_segments + 1 + padded_rows // tiling.rows) + MAX_SPLIT_TILES


def cut_into_tiles(rows: Rows, padded_rows: int, pages_at: int, tiling: Tiling) -> Indices:
    """[tiles, TILE_FIELDS]. The parts of split tiles come first, each tile's side by side.

    `pages_at` is where `rows.pages` will start in the array that the kernel gets. Padding rows
    are in tiles too, so that their output is written.
    """
    count = len(rows.positions)
    is_first = np.zeros(padded_rows + 1, bool)
    is_first[:count] = (np.arange(count) - rows.first_rows[rows.segment]) % tiling.rows == 0
    is_first[count :: tiling.rows] = is_first[-1] = True
    (bounds,) = is_first.nonzero()
    first = bounds[:-1]
    segment = rows.segment.take(first, mode="clip")
    tiles = np.zeros((len(first), TILE_FIELDS), np.int64)
    tiles[:, 0], tiles[:, 1], tiles[:, 4] = first, bounds[1:] - first, 1
    tiles[:, 2] = rows.first_pages[segment] + pages_at
    if rows.displaced is not None:
        tiles[:, 5:] = rows.displaced[:, segment].T
    if rows.ends.max() < 2 * MIN_PART_KEYS:
        return tiles

    keys = rows.visible_until.take(bounds[1:] - 1, mode="clip") * (first < count)
    if tiling.window:
        keys = np.minimum(keys, keys - rows.window_end.take(first, mode="clip") + tiling.window)
        keys = keys.clip(min=0)
    part_keys = max(MIN_PART_KEYS, -(-keys.sum() // MAX_SPLIT_TILES))
    tiles[:, 4] = np.clip(keys // part_keys, 1, MAX_PARTS)
    tiles = tiles[np.argsort(-tiles[:, 4], kind="stable")]
    parts = tiles[:, 4]
    tiles = tiles.repeat(parts, 0)
    tiles[:, 3] = np.arange(len(tiles)) - (parts.cumsum() - parts).repeat(parts)
    return tiles


def sample_rows(starts: Sequence[int], ends: Sequence[int], block: int, page_size: int) -> Rows:
    """A segment for each start and end, on a grid of blocks, over shuffled pages."""
    last = np.array(ends)
    counts, page_counts = last - starts, -(-last // page_size)
    segment = np.repeat(np.arange(len(last)), counts)
    positions = np.concatenate([np.arange(*pair) for pair in zip(starts, ends, strict=True)])
    return Rows(
        counts=counts,
        ends=last,
        first_rows=counts.cumsum() - counts,
        first_pages=page_counts.cumsum() - page_counts,
        pages=np.random.default_rng(0).permutation(page_counts.sum()),
        page_size=page_size,
        segment=segment,
        positions=positions,
        visible_until=np.minimum((positions // block + 1) * block, last[segment]),
        window_end=positions + 1,
    )


def num_slots(rows: Rows) -> int:
    """The size of a KV pool for these rows. Its last slot is scratch, for padding rows to write."""
    return len(rows.pages) * rows.page_size + 1


def pad_rows(rows: Rows, padding: int, tiling: Tiling, device: torch.device) -> PaddedRows:
    listed = cut_into_tiles(rows, len(rows.positions) + padding, 0, tiling)

    def on_device(array: Indices) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.long, device=device)

    slots = rows.slots(rows.segment, rows.positions)
    return PaddedRows(
        page_size=rows.page_size,
        tiling=tiling,
        slots=on_device(np.append(slots, [num_slots(rows) - 1] * padding)),
        visible_until=on_device(np.pad(rows.visible_until, (0, padding))),
        window_end=on_device(np.pad(rows.window_end, (0, padding))),
        tiles=on_device(np.append(len(listed), listed)),
        pages=on_device(rows.pages),
        arrivals=new_arrivals(device),
    )
