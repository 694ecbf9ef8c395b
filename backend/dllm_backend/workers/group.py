"""The canvases of a step that share a table: their records in, and their reports out."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from dllm_backend.algorithms.base import Algorithm
from dllm_backend.batch import CanvasOutcome, PassResults, Segment
from dllm_backend.kernels.transfer import Indices
from dllm_backend.request import Generation
from dllm_backend.workers.denoising import Denoising
from dllm_backend.workers.logprobs import read_logprobs
from dllm_backend.workers.tables import CanvasTable


@dataclass(slots=True, eq=False)
class Group:
    table: CanvasTable
    batch: list[Segment]
    indices: Indices  # [n]: into the batch
    table_slots: Indices  # [n]
    reports: Indices  # [n]: 1 for those that want an outcome at every step
    records: Indices  # [n * copies, columns]: each canvas's, followed by those of its copies

    @property
    def algorithm(self) -> Algorithm:
        return cast(Algorithm, cast(Generation, self.batch[self.indices[0]].generation).algorithm)

    @property
    def copies(self) -> int:
        return len(self.records) // len(self.indices)

    @property
    def variant(self) -> tuple[int, ...]:
        """Whatever shapes its step besides its table and its number of records."""
        return ()

    def start(self, records: Tensor) -> Denoising:
        """`records` are its own, on the device, and may be padded."""
        return Denoising(self, records)

    def write_padded(self, records: Indices) -> None:
        """Padding repeats the first canvas, and stores the result in the scratch row."""
        count = len(self.records)
        records[:count] = self.records
        if count < len(records):
            first = self.records[: self.copies]
            records[count:].reshape(-1, *first.shape)[:] = first
            records[count:, self.table.record_at.write] = self.table.scratch_row

    def swap_rows(self) -> None:
        """Makes the next step read what this one writes."""
        own, at = self.records[:: self.copies], self.table.record_at
        self.table.records[self.table_slots, at.read] = own[:, at.write]
        self.table.records[self.table_slots, at.write] = own[:, at.read]

    def read(self, reports: Indices, results: PassResults) -> None:
        """`reports` is flat, and may end in padding."""
        reports = reports.reshape(-1, sum(self.table.report_sizes))[: len(self.indices)]
        self._read_rows(reports, self.indices, self.reports, results)

    def _read_rows(
        self, reports: Indices, indices: Indices, wants_all: Indices, results: PassResults
    ) -> None:
        """Only the canvases that the scheduler must hear of become Python objects."""
        table, at, canvas_at = self.table, self.table.report_at, self.table.canvas_at
        is_finite = reports[:, at.is_finite.start]
        if not is_finite.all():
            results.not_finite += indices[is_finite == 0].tolist()
        # A report starts with its canvas, so that one's columns apply as they are.
        holds_stop = table.is_stop.take(reports[:, canvas_at.tokens], mode="clip").any(1)
        (members,) = (reports[:, canvas_at.final.start] | wants_all | holds_stop).nonzero()
        if not len(members):
            return

        rows = zip(indices[members].tolist(), reports[members, : at.fed.stop].tolist(), strict=True)
        for member, (index, row) in zip(members.tolist(), rows, strict=True):
            tokens, final = row[canvas_at.tokens], row[canvas_at.final.start]
            step, unchanged = row[canvas_at.step.start], _common_length(tokens, row[at.fed], final)
            if index in results.canvases:
                results.earlier.setdefault(index, []).append(results.canvases[index])
            outcome = CanvasOutcome(tokens, row[canvas_at.open], step, final, unchanged)
            results.canvases[index] = outcome
            if table.key.alternatives is not None and (generation := self.batch[index].generation):
                by_slot = reports[member, at.logprobs].reshape(table.key.width, -1)
                outcome.logprobs = read_logprobs(by_slot, step, table.key.alternatives, generation)


def _common_length(first: list[int], second: list[int], limit: int) -> int:
    for index in range(limit):
        if first[index] != second[index]:
            return index
    return limit
