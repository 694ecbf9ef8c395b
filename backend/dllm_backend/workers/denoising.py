"""The device's share of a step, for one group: feed the canvases in, then decide on the logits.

No shape here depends on a value and nothing is read back, so a CUDA graph can hold all of it.
Only a grammar and `SomeSlots` are exceptions, and those are never captured.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases, other_parameters
from dllm_backend.algorithms.low_confidence import LowConfidence
from dllm_backend.algorithms.scores import AllSlots, ScoredSlots, Scores, SomeSlots
from dllm_backend.logits_processors.base import RecentTokens, StepView
from dllm_backend.models.network import ModelInput
from dllm_backend.workers.canvas_kernels import end_last_steps
from dllm_backend.workers.grammar import GrammarCheck
from dllm_backend.workers.logprobs import report_logprobs
from dllm_backend.workers.records import SAMPLING_FIELDS, Record

if TYPE_CHECKING:
    from dllm_backend.workers.plan import Group


class Decision(NamedTuple):
    """A step's result before it is stored, and what it was made from."""

    reports: Tensor  # [n, columns]
    state: dict[str, Tensor]
    scores: Scores
    sampling: Tensor
    numbers: dict[str, Tensor]  # the algorithm's parameters


class Denoising:
    """Used once, in this order: `feed`, `choose_rows`, `decide`."""

    def __init__(self, group: "Group", records: Tensor) -> None:
        """Loads each canvas from its table, or opens a new one in its place."""
        self.table = table = group.table
        self.algorithm, self._key, self._records = group.algorithm, table.key, records
        self.record = record = Record(*records.split_with_sizes(table.record_sizes, 1))
        self._kernel = kernel = table.kernel
        self.opened = opened = kernel.open(table.shape, record, table.canvases)
        self.canvases = canvases = opened.canvases
        canvases.state.update(table.state.load(record.read, opened.opens))
        stored, self.positions = opened.stored, opened.positions
        # A speculation is sampled with the noise that its check will use, so that it can be right.
        steps = stored.step * 0 if self._key.layout.speculates else stored.step
        self._noise_keys = table.vocabulary.noise_keys(record.sample_key, self.positions, steps)
        self._grammar = None
        if self._key.has_grammar:
            self._grammar = GrammarCheck(table, [group.batch[i] for i in group.indices], canvases)

    def feed(self, inputs: ModelInput) -> None:
        """Writes the canvases into the pass's input."""
        canvases, key, table, rows = self.canvases, self._key, self.table, self.opened.rows
        offered = self.algorithm.feed(canvases, self._noise_keys, table.vocabulary)
        self._fed = self._kernel.feed(table.shape, self.opened, offered, inputs.tokens)
        if key.fed_width < key.width:
            rows = rows[:, : key.fed_width]
        if inputs.in_canvas is not None and inputs.conditioning is not None:
            inputs.in_canvas.index_fill_(0, rows.flatten(), True)
            inputs.conditioning[rows] = canvases.state["conditioning"]
        if (padded := inputs.context.padded) and table.looks_ahead and key.layout.two_way_canvas:
            # The host could not know which of two canvases would be the one that looks both ways.
            padded.visible_until[rows] = self.positions[:, -1:] + 1
            padded.window_end[rows] = self.positions[:, :1] + 1

    def choose_rows(self, *, fixed_shape: bool) -> Tensor:
        """The pass's rows whose logits `decide` needs."""
        wanted = self.changeable(self.canvases)
        if self._key.alternatives is not None:
            wanted = torch.ones_like(wanted)
        self._slots: ScoredSlots = AllSlots(wanted) if fixed_shape else SomeSlots.where(wanted)
        return self._slots.gather(self._predicting_rows())

    def changeable(self, canvases: Canvases) -> Tensor:
        return canvases.open | ~canvases.pinned if self.algorithm.edits else canvases.open

    def decide(self, logits: Tensor) -> Tensor:
        """Steps the algorithm, and stores the canvases. Returns their Reports, end to end."""
        decision, table, write = self.step(logits), self.table, self.record.write[:, 0]
        table.canvases.index_copy_(0, write, decision.reports[:, table.report_at.canvas])
        table.state.save(write, decision.state)
        return decision.reports.view(-1)

    def step(self, logits: Tensor) -> Decision:
        before, record, table = self.canvases, self.record, self.table
        self._process(logits, restricting=True)
        if self._grammar:
            self._grammar.restrict(logits, self._slots)
        floats = record.floats.view(torch.float64).float()
        sizes = [SAMPLING_FIELDS] + [1] * len(table.traits.numbers)
        sampling, *values = floats.split_with_sizes(sizes, 1)
        is_steered = not all(processor.restricts for processor in table.processors)
        # Raw log-probabilities are the model's own, so they need the logits as they were.
        is_raw = self._key.alternatives is not None and not self._key.processed_logprobs
        own = logits.clone() if is_steered and is_raw else None
        self._process(logits, restricting=False)
        scores = Scores(logits, self._slots, sampling, self._noise_keys, table.vocabulary)
        numbers = dict(zip(table.traits.numbers, values, strict=True))
        others = other_parameters(self.algorithm, floats[:, :1]) if table.traits.others else {}
        after = self._apply_algorithm(scores, numbers | others)
        proposal, log_total = scores.proposal.tokens, scores.spread(scores.log_total)
        reports = self._kernel.report(self.opened, self._fed, after, proposal, log_total)
        if (alternatives := self._key.alternatives) is not None:
            at, listed = table.canvas_at, self._slots.repeat(record.listed)
            kept = replace(after, tokens=reports[:, at.tokens], open=reports[:, at.open].bool())
            plain, own = scores, own if is_raw else scores.drawn_from()
            if own is not None:
                plain = Scores(own, self._slots, sampling * 0, self._noise_keys, table.vocabulary)
            logprobs = report_logprobs(plain, before, kept, alternatives, listed)
            reports = torch.cat([reports, logprobs], 1)
        return Decision(reports, after.state, scores, sampling, numbers)

    def _last_rows(self) -> Tensor:
        return self.opened.rows[:, -1:] - (self._key.width - self._key.fed_width)

    def _predicting_rows(self) -> Tensor:
        """[n, width]: the row whose logits are about each slot."""
        layout, rows = self._key.layout, self.opened.rows
        if not layout.lookback:
            return rows
        is_shifted = (self.table.slot_numbers == 0) & layout.seeds_first_slot
        if layout.shift:
            is_shifted = is_shifted | (self.canvases.step >= int(layout.speculates))
        return (rows - is_shifted.long()).clamp(self.record.first_row, self._last_rows())

    def _process(self, logits: Tensor, *, restricting: bool) -> None:
        for processor, columns in self.table.processors.items():
            if processor.restricts == restricting:
                view = StepView(self._slots, self.positions, self._recent_tokens)
                processor.apply(logits, self._records[:, columns], view)

    def _recent_tokens(self) -> RecentTokens:
        canvases, table = self.canvases, self.table
        # A guess counts, since a slot is kept only if the guesses before it were right.
        are_written = ~canvases.open | (not table.traits.denoises)
        previous, moved_by = self.opened.previous, self.opened.moved_by
        if not table.looks_ahead:
            return RecentTokens(canvases.tokens, self.positions, are_written)
        # Nor has the host seen a canvas that has just finished.
        assert moved_by is not None
        return RecentTokens(
            torch.cat([canvases.tokens, previous[:, table.canvas_at.tokens]], 1),
            torch.cat([self.positions, self.positions - moved_by], 1),
            torch.cat([are_written, (moved_by > 0).expand_as(are_written)], 1),
        )

    def _apply_algorithm(self, scores: Scores, numbers: dict[str, Tensor]) -> Canvases:
        before, grammar = self.canvases, self._grammar
        given = grammar.protect(before) if grammar else before
        if type(self.algorithm) is LowConfidence:
            after = self._kernel.settle_confident(self.opened, given, scores.proposal, numbers)
        else:
            after = self.algorithm.step(given, scores, numbers)
        proposal = scores.proposal.tokens
        if self._key.layout.seeds_first_slot:
            seeded = before.settle(before.slot_numbers() == 0, proposal)
            after = _where((before.step == 0) & before.open[:, :1], seeded, after)
        if not grammar:
            return after
        # The grammar has the last word, even on a canvas that is out of steps.
        checked = grammar.check(end_last_steps(after, proposal), proposal)
        return replace(checked, is_last=torch.zeros_like(checked.is_last))


def _where(condition: Tensor, chosen: Canvases, otherwise: Canvases) -> Canvases:
    """`torch.where` for whole canvases. condition: [n, 1]."""

    def pick(a: Tensor, b: Tensor) -> Tensor:
        return a.where(condition.view(-1, *[1] * (a.ndim - 1)), b)

    return replace(
        otherwise,
        tokens=pick(chosen.tokens, otherwise.tokens),
        open=pick(chosen.open, otherwise.open),
        final=pick(chosen.final, otherwise.final),
        state={name: pick(chosen.state[name], otherwise.state[name]) for name in chosen.state},
    )
