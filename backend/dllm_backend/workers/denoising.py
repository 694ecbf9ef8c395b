"""The canvases of a batch, around a forward pass: feed them in, then step their algorithms."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.base import Algorithm, Canvases
from dllm_backend.algorithms.scores import Scores
from dllm_backend.batch import Canvas, CanvasSpec, Outcome, Segment
from dllm_backend.kernels.sampling import scramble
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.workers.futures import StepCanvases
from dllm_backend.workers.logprobs import LogprobReport, padded_ids


def group_canvases(batch: list[Segment]) -> dict[Hashable, list[int]]:
    """Indices of the segments whose canvases stack: same algorithm, same width."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, segment in enumerate(batch):
        if segment.spec and segment.canvas:
            width = len(segment.spec.seed)
            fed = min(width, segment.end - segment.canvas.start)
            groups[type(segment.spec.generation.rule), width, fed].append(index)
    return groups


class CanvasGroup:
    """Used once, in this order: resolve, feed, step, outcomes."""

    def __init__(self, segments: list[Segment], first_rows: Indices, device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._specs = specs = cast(list[CanvasSpec], [segment.spec for segment in segments])
        known = cast(list[Canvas], [segment.canvas for segment in segments])
        self._generations = [spec.generation for spec in specs]
        self._algorithm = cast(type[Algorithm], type(specs[0].generation.rule))

        pairs = list(zip(known, specs, strict=True))
        slots = np.array([(c.tokens, c.open, s.pinned, s.seed) for c, s in pairs], np.int64)
        scalars = np.array([(c.step, s.max_steps, s.sample.noise_key, c.start) for c, s in pairs])
        tokens, is_open, pinned, self._seed = to_device(slots, device).unbind(1)
        step, self._max_steps, self._noise_key, _ = to_device(scalars, device).split(1, dim=1)
        width = slots.shape[2]
        self._positions = scalars[:, 3:] + np.arange(width)  # [n, width]
        self.canvases = Canvases(
            tokens, is_open.bool(), pinned.bool(), step, torch.zeros_like(step), self._state(known)
        )

        rows = self._positions + (first_rows - [segment.start for segment in segments])[:, None]
        self._fed_rows = rows[:, : segments[0].end - known[0].start]
        # Behind a placeholder `open` is a step old. Slots only close, so it covers what is open.
        wanted = slots[:, 1] | (1 - slots[:, 2] if self._algorithm.edits else 0)
        wanted |= np.array([[generation.logprobs is not None] for generation in self._generations])
        self._scored = np.flatnonzero(wanted)
        predicting = np.maximum(rows - segments[0].frame.shift, first_rows[:, None])
        self.scored_rows: Indices = predicting.ravel()[self._scored]
        self._report: LogprobReport | None = None

    def resolve(self, previous: StepCanvases, key: Hashable) -> None:
        """Replaces each placeholder's canvas by the one that the previous step left."""
        moves = [
            (row, previous.rows[segment.placeholder])
            for row, segment in enumerate(self._segments)
            if segment.placeholder is not None
        ]
        target, source = to_device(np.array(moves), self._device).unbind(1)
        ours, theirs = self.canvases, previous.groups[key]
        for name in ("tokens", "open", "step", "final"):
            getattr(ours, name)[target] = getattr(theirs, name)[source]
        for name, values in ours.state.items():
            values[target] = theirs.state[name][source]

    def feed(self, tokens: Tensor) -> None:
        """Writes the canvases into the pass's input. A finished one goes in as its commit."""
        canvases = self.canvases
        self._fed = torch.where(
            canvases.pinned & (canvases.final == 0), self._seed, canvases.tokens
        )
        tokens[to_device(self._fed_rows, self._device)] = self._fed[:, : self._fed_rows.shape[1]]

    def step(self, logits: Tensor, mask_token_id: int | None) -> None:
        before, device = self.canvases, self._device
        self._restrict(logits)
        position_keys = scramble(self._noise_key.int() + to_device(self._positions, device).int())
        scores = Scores(
            logits,
            self._scored,
            self._positions.shape,
            [generation.sampling for generation in self._generations],
            scramble(position_keys + before.step.int()),
            mask_token_id,
        )
        after = self._algorithm.step(before, scores, self._parameters())
        out_of_steps = (before.step + 1 >= self._max_steps) & (after.final == 0)
        after = after.write(after.open & out_of_steps, scores.proposal.tokens).finish(out_of_steps)
        is_commit = before.final > 0
        self.canvases = after = replace(
            after,
            tokens=torch.where(is_commit, before.tokens, after.tokens),
            final=torch.where(is_commit, before.final, after.final),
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
        state, outcomes = self.canvases.state, []
        for row, (start, own_tokens, own_open, (step, final, fed_final, finite)) in enumerate(
            zip(
                self._positions[:, 0].tolist(),
                tokens.tolist(),
                is_open.astype(bool).tolist(),
                scalars.tolist(),
                strict=True,
            )
        ):
            own_state = {name: values[row] for name, values in state.items()}
            canvas = Canvas(start, own_tokens, own_open, step, final, own_state)
            outcomes.append(Outcome(canvas, fed_final, bool(finite)))
        if self._report:
            for row, slot, entry in self._report.entries(written.tolist(), scalars[:, 0].tolist()):
                outcomes[row].logprobs[slot] = entry
        return outcomes

    def _state(self, known: list[Canvas]) -> dict[str, Tensor]:
        initial = self._algorithm.initial_state(len(known[0].tokens))
        initial = {
            name: value.to(self._device, non_blocking=True) for name, value in initial.items()
        }
        return {name: torch.stack([(c.state or initial)[name] for c in known]) for name in initial}

    def _parameters(self) -> dict[str, Tensor]:
        names = list(self._algorithm.model_fields)
        values = [[getattr(g.rule, name) for name in names] for g in self._generations]
        table = to_device(np.array(values, np.float32), self._device)
        return {name: table[:, column, None] for column, name in enumerate(names)}

    def _restrict(self, logits: Tensor) -> None:
        """Applies `diffusion_constrained` and `min_tokens`."""
        generations, device = self._generations, self._device
        canvas = self._scored // self._positions.shape[1]
        if any(generation.allowed_token_ids for generation in generations):
            allowed = [generation.allowed_token_ids for generation in generations]
            host_rows = np.flatnonzero(np.array(list(map(len, allowed)))[canvas])
            rows = to_device(host_rows, device)
            ids = to_device(padded_ids(allowed)[canvas[host_rows]], device)
            kept = logits[rows[:, None], ids]
            logits.index_fill_(0, rows, -torch.inf)
            logits[rows[:, None], ids] = kept
        if any(generation.min_tokens for generation in generations):
            stops = [sorted(g.stop_token_ids) if g.min_tokens else [] for g in generations]
            first_free = np.array(
                [len(s.sample.prompt) + s.generation.min_tokens for s in self._specs]
            )
            is_early = self._positions.ravel()[self._scored] < first_free[canvas]
            host_rows = np.flatnonzero(is_early & (np.array(list(map(len, stops)))[canvas] > 0))
            ids = to_device(padded_ids(stops)[canvas[host_rows]], device)
            logits[to_device(host_rows, device)[:, None], ids] = -torch.inf
