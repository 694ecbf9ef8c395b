"""The running canvases. They stay on the device, in a table for each `TableKey`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import cast

import numpy as np
import torch

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.algorithms.traits import traits_of
from dllm_backend.batch import Capacity, History, Opening, Segment
from dllm_backend.request import Sampling
from dllm_backend.workers.penalties import write_bias
from dllm_backend.workers.records import Record, TableKey
from dllm_backend.workers.state import DenseStore, PluginStore, State, StateStore

MOST_IDLE_TABLES = 8
_sampling_fields = attrgetter(*(field.name for field in fields(Sampling)))


class CanvasTable:
    """A sequence has a seat, and a seat has two rows: a step reads one and writes the other.

    They swap only once the whole step has been launched, so a step that fails changes nothing.
    A row's n-th draft is n times `draft_stride` rows after it.
    """

    def __init__(
        self,
        key: TableKey,
        rule: Algorithm,
        capacity: Capacity,
        vocabulary: Vocabulary,
        device: torch.device,
    ) -> None:
        self.key, self.traits, self.vocabulary = key, traits_of(key.algorithm), vocabulary
        self.can_be_captured = self.traits.is_built_in and not key.has_grammar
        self.looks_ahead = capacity.overlap and self.traits.opens_ahead
        self.canvas_columns = key.canvas_columns()
        self.record_columns = key.record_columns()
        self.report_columns = key.report_columns()
        self.seats = seats = min(
            capacity.max_running_requests, capacity.max_batch_tokens // key.width
        )
        self.scratch_row = 2 * seats  # what padding writes
        self.draft_stride = 2 * seats + 1

        rows = self.draft_stride * (1 + key.drafts)
        self.canvases = torch.zeros(rows, sum(self.canvas_columns), dtype=torch.long, device=device)
        self.slot_numbers = torch.arange(key.width, device=device)
        self.state: StateStore = PluginStore()
        if self.traits.is_built_in:
            self.state = DenseStore(self.initial_state(rule), len(self.canvases))

        # On the host: a record for each seat, and the tokens that could end a seated answer.
        self.records = np.zeros((seats, sum(self.record_columns)), np.int64)
        self.columns = Record(*np.split(self.records, np.cumsum(self.record_columns)[:-1], 1))
        self.columns.read[:, 0], self.columns.write[:, 0] = np.arange(2 * seats).reshape(2, -1)
        self.is_stop = np.zeros(vocabulary.size, bool)
        self._free = list(reversed(range(seats)))

    @property
    def is_idle(self) -> bool:
        return len(self._free) == self.seats

    def initial_state(self, rule: Algorithm) -> State:
        with self.canvases.device:
            return rule.initial_state(self.key.width, self.vocabulary)

    def join(self, segment: Segment) -> int:
        """Gives the sequence a seat, and writes the part of its record that never changes."""
        sample, generation, columns = segment.sample, segment.generation, self.columns
        assert generation
        seat, stops = self._free[-1], list(generation.stop_token_ids)
        numbers = [getattr(generation.rule, name) for name in self.traits.numbers]
        columns.floats[seat].view(np.float64)[:] = *_sampling_fields(generation.sampling), *numbers
        columns.sample_key[seat] = sample.noise_key
        columns.first_stop[seat] = len(sample.prompt) + generation.min_tokens
        for column, ids in (
            (columns.allowed, generation.allowed_token_ids),
            (columns.barred, stops),
            (columns.listed, generation.logprob_token_ids),
        ):
            column[seat] = _padded(ids, column.shape[1])
        if generation.logit_bias:
            write_bias(columns.bias[seat], generation)
        self.is_stop.put(stops, True, mode="clip")
        return self._free.pop()

    def leave(self, seat: int) -> None:
        self._free.append(seat)
        if self.is_idle:
            self.is_stop[:] = False

    def set_opening(self, seat: int, opening: Opening) -> None:
        tokens = opening.tokens
        stored = 0, 0, *tokens, *opening.open, opening.max_steps, *opening.pinned, *tokens
        self.columns.opening[seat] = stored

    def has_finished(self, seat: int) -> bool:
        """Whether all of the seat's canvas is final. On a GPU this would wait for the device."""
        return int(self.canvases[self.columns.read[seat, 0], 0]) >= self.key.width


@dataclass(slots=True)
class Seat:
    table: CanvasTable
    number: int
    opening: Opening | None = None  # the one that its record holds
    history: History | None = None  # likewise


class CanvasTables:
    """Which sequence sits where."""

    def __init__(self, capacity: Capacity, vocabulary: Vocabulary, device: torch.device) -> None:
        self.seats: dict[int, Seat] = {}  # by sequence id
        self._tables: dict[TableKey, CanvasTable] = {}  # the least recently joined first
        self._first: CanvasTable | None = None  # the warm-up's, which most requests share
        self._capacity, self._vocabulary, self._device = capacity, vocabulary, device

    def seat(self, segment: Segment) -> Seat:
        """For a canvas that opens. Of a sequence's key, only the width can change."""
        assert segment.canvas and segment.generation
        seat = self.seats.get(segment.sequence_id)
        if seat and seat.table.key.width == segment.canvas.end - segment.canvas.start:
            return seat
        self.release(segment.sequence_id)
        key = TableKey.of(segment, self._vocabulary.size)
        if key in self._tables:
            table = self._tables.pop(key)
        else:
            rule = cast(Algorithm, segment.generation.rule)
            table = CanvasTable(key, rule, self._capacity, self._vocabulary, self._device)
        self._tables[key] = table
        self._first = self._first or table
        seat = self.seats[segment.sequence_id] = Seat(table, table.join(segment))
        return seat

    def release(self, sequence_id: int) -> None:
        if seat := self.seats.pop(sequence_id, None):
            seat.table.leave(seat.number)

    def drop_idle(self) -> list[CanvasTable]:
        """Requests choose the keys, so without this the tables could fill the device."""
        idle = [t for t in self._tables.values() if t.is_idle and t is not self._first]
        return [self._tables.pop(table.key) for table in idle[:-MOST_IDLE_TABLES]]


def _padded(ids: Sequence[int], length: int) -> list[int]:
    return [*ids, *[ids[0]] * length][:length] if length else []  # repeats change no set
