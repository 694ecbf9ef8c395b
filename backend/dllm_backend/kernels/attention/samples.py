"""Synthetic passes, for trying attention's kernels and for measuring a step's memory."""

from collections.abc import Sequence

import numpy as np
import torch

from dllm_backend.kernels.attention import tiles
from dllm_backend.kernels.attention.context import PaddedRows, Rows
from dllm_backend.kernels.transfer import Indices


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


def pad_rows(rows: Rows, padding: int, device: torch.device) -> PaddedRows:
    listed = tiles.cut_into_tiles(rows, len(rows.positions) + padding, pages_at=0)

    def on_device(array: Indices) -> torch.Tensor:
        return torch.tensor(array, dtype=torch.long, device=device)

    slots = rows.slots(rows.segment, rows.positions)
    return PaddedRows(
        page_size=rows.page_size,
        slots=on_device(np.append(slots, [num_slots(rows) - 1] * padding)),
        visible_until=on_device(np.pad(rows.visible_until, (0, padding))),
        window_end=on_device(np.pad(rows.window_end, (0, padding))),
        tiles=on_device(np.append(len(listed), listed)),
        pages=on_device(rows.pages),
        arrivals=tiles.new_arrivals(device),
    )
