"""The running canvases. They stay on the device, in a table for each `TableKey`."""

from collections.abc import Callable, Sequence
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
from dllm_backend.workers.penalties import Histories, write_bias
from dllm_backend.workers.records import Record, TableKey
from dllm_backend.workers.state import DenseStore, PluginStore, State, StateStore

MAX_IDLE_TABLES = 8
SMALL_TABLES_BYTES = 32 << 20  # for tables whose state is a few numbers a slot
SHARED_CONDITIONING_TABLES = 3  # one of DiffusionGemma's is about 100 MB
_sampling_fields = attrgetter(*(field.name for field in fields(Sampling)))


class CanvasTable:
    """A sequence has a seat, and a seat has two rows: a step reads one and writes the other.

    They swap only once the whole step has been launched, so a step that fails changes nothing.
    A row's n-th draft is n times `draft_stride` rows after it.
    """

    def __init__(
        self,
        key: TableKey,
        algorithm: Algorithm,
        capacity: Capacity,
        vocabulary: Vocabulary,
        device: torch.device,
        *,
        is_private: bool = False,
    ) -> None:
        """A private table has one seat, and ends with its sequence."""
        self.key, self.traits, self.vocabulary = key, traits_of(key.algorithm), vocabulary
        self.is_private = is_private
        self.can_be_captured = self.traits.is_built_in and not key.has_grammar and not is_private
        self.looks_ahead = capacity.overlap and self.traits.opens_ahead
        self.canvas_columns = key.canvas_columns()
        self.record_columns = key.record_columns()
        self.report_columns = key.report_columns()
        self.seats = seats = 1 if is_private else _count_seats(key, capacity)
        self.scratch_row = 2 * seats  # what padding writes
        self.draft_stride = 2 * seats + 1

        rows = self.draft_stride * (1 + key.drafts)
        self.canvases = torch.zeros(rows, sum(self.canvas_columns), dtype=torch.long, device=device)
        self.slot_numbers = torch.arange(key.width, device=device)
        self.state: StateStore = PluginStore()
        if self.traits.is_built_in:
            self.state = DenseStore(self.initial_state(algorithm), len(self.canvases))
        self.histories = Histories(seats, key.history, device)

        # On the host: a record for each seat, and the tokens that could end a seated answer.
        self.records = np.zeros((seats, sum(self.record_columns)), np.int64)
        self.columns = Record(*np.split(self.records, np.cumsum(self.record_columns)[:-1], 1))
        self.columns.read[:, 0], self.columns.write[:, 0] = np.arange(2 * seats).reshape(2, -1)
        self.is_stop = np.zeros(vocabulary.size, bool)
        self._free = list(reversed(range(seats)))

    @property
    def is_idle(self) -> bool:
        return len(self._free) == self.seats

    def initial_state(self, algorithm: Algorithm) -> State:
        with self.canvases.device:
            return algorithm.initial_state(self.key.width, self.vocabulary)

    def join(self, segment: Segment) -> int:
        """Gives the sequence a seat, and writes the part of its record that never changes."""
        sample, generation, columns = segment.sample, segment.generation, self.columns
        assert generation
        seat, stops = self._free[-1], list(generation.stop_token_ids)
        numbers = [getattr(generation.algorithm, name) for name in self.traits.numbers]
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
    """Which sequence sits where. Requests choose the keys, so tables have a budget of memory."""

    def __init__(
        self,
        capacity: Capacity,
        vocabulary: Vocabulary,
        device: torch.device,
        on_drop: Callable[[CanvasTable], None],
    ) -> None:
        self.seats: dict[int, Seat] = {}  # by sequence id
        self.shared: dict[TableKey, CanvasTable] = {}  # the least recently joined first
        self._bytes: dict[TableKey, int] = {}  # of each of those
        self._budget = _room_for(SHARED_CONDITIONING_TABLES, capacity, vocabulary)
        self._first: CanvasTable | None = None  # the warm-up's, which most requests share
        self._capacity, self._vocabulary, self._device = capacity, vocabulary, device
        self._on_drop = on_drop

    def seat(self, segment: Segment) -> Seat:
        """For a canvas that opens. Of a sequence's key, only the width can change."""
        assert segment.canvas and segment.generation
        seat = self.seats.get(segment.sequence_id)
        if seat and seat.table.key.width == segment.canvas.end - segment.canvas.start:
            return seat
        self.release(segment.sequence_id)
        key = TableKey.of(segment, self._vocabulary.size)
        table = self.shared.pop(key, None) or self._make(
            key, cast(Algorithm, segment.generation.algorithm)
        )
        if not table.is_private:
            self.shared[key] = table
        self._first = self._first or table
        seat = self.seats[segment.sequence_id] = Seat(table, table.join(segment))
        return seat

    def release(self, sequence_id: int) -> None:
        if seat := self.seats.pop(sequence_id, None):
            seat.table.leave(seat.number)
            if seat.table.is_idle:
                for table in self._idle()[:-MAX_IDLE_TABLES]:
                    self._drop(table)

    def _make(self, key: TableKey, algorithm: Algorithm) -> CanvasTable:
        """If the tables in use leave no room for a whole one, the sequence gets a private one."""
        size, idle = _table_bytes(key, algorithm, self._capacity, self._vocabulary), self._idle()
        in_use = sum(self._bytes.values()) - sum(self._bytes[table.key] for table in idle)
        fits = in_use + size <= self._budget or not self._first
        while fits and idle and sum(self._bytes.values()) + size > self._budget:
            self._drop(idle.pop(0))
        parts = self._capacity, self._vocabulary, self._device
        table = CanvasTable(key, algorithm, *parts, is_private=not fits)
        if fits:
            self._bytes[key] = size
        return table

    def _idle(self) -> list[CanvasTable]:
        return [t for t in self.shared.values() if t.is_idle and t is not self._first]

    def _drop(self, table: CanvasTable) -> None:
        del self.shared[table.key], self._bytes[table.key]
        self._on_drop(table)


def planned_bytes(capacity: Capacity, vocabulary: Vocabulary) -> int:
    """For the memory plan. Running canvases fit one pass, so all private tables together have about
    the state of two whole ones: each has a scratch row and an initial row beside its seat's two.
    """
    private = _room_for(2, capacity, vocabulary)
    return _room_for(SHARED_CONDITIONING_TABLES, capacity, vocabulary) + private


def _room_for(conditioning_tables: int, capacity: Capacity, vocabulary: Vocabulary) -> int:
    """Two things can make a table large: a vector for each slot, and the longest histories."""
    slots = 2 * capacity.max_batch_tokens if vocabulary.soft_embed else 0
    conditioning = 4 * vocabulary.hidden_size * slots
    histories = 8 * capacity.max_running_requests * min(capacity.max_model_len, vocabulary.size)
    return SMALL_TABLES_BYTES + conditioning_tables * conditioning + histories


def _table_bytes(
    key: TableKey, algorithm: Algorithm, capacity: Capacity, vocabulary: Vocabulary
) -> int:
    seats, row = _count_seats(key, capacity), 8 * sum(key.canvas_columns())
    if traits_of(key.algorithm).is_built_in:
        row += sum(
            values.nbytes for values in algorithm.initial_state(key.width, vocabulary).values()
        )
    return ((2 * seats + 1) * (1 + key.drafts) + 1) * row + 8 * seats * key.history


def _count_seats(key: TableKey, capacity: Capacity) -> int:
    return min(capacity.max_running_requests, capacity.max_batch_tokens // key.width)


def _padded(ids: Sequence[int], length: int) -> list[int]:
    return [*ids, *[ids[0]] * length][:length] if length else []  # repeats change no set
