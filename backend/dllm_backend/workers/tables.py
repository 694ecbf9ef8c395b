"""The running canvases. They stay on the device, in a table for each `TableKey`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, traits_of
from dllm_backend.algorithms.scores import Vocabulary
from dllm_backend.batch import Capacity, Opening, Segment
from dllm_backend.layout import Layout
from dllm_backend.logits_processors.base import LogitsProcessor, RequestView, padded_ids
from dllm_backend.request import Sampling
from dllm_backend.workers.canvas_kernels import CanvasKernel, CanvasShape
from dllm_backend.workers.logprobs import SLOT_FIELDS
from dllm_backend.workers.records import (
    SAMPLING_FIELDS,
    Record,
    Report,
    StoredCanvas,
    canvas_sizes,
    record_sizes,
    slices_of,
)

MAX_IDLE_TABLES = 8
SMALL_TABLES_BYTES = 32 << 20  # for tables whose state is a few numbers per position
SHARED_CONDITIONING_TABLES = 3  # one of DiffusionGemma's is about 100 MB
_sampling_fields = attrgetter(*(field.name for field in fields(Sampling)))


class TableKey(NamedTuple):
    """All that shapes a canvas's step. Canvases that agree in it are stepped as one tensor."""

    algorithm: type[Algorithm]
    shared_parameters: tuple[str, ...]
    layout: Layout
    width: int
    fed_width: int  # the leading slots that have a row
    has_grammar: bool
    # These are rounded up to powers of two, so that more requests share a table and its graphs.
    processors: tuple[tuple[type[LogitsProcessor], tuple[int, ...]], ...]  # with their sizes
    listed: int
    alternatives: int | None  # None for no log-probabilities
    processed_logprobs: bool
    extra_copies: int  # of each canvas, which hold its drafts

    @classmethod
    def of(cls, segment: Segment, vocab_size: int) -> "TableKey":
        canvas, generation, pattern = segment.canvas, segment.generation, segment.sample.attention
        assert canvas and generation and isinstance(generation.algorithm, Algorithm)
        algorithm, width = generation.algorithm, canvas.end - canvas.start
        shared = traits_of(type(algorithm)).shared
        alternatives = generation.logprobs and min(_round_up(generation.logprobs), vocab_size)
        return cls(
            algorithm=type(algorithm),
            shared_parameters=tuple(repr(getattr(algorithm, name)) for name in shared),
            layout=pattern.layout,
            width=width,
            fed_width=width - pattern.unseen_slots,
            has_grammar=segment.sample.grammar is not None,
            processors=tuple(
                (use.kind, tuple(map(_round_up, use.sizes))) for use in generation.processors
            ),
            listed=_round_up(len(generation.logprob_token_ids)),
            alternatives=alternatives,
            processed_logprobs=generation.processed_logprobs,
            extra_copies=_round_up(generation.max_drafts),
        )


class AlgorithmState:
    """An algorithm's own tensors, between steps. Rows are numbered as in the canvas table."""

    def __init__(self, initial: dict[str, Tensor], rows: int) -> None:
        self._initial_row = rows  # one more, which is never written
        self._tensors = {
            name: value.expand(rows + 1, *value.shape).clone() for name, value in initial.items()
        }

    def load(self, rows: Tensor, opens: Tensor) -> dict[str, Tensor]:
        """Both are [n, 1]. Where `opens`, a canvas gets the initial state instead."""
        if not self._tensors:
            return {}
        rows = rows.masked_fill(opens, self._initial_row)[:, 0]
        return {name: values.index_select(0, rows) for name, values in self._tensors.items()}

    def save(self, rows: Tensor, state: dict[str, Tensor]) -> None:
        for name, values in self._tensors.items():
            if (state[name].dtype, state[name].shape[1:]) != (values.dtype, values.shape[1:]):
                raise TypeError(f"a step changed the type or the shape of the state {name!r}")
            values.index_copy_(0, rows, state[name])


class CanvasTable:
    """A sequence has a slot of the table, with two rows: a step reads one and writes the other.

    They swap only once the whole step has been launched, so a step that fails changes nothing.
    A row's n-th extra copy is n times `copy_stride` rows after it.
    """

    def __init__(
        self,
        key: TableKey,
        algorithm: Algorithm,
        capacity: Capacity,
        vocabulary: Vocabulary,
        device: torch.device,
        kernel: CanvasKernel,
        *,
        is_private: bool = False,
    ) -> None:
        """A private table holds one sequence, and ends with it."""
        self.key, self.vocabulary, self.is_private = key, vocabulary, is_private
        self.kernel = kernel
        self.traits = traits = traits_of(key.algorithm)
        self.can_be_captured = traits.can_be_captured and not key.has_grammar and not is_private
        self.looks_ahead = capacity.overlap and traits.opens_ahead
        self.max_sequences = count = 1 if is_private else _max_sequences(key, capacity)
        self.scratch_row = 2 * count  # what padding writes
        self.copy_stride = 2 * count + 1
        processors = [kind(sizes, count, device) for kind, sizes in key.processors]

        self.canvas_sizes = canvas_sizes(key.width)
        self.record_sizes = record_sizes(
            floats=SAMPLING_FIELDS + len(traits.numbers),
            opening=sum(self.canvas_sizes),
            listed=key.listed,
            processors=sum(own.num_columns for own in processors),
        )
        per_slot = 0
        if key.alternatives is not None:
            per_slot = SLOT_FIELDS + 2 * (1 + key.alternatives + key.listed)
        self.report_sizes = Report(
            canvas=sum(self.canvas_sizes), fed=key.width, is_finite=1, logprobs=key.width * per_slot
        )
        self.canvas_at = StoredCanvas(*slices_of(self.canvas_sizes))
        self.record_at = at = Record(*slices_of(self.record_sizes))
        self.report_at = Report(*slices_of(self.report_sizes))
        columns = slices_of((own.num_columns for own in processors), at.processors.start)
        self.processors = dict(zip(processors, columns, strict=True))

        rows = self.copy_stride * (1 + key.extra_copies)
        self.canvases = torch.zeros(rows, sum(self.canvas_sizes), dtype=torch.long, device=device)
        self.slot_numbers = torch.arange(key.width, device=device)
        self.shape = CanvasShape(
            self.canvas_sizes, key.fed_width, self.looks_ahead, self.slot_numbers
        )
        with device:
            self.state = AlgorithmState(algorithm.initial_state(key.width, vocabulary), rows)

        # On the host: a record for each sequence, and the tokens that could end any of them.
        self.records = np.zeros((count, sum(self.record_sizes)), np.int64)
        self.records[:, at.read], self.records[:, at.write] = np.arange(2 * count).reshape(2, -1, 1)
        self.is_stop = np.zeros(vocabulary.size, bool)
        self._free = list(reversed(range(count)))

    @property
    def is_idle(self) -> bool:
        return len(self._free) == self.max_sequences

    def join(self, segment: Segment) -> "TableSlot":
        """Gives the sequence a slot, and writes the part of its record that never changes."""
        sample, generation, at = segment.sample, segment.generation, self.record_at
        assert generation
        number = self._free[-1]
        record = self.records[number]
        numbers = [getattr(generation.algorithm, name) for name in self.traits.numbers]
        record[at.floats].view(np.float64)[:] = *_sampling_fields(generation.sampling), *numbers
        record[at.sample_key] = sample.noise_key
        record[at.listed] = padded_ids(generation.logprob_token_ids, self.key.listed)
        for (own, columns), use in zip(self.processors.items(), generation.processors, strict=True):
            request = RequestView(use.parameters, generation, sample.prompt)
            own.join(number, record[columns], request)
        self.is_stop.put(list(generation.stop_token_ids), True, mode="clip")
        return TableSlot(self, self._free.pop())

    def leave(self, number: int) -> None:
        self._free.append(number)
        if self.is_idle:
            self.is_stop[:] = False


@dataclass(slots=True)
class TableSlot:
    """A sequence's place in a table."""

    table: CanvasTable
    number: int
    opening: Opening | None = None  # the one that its record holds
    num_known: int = 0  # the tokens that its logits processors have heard of

    def set_opening(self, opening: Opening) -> None:
        stored = StoredCanvas[Sequence[int]](
            final=[0],
            step=[0],
            tokens=opening.tokens,
            open=opening.open,
            max_steps=[opening.max_steps],
            pinned=opening.pinned,
            seed=opening.tokens,
        )
        self.table.records[self.number, self.table.record_at.opening] = [*chain(*stored)]
        self.opening = opening

    def follow(self, segment: Segment) -> None:
        new = segment.known[self.num_known or len(segment.sample.prompt) : segment.num_known]
        self.num_known = segment.num_known
        for processor, columns in self.table.processors.items():
            processor.follow(self.number, self.table.records[self.number, columns], new)

    def has_finished(self) -> bool:
        """Whether all of its canvas is final. On a GPU this would wait for the device."""
        table = self.table
        row = table.records[self.number, table.record_at.read.start]
        return int(table.canvases[row, table.canvas_at.final.start]) >= table.key.width


class CanvasTables:
    """Which sequence is in which table. Requests choose the keys, so memory is budgeted."""

    def __init__(
        self,
        capacity: Capacity,
        vocabulary: Vocabulary,
        device: torch.device,
        kernel: CanvasKernel,
        on_drop: Callable[[CanvasTable], None],
    ) -> None:
        self.slots: dict[int, TableSlot] = {}  # by sequence id
        self.shared: dict[TableKey, CanvasTable] = {}  # the least recently joined first
        self._bytes: dict[TableKey, int] = {}  # of each of those
        self._budget = _room_for(SHARED_CONDITIONING_TABLES, capacity, vocabulary)
        self._first: CanvasTable | None = None  # the warm-up's, which most requests share
        self._capacity, self._vocabulary, self._device = capacity, vocabulary, device
        self._kernel, self._on_drop = kernel, on_drop

    def slot_for(self, segment: Segment) -> TableSlot:
        """For a canvas that opens. Of a sequence's key, only the width can change."""
        assert segment.canvas and segment.generation
        slot = self.slots.get(segment.sequence_id)
        if slot and slot.table.key.width == segment.canvas.end - segment.canvas.start:
            return slot
        self.release(segment.sequence_id)
        key = TableKey.of(segment, self._vocabulary.size)
        algorithm = cast(Algorithm, segment.generation.algorithm)
        table = self.shared.pop(key, None) or self._make(key, algorithm)
        if not table.is_private:
            self.shared[key] = table
        self._first = self._first or table
        slot = self.slots[segment.sequence_id] = table.join(segment)
        return slot

    def release(self, sequence_id: int) -> None:
        if slot := self.slots.pop(sequence_id, None):
            slot.table.leave(slot.number)
            if slot.table.is_idle:
                for table in self._idle()[:-MAX_IDLE_TABLES]:
                    self._drop(table)

    def _make(self, key: TableKey, algorithm: Algorithm) -> CanvasTable:
        """If the tables in use leave no room for a whole one, the sequence gets a private one."""
        size, idle = _table_bytes(key, algorithm, self._capacity, self._vocabulary), self._idle()
        in_use = sum(self._bytes.values()) - sum(self._bytes[table.key] for table in idle)
        fits = in_use + size <= self._budget or not self._first
        while fits and idle and sum(self._bytes.values()) + size > self._budget:
            self._drop(idle.pop(0))
        parts = self._capacity, self._vocabulary, self._device, self._kernel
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
    the state of two whole ones: each has a scratch row and an initial row beside its own two.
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
    count, state = _max_sequences(key, capacity), algorithm.initial_state(key.width, vocabulary)
    row = 8 * sum(canvas_sizes(key.width)) + sum(values.nbytes for values in state.values())
    processors = sum(kind.bytes_per_sequence(sizes) for kind, sizes in key.processors)
    return ((2 * count + 1) * (1 + key.extra_copies) + 1) * row + count * processors


def _max_sequences(key: TableKey, capacity: Capacity) -> int:
    return min(capacity.max_running_requests, capacity.max_batch_tokens // key.width)


def _round_up(count: int) -> int:
    return count and 1 << (count - 1).bit_length()
