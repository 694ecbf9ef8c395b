"""The canvases of a batch, around a forward pass: feed them in, then step their algorithms."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases
from dllm_backend.algorithms.scores import Scores, Vocabulary
from dllm_backend.batch import Canvas, CanvasSpec, Outcome, Segment
from dllm_backend.kernels.sampling import scramble
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.workers.futures import StepCanvases
from dllm_backend.workers.guide import Guide
from dllm_backend.workers.logprobs import LogprobReport
from dllm_backend.workers.restrictions import restrict
from dllm_backend.workers.runner import Feed


def group_canvases(batch: list[Segment]) -> dict[Hashable, list[int]]:
    """Indices of the segments whose canvases can be stepped as one tensor."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, segment in enumerate(batch):
        if spec := segment.spec:
            rule = spec.generation.rule
            texts = tuple(getattr(rule, name) for name in _fields(type(rule))[1])
            groups[type(rule), texts, len(spec.seed), spec.sample.grammar is None].append(index)
    return groups


class CanvasGroup:
    """Used once, in this order: resolve, feed, step, outcomes."""

    def __init__(
        self,
        segments: list[Segment],
        first_rows: Indices,
        vocabulary: Vocabulary,
        device: torch.device,
    ) -> None:
        self._segments, self._vocabulary, self._device = segments, vocabulary, device
        self._specs = specs = cast(list[CanvasSpec], [segment.spec for segment in segments])
        known = cast(list[Canvas], [segment.canvas for segment in segments])
        self._generations = [spec.generation for spec in specs]
        self._algorithm = cast(Algorithm, specs[0].generation.rule)
        self._layout = segments[0].frame.layout
        self._guide = Guide(specs, known, device) if specs[0].sample.grammar else None
        self._report: LogprobReport | None = None

        pairs = list(zip(known, specs, strict=True))
        slots = np.array([(c.tokens, c.open, s.pinned, s.seed) for c, s in pairs], np.int64)
        scalars = np.array([(c.step, s.max_steps, s.sample.noise_key, c.start) for c, s in pairs])
        step, max_steps, noise_key, start = scalars.T[..., None]  # [n, 1] each
        step += [[segment.placeholder is not None] for segment in segments]
        self._positions = start + np.arange(slots.shape[2])  # [n, width]
        self._noise_keys = to_device(self._make_noise_keys(noise_key, step), device)
        tokens, self._seed = to_device(slots[:, ::3], device).unbind(1)
        is_open, pinned = to_device(slots[:, 1:3] > 0, device).unbind(1)
        self.canvases = Canvases(
            tokens,
            is_open,
            pinned,
            step=to_device(step, device),
            is_last=to_device(step + 1 >= max_steps, device),
            final=tokens.new_zeros(len(known), 1),
            state=self._state(known),
        )

        # Behind a placeholder `open` is a step old, but only rules that edit open a slot again.
        wanted = slots[:, 1] | (1 - slots[:, 2] if self._algorithm.edits else 0)
        wanted |= np.array([[generation.logprobs is not None] for generation in self._generations])
        self._scored = np.flatnonzero(wanted)
        self._fed_rows, predicting = self._find_rows(first_rows)
        self.scored_rows: Indices = predicting.ravel()[self._scored]

    def resolve(self, previous: StepCanvases, key: Hashable) -> None:
        """Replaces each placeholder's canvas by the one that the previous step left."""
        moves = [
            (row, previous.rows[segment.placeholder])
            for row, segment in enumerate(self._segments)
            if segment.placeholder is not None
        ]
        ours, theirs = self.canvases, previous.groups[key]
        if moves == [(row, row) for row in range(len(theirs.tokens))] and len(moves) == len(
            ours.tokens
        ):
            # The batch is as it was. A retry would start from that state, so it is not shared.
            state = {name: values.clone() for name, values in theirs.state.items()}
            self.canvases = replace(theirs, is_last=ours.is_last, state=state)
            return
        target, source = to_device(np.array(moves), self._device).unbind(1)
        for name in ("tokens", "open", "final"):
            getattr(ours, name)[target] = getattr(theirs, name)[source]
        for name, values in ours.state.items():
            values[target] = theirs.state[name][source]

    def feed(self, feed: Feed) -> None:
        """Writes the canvases into the pass's input. A finished one goes in as its commit."""
        canvases, device = self.canvases, self._device
        fed = self._algorithm.feed(canvases, self._noise_keys, self._vocabulary)
        self._fed = self._seed.where(canvases.pinned, fed).where(
            canvases.final == 0, canvases.tokens
        )
        rows = to_device(self._fed_rows, device)
        feed.tokens[rows] = self._fed[:, : rows.shape[1]]
        if feed.in_canvas is not None and feed.conditioning is not None:
            feed.in_canvas.index_fill_(0, rows.flatten(), True)
            feed.conditioning[rows] = canvases.state["conditioning"]

    def step(self, logits: Tensor) -> None:
        before = self.canvases
        canvas = self._scored // self._positions.shape[1]
        restrict(logits, self._specs, canvas, self._positions.ravel()[self._scored])
        if self._guide:
            self._guide.restrict(logits, self._scored)
        sampling = [generation.sampling for generation in self._generations]
        scores = Scores(logits, self._scored, sampling, self._noise_keys, self._vocabulary)
        after = self._denoise(before, scores)
        is_commit = before.final > 0
        self.canvases = after = replace(
            after,
            tokens=before.tokens.where(is_commit, after.tokens),
            final=before.final.where(is_commit, after.final),
            step=before.step + 1,
        )

        written = (before.open & ~after.open) | (before.tokens != after.tokens)
        fed_final = (self._fed == after.tokens).cumprod(1).sum(1, keepdim=True).minimum(after.final)
        finite = scores.spread(scores.log_total).isfinite().all(1, keepdim=True)
        columns = [after.step, after.final, fed_final, finite, after.tokens, after.open, written]
        self._readback = torch.cat(columns, 1).to("cpu", non_blocking=True)
        if any(generation.logprobs is not None for generation in self._generations):
            self._report = LogprobReport(scores, self._scored, after.tokens, self._generations)

    def outcomes(self) -> list[Outcome]:
        """Call only once the device has caught up."""
        scalars, slots = np.split(self._readback.numpy(), [4], axis=1)
        tokens, is_open, written = np.split(slots, 3, axis=1)
        columns = self._positions[:, 0], tokens, is_open.astype(bool), *scalars.T
        state, outcomes = self.canvases.state, []
        for row, (*fields, fed_final, finite) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        ):
            canvas = Canvas(*fields)
            canvas.state = {name: values[row] for name, values in state.items()}
            outcomes.append(Outcome(canvas, fed_final, bool(finite)))
        if self._report:
            for row, slot, entry in self._report.entries(written.tolist(), scalars[:, 0].tolist()):
                outcomes[row].logprobs[slot] = entry
        return outcomes

    def _denoise(self, before: Canvases, scores: Scores) -> Canvases:
        guide, algorithm = self._guide, self._algorithm
        after = algorithm.step(guide.protect(before) if guide else before, scores, self._numbers())
        proposal = scores.proposal.tokens
        if self._layout.seeds_first_slot:
            seeded = before.settle(before.slot_numbers() == 0, proposal)
            after = _either((before.step == 0) & before.open[:, :1], seeded, after)
        out_of_steps = before.is_last & (after.final == 0)
        after = after.write(after.open & out_of_steps, proposal).finish(out_of_steps)
        if guide and algorithm.canvas_kind in ("guesses", "drafts"):
            return guide.cut(after)
        return guide.check(after, proposal, self._vocabulary.mask_token_id) if guide else after

    def _find_rows(self, first_rows: Indices) -> tuple[Indices, Indices]:
        """[n, slots] each: the rows that the slots go into, and the rows that predict them."""
        segments, layout = self._segments, self._layout
        rows = self._positions + (first_rows - [segment.start for segment in segments])[:, None]
        fed = min(rows.shape[1], segments[0].end - self._positions[0, 0])
        shifted = np.array([[layout.shift and not segment.is_draft] for segment in segments])
        shifted = shifted | (layout.seeds_first_slot & (np.arange(rows.shape[1]) == 0))
        return rows[:, :fed], np.clip(rows - shifted, first_rows[:, None], rows[:, :1] + fed - 1)

    def _make_noise_keys(self, noise_key: Indices, step: Indices) -> NDArray[np.int32]:
        keys = scramble((noise_key + self._positions).astype(np.int32))
        # A draft should draw what its check will.
        return np.asarray(scramble(keys if self._layout.drafts else keys + step.astype(np.int32)))

    def _state(self, known: list[Canvas]) -> dict[str, Tensor]:
        with self._device:
            initial = self._algorithm.initial_state(len(known[0].tokens), self._vocabulary)
        return {name: torch.stack([(c.state or initial)[name] for c in known]) for name in initial}

    def _numbers(self) -> dict[str, Tensor]:
        names = _fields(type(self._algorithm))[0]
        values = [[getattr(g.rule, name) for name in names] for g in self._generations]
        table = to_device(np.array(values, np.float32), self._device)
        return {name: table[:, column, None] for column, name in enumerate(names)}


@cache
def _fields(algorithm: type[Algorithm]) -> tuple[list[str], list[str]]:
    """The names of the numeric parameters, and of the others."""
    fields = algorithm.model_fields
    numbers = [name for name in fields if fields[name].annotation in (int, float, bool)]
    return numbers, [name for name in fields if name not in numbers]


def _either(condition: Tensor, chosen: Canvases, otherwise: Canvases) -> Canvases:
    def pick(a: Tensor, b: Tensor) -> Tensor:
        return a.where(condition.view(-1, *[1] * (a.ndim - 1)), b)

    return replace(
        otherwise,
        tokens=pick(chosen.tokens, otherwise.tokens),
        open=pick(chosen.open, otherwise.open),
        final=pick(chosen.final, otherwise.final),
        state={name: pick(chosen.state[name], otherwise.state[name]) for name in chosen.state},
    )
