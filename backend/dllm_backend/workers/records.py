"""The columns of the arrays that the host and the device exchange about canvases.

Everything is int64, so that a step needs one transfer each way. Floats go as the bits of a float64.
"""

from collections.abc import Iterable
from dataclasses import fields
from itertools import accumulate, pairwise, starmap
from typing import Generic, NamedTuple, TypeVar

from dllm_backend.request import Sampling

T = TypeVar("T")  # a count of columns, a slice that picks them, or a view of them
SAMPLING_FIELDS = len(fields(Sampling))


class StoredCanvas(NamedTuple, Generic[T]):
    """A canvas as its table holds it."""

    final: T
    step: T
    tokens: T
    open: T
    max_steps: T
    pinned: T
    seed: T  # the opening's tokens, which pinned slots are fed


class Record(NamedTuple, Generic[T]):
    """What the host says of one canvas at each step."""

    opens_at: T  # the opening replaces the stored canvas if that has this many final slots
    start: T  # the position of the segment's canvas
    first_row: T  # the segment's, in the pass
    row_offset: T  # a position plus this is its row in the pass
    read: T  # the table's row that holds the canvas
    write: T  # and the one that will hold it after this step
    sample_key: T
    floats: T  # the sampling parameters, then the algorithm's
    opening: T  # a StoredCanvas
    listed: T  # the tokens whose log-probabilities are wanted
    processors: T  # the columns of each logits processor


# A record starts with those that change at each step, so that one assignment can write them.
STEP_FIELDS = "opens_at", "start", "first_row", "row_offset"
assert Record._fields[: len(STEP_FIELDS)] == STEP_FIELDS


class Report(NamedTuple, Generic[T]):
    """What the device says of one canvas at each step."""

    canvas: T  # a StoredCanvas
    fed: T  # the tokens that the model saw
    is_finite: T
    logprobs: T


def canvas_sizes(width: int) -> StoredCanvas[int]:
    return StoredCanvas(
        final=1, step=1, tokens=width, open=width, max_steps=1, pinned=width, seed=width
    )


def record_sizes(**wider: int) -> Record[int]:
    """Fields that are not named have one column."""
    return Record(**dict.fromkeys(Record._fields, 1) | wider)


def slices_of(sizes: Iterable[int], start: int = 0) -> list[slice]:
    return list(starmap(slice, pairwise(accumulate(sizes, initial=start))))
