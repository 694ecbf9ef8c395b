"""Cuts a pass's attention into tiles: the pieces of work that the CUDA kernel's programs take."""

import numpy as np
import torch

from dllm_backend.kernels.attention.context import Rows
from dllm_backend.kernels.transfer import Indices

TILE_ROWS = 16
# A tile's fields: its first row, its row count, its first page, which part of the keys it takes,
# the number of parts, and the three figures of `Rows.displaced`.
TILE_FIELDS = 8
# A tile with a large share of the pass's keys is split, or the GPU would wait for it alone.
MAX_SPLIT_TILES, MAX_PARTS, MIN_PART_KEYS = 64, 16, 256
MAX_HEADS = 1024


def new_arrivals(device: torch.device) -> torch.Tensor:
    return torch.zeros(MAX_SPLIT_TILES * MAX_HEADS, dtype=torch.int32, device=device)


def max_tiles(padded_rows: int, max_segments: int) -> int:
    return min(padded_rows, max_segments + 1 + padded_rows // TILE_ROWS) + MAX_SPLIT_TILES


def cut_into_tiles(rows: Rows, padded_rows: int, pages_at: int) -> Indices:
    """[tiles, TILE_FIELDS]. The parts of split tiles come first, each tile's side by side.

    `pages_at` is where `rows.pages` will start in the array that the kernel gets. Padding rows
    are in tiles too, so that their output is written.
    """
    count = len(rows.positions)
    is_first = np.zeros(padded_rows + 1, bool)
    is_first[:count] = (np.arange(count) - rows.first_rows[rows.segment]) % TILE_ROWS == 0
    is_first[count::TILE_ROWS] = is_first[-1] = True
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
    part_keys = max(MIN_PART_KEYS, -(-keys.sum() // MAX_SPLIT_TILES))
    tiles[:, 4] = np.clip(keys // part_keys, 1, MAX_PARTS)
    tiles = tiles[np.argsort(-tiles[:, 4], kind="stable")]
    parts = tiles[:, 4]
    tiles = tiles.repeat(parts, 0)
    tiles[:, 3] = np.arange(len(tiles)) - (parts.cumsum() - parts).repeat(parts)
    return tiles
