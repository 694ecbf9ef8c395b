"""The device's share of drafting. Like any step, it has fixed shapes and reads nothing back."""

from dataclasses import replace

import torch
from torch import Tensor

from dllm_backend.algorithms.base import Canvases
from dllm_backend.algorithms.scores import Scores
from dllm_backend.algorithms.slots import AllSlots
from dllm_backend.workers.denoising import Decision, Denoising
from dllm_backend.workers.drafts.guessing import guess
from dllm_backend.workers.plan import Group
from dllm_backend.workers.records import StoredCanvas


def start_denoising(group: Group, records: Tensor) -> Denoising:
    return (DraftedDenoising if group.guesses else Denoising)(group, records)


class DraftedDenoising(Denoising):
    """Steps each canvas and all its drafts at once, as so many canvases.

    Where one's step gives exactly what another started as, the second's step is the next true one.
    """

    def __init__(self, group: Group, records: Tensor) -> None:
        super().__init__(group, records)
        self._states, self._guesses = 1 + group.drafts, group.guesses

    def decide(self, logits: Tensor) -> Tensor:
        """Each Report gets one more column: the draft that follows it, or its own number."""
        decision, table, states = self.step(logits), self.table, self._states
        following = self._link(decision)
        last = following
        for _ in range((states - 2).bit_length()):  # each turn doubles the steps followed
            last = last.gather(1, last)
        firsts = torch.arange(0, following.numel(), states, device=last.device)
        reached = firsts + last[:, 0]

        stored = decision.reports[reached, : table.report_columns.canvas]
        state = {name: values[reached] for name, values in decision.state.items()}
        rows, all_states = [stored], [state]
        if len(logits):
            canvas = StoredCanvas(*stored.split_with_sizes(table.canvas_columns, 1))
            unfinished = torch.zeros_like(canvas.final)  # so that no finished canvas matches one
            for own in self._guess(canvas, state, decision, reached):
                columns = canvas._replace(
                    final=unfinished, step=own.step, tokens=own.tokens, open=own.open
                )
                rows.append(torch.cat(columns, 1))
                all_states.append(own.state)
        offsets = torch.arange(len(rows), device=last.device)[:, None] * table.draft_stride
        write = (self.record.write[::states, 0] + offsets).flatten()
        table.canvases.index_copy_(0, write, torch.cat(rows))
        table.state.save(write, {name: torch.cat([s[name] for s in all_states]) for name in state})
        return torch.cat([decision.reports, following.view(-1, 1)], 1).view(-1)

    def _link(self, decision: Decision) -> Tensor:
        """[n, states]: the draft that each state's step has arrived at, or else its own number."""
        states, count = self._states, len(self.loaded) // self._states

        def equal(after: Tensor, before: Tensor) -> Tensor:
            return (
                after.reshape(count, states, 1, -1) == before.reshape(count, 1, states, -1)
            ).all(3)

        matches = equal(decision.reports[:, : self.loaded.shape[1]], self.loaded)
        for name, values in decision.state.items():
            matches &= equal(values, self.canvases.state[name])
        # A canvas that has just opened stands somewhere else than the drafts' rows.
        matches &= ~self.opens[::states, None]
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
        is_last = canvas.step + 1 >= canvas.max_steps
        canvases = Canvases(
            canvas.tokens,
            canvas.open.bool(),
            canvas.pinned.bool(),
            canvas.step,
            is_last,
            canvas.final,
            state,
        )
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

        def step(before: Canvases) -> Canvases:
            return replace(self.algorithm.step(before, scores, numbers), step=before.step + 1)

        return guess(canvases, step, self._guesses)
