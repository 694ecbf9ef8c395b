"""Drafts: guesses at a canvas's next states, which run in the same pass as the true one.

A draft is a segment and a record like any canvas's. A wrong one wastes its rows and changes
nothing, so answers are the same however they are guessed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases, other_parameters
from dllm_backend.algorithms.scores import AllSlots, Scores
from dllm_backend.batch import PassResults, Segment
from dllm_backend.kernels.transfer import Indices, as_indices
from dllm_backend.workers.canvas_kernels import as_canvases
from dllm_backend.workers.denoising import Decision, Denoising
from dllm_backend.workers.plan import Group, StepPlan, plan_step
from dllm_backend.workers.records import StoredCanvas
from dllm_backend.workers.tables import CanvasTables

# The guesses, best first. (n, 0) is the canvas after n more steps on the logits that we have now.
# (n, k) is the same, but its last step settles what was due k steps later. The step after that can
# lead back to (n + 1, 0), so one swap in the order of settling need not end the run.
TREE = [
    (1, 0), (2, 0), (3, 0), (1, 1), (2, 1), (4, 0), (3, 1), (1, 2),
    (5, 0), (4, 1), (2, 2), (3, 2), (6, 0), (5, 1), (1, 3), (4, 2),
]  # fmt: skip


def plan_with_drafts(batch: list[Segment], tables: CanvasTables, page_size: int) -> StepPlan:
    """A draft has its sequence's pages, and then borrowed ones for its own keys and values."""
    drafts: list[Segment] = []
    displaced = [0, 0, 0] * len(batch)
    first_drafts = {}  # by the index of a segment, that of its first draft
    for index, segment in enumerate(batch):
        if not (segment.canvas and segment.drafts):
            continue
        start, end = segment.canvas.repeated_rows
        tokens = segment.tokens[start - segment.start : end - segment.start]
        draft = replace(segment, start=start, end=end, tokens=tokens, next_canvas=None)
        first_drafts[index] = len(batch) + len(drafts)
        for pages in segment.drafts.pages:
            drafts.append(replace(draft, pages=segment.pages + pages))
            displaced += start, end, len(segment.pages) * page_size - start
    plan = plan_step(batch, tables, page_size, drafts)
    if drafts:
        plan.rows = replace(plan.rows, displaced=as_indices(displaced).reshape(-1, 3).T)
    plan.groups = [part for group in plan.groups for part in _split(group, plan, first_drafts)]
    return plan


def _split(group: Group, plan: StepPlan, first_drafts: dict[int, int]) -> Iterator[Group]:
    """Into groups whose canvases try as many drafts, and make as many for the next step."""
    table, at = group.table, group.table.record_at
    parts: dict[tuple[int, int], list[int]] = defaultdict(list)
    for member, index in enumerate(group.indices.tolist()):
        drafts = group.batch[index].drafts
        parts[(len(drafts.pages), drafts.count) if drafts else (0, 0)].append(member)
    for (tried, guesses), members in parts.items():
        indices = group.indices[members]
        records = group.records[members, None].repeat(1 + tried, 1)
        if tried:
            segments = np.array([first_drafts[i] for i in indices])[:, None] + np.arange(tried)
            first_rows = plan.rows.first_rows[segments][..., None]
            own = records[:, 1:]
            own[..., at.opens_at] = table.key.width + 1  # never
            own[..., at.first_row] = first_rows
            own[..., at.row_offset] = first_rows - plan.rows.positions[first_rows]
            own[..., at.read] += np.arange(1, 1 + tried)[:, None] * table.copy_stride
        columns = indices, group.table_slots[members], group.reports[members]
        fields = table, group.batch, *columns, records.reshape(-1, records.shape[2])
        yield DraftedGroup(*fields, guesses) if guesses else Group(*fields)


@dataclass(slots=True, eq=False)
class DraftedGroup(Group):
    guesses: int  # that each canvas makes for the next step

    @property
    def variant(self) -> tuple[int, ...]:
        return self.copies, self.guesses

    def start(self, records: Tensor) -> Denoising:
        return DraftedDenoising(self, records)

    def read(self, reports: Indices, results: PassResults) -> None:
        """Reads the reports of the steps that were really taken, in order."""
        table = self.table
        reports = reports.reshape(-1, self.copies, sum(table.report_sizes) + 1)[: len(self.indices)]
        # Only the true canvas's keys and values are in the cache, so only what it was fed counts.
        reports[:, 1:, table.report_at.fed] = reports[:, :1, table.report_at.fed]
        members, states = [], []
        for member, following in enumerate(reports[..., -1].tolist()):
            path = [0]
            while following[path[-1]] != path[-1]:
                path.append(following[path[-1]])
            results.accepted[int(self.indices[member])] = len(path) - 1
            members += [member] * len(path)
            states += path
        taken = reports[members, states, :-1]
        self._read_rows(taken, self.indices[members], self.reports[members], results)


class DraftedDenoising(Denoising):
    """Steps each canvas and all its drafts at once, as so many canvases.

    Where one's step gives exactly what another started as, the second's step is the next true one.
    """

    def __init__(self, group: DraftedGroup, records: Tensor) -> None:
        super().__init__(group, records)
        self._states, self._guesses = group.copies, group.guesses

    def decide(self, logits: Tensor) -> Tensor:
        """Each Report gets one more column: the draft that follows it, or its own number."""
        decision, table, states = self.step(logits), self.table, self._states
        following = self._link(decision)
        last = following
        for _ in range((states - 2).bit_length()):  # each round doubles the steps followed
            last = last.gather(1, last)
        firsts = torch.arange(0, following.numel(), states, device=last.device)
        reached = firsts + last[:, 0]

        stored = decision.reports[reached, table.report_at.canvas]
        state = {name: values[reached] for name, values in decision.state.items()}
        rows, all_states = [stored], [state]
        if len(logits):
            canvas = StoredCanvas(*stored.split_with_sizes(table.canvas_sizes, 1))
            unfinished = torch.zeros_like(canvas.final)  # so that no finished canvas matches one
            for own in self._guess(canvas, state, decision, reached):
                columns = canvas._replace(
                    final=unfinished, step=own.step, tokens=own.tokens, open=own.open
                )
                rows.append(torch.cat(columns, 1))
                all_states.append(own.state)
        offsets = torch.arange(len(rows), device=last.device)[:, None] * table.copy_stride
        write = (self.record.write[::states, 0] + offsets).flatten()
        table.canvases.index_copy_(0, write, torch.cat(rows))
        table.state.save(write, {name: torch.cat([s[name] for s in all_states]) for name in state})
        return torch.cat([decision.reports, following.view(-1, 1)], 1).view(-1)

    def _link(self, decision: Decision) -> Tensor:
        """[n, states]: the draft that each state's step has arrived at, or else its own number."""
        states, count = self._states, len(self.opened.current) // self._states

        def equal(after: Tensor, before: Tensor) -> Tensor:
            is_equal = after.reshape(count, states, 1, -1) == before.reshape(count, 1, states, -1)
            return is_equal.all(3)

        matches = equal(decision.reports[:, : self.opened.current.shape[1]], self.opened.current)
        for name, values in decision.state.items():
            matches &= equal(values, self.canvases.state[name])
        # A canvas that has just opened stands somewhere else than the drafts' rows.
        matches &= ~self.opened.opens[::states, None]
        matches[..., 0].zero_()
        own = torch.arange(states, device=matches.device)
        return matches.byte().argmax(2).where(matches.any(2), own)

    def _guess(
        self,
        canvas: StoredCanvas[Tensor],
        state: dict[str, Tensor],
        decision: Decision,
        reached: Tensor,
    ) -> list[Canvases]:
        """From the logits of the last true step, sampled with the noise that the next will use."""
        canvases = as_canvases(canvas, canvas.step + 1, state)
        logits, vocabulary = decision.scores.logits, self.table.vocabulary
        sample_keys = self.record.sample_key[reached]
        rows = decision.scores.spread(torch.arange(len(logits), device=logits.device))[reached]
        scores = Scores(
            logits.index_select(0, rows.flatten()),
            AllSlots(self.changeable(canvases)),
            decision.sampling[reached],
            vocabulary.noise_keys(sample_keys, self.positions[reached], canvas.step),
            vocabulary,
        )
        numbers = {name: values[reached] for name, values in decision.numbers.items()}
        others = other_parameters(self.algorithm, decision.sampling[: len(reached), :1])

        def step(before: Canvases) -> Canvases:
            after = self.algorithm.step(before, scores, numbers | others)
            return replace(after, step=before.step + 1)

        return guess(canvases, step, self._guesses)


def guess(canvases: Canvases, step: Callable[[Canvases], Canvases], count: int) -> list[Canvases]:
    chain, guesses = [canvases], []
    for depth, delay in TREE[:count]:
        while len(chain) <= depth + delay:
            chain.append(step(chain[-1]))
        guessed = chain[depth]
        if delay:
            base, before, after = chain[depth - 1], *chain[depth + delay - 1 : depth + delay + 1]
            swapped = base.write(before.open & ~after.open, after.tokens)
            guessed = replace(guessed, tokens=swapped.tokens, open=swapped.open)
        guesses.append(guessed)
    return guesses
