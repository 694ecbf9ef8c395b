"""Follows a served answer pass by pass, and asks whether the reference would have done the same.

Both use the simplest algorithm: each pass settles the most confident open slot of its block. At a
near-tie the reference follows the served choice, so that rounding is not reported as a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dllm_backend.check.networks import ReferenceNetwork
from dllm_backend.check.reference import Reference
from dllm_backend.request import SlotLogprob

ALTERNATIVES = 3


@dataclass(frozen=True)
class Comparison:
    token: int  # its number in the answer
    gap: float  # the max log-probability error, or the reference's lead for another token
    preferred: int  # the reference's token there


class Replay:
    def __init__(
        self, reference: Reference, prompt: list[int], closing: list[int], min_tokens: int
    ) -> None:
        self._reference, self._prompt, self._closing = reference, prompt, closing
        self._layout, self._width = reference.recipe.layout, reference.block_size
        self._offset = -len(prompt) % self._width if self._layout.grid_ends_with_prompt else 0
        self.parameters: dict[str, Any] = {"logprobs": ALTERNATIVES, "ignore_eos": True}
        # The answer runs to the end of a block, so that every slot that a pass saw is known.
        self._end = len(prompt)
        while self._end < len(prompt) + min_tokens:
            self._end = self._block_end(self._end)
        if reference.recipe.starts_from_noise:
            # Later passes are fed random draws, so only the first can be compared.
            self._end = self._block_end(len(prompt))
            self._noise = [prompt[7 * slot % len(prompt)] for slot in range(self._width)]
            self.parameters |= {"diffusion_seed_canvas": self._noise, "diffusion_max_steps": 1}
        elif reference.recipe.is_left_to_right:
            self.parameters["algorithm"] = "jacobi"
        else:
            self.parameters |= {"algorithm": "low_confidence", "threshold": 1, "sub_block_size": 0}
        if self._layout.context == "full" or reference.recipe.is_left_to_right:
            self._end = len(prompt) + min_tokens
        self.parameters["max_tokens"] = self._end - len(prompt)

    def compare(self, network: ReferenceNetwork, served: list[SlotLogprob]) -> Iterator[Comparison]:
        """In the order in which the tokens were settled."""
        recipe = self._reference.recipe
        first = len(self._prompt)
        entries = dict(enumerate(served, first))
        tokens = self._prompt + [entry.token_id for entry in served]
        if recipe.starts_from_noise or recipe.is_left_to_right:
            fed = self._prompt + self._noise if recipe.starts_from_noise else tokens
            logprobs = self._logprobs(network, fed, first if recipe.starts_from_noise else len(fed))
            for position, entry in entries.items():
                row = logprobs[position - self._layout.shift]
                yield _comparison(position - first, entry, row, row.max())
            return
        start = first
        while start < self._end:
            end = min(self._block_end(start), self._end)
            order = sorted(range(start, end), key=lambda position: entries[position].step)
            for count, position in enumerate(order):
                rows = self._pass(network, tokens, start, end, is_open=order[count:])
                best = torch.stack([row.max() for row in rows.values()]).max()
                if position not in rows:  # the reference would have settled another slot first
                    position = min(rows)
                    yield Comparison(position - first, torch.inf, int(rows[position].argmax()))
                yield _comparison(position - first, entries[position], rows[position], best)
            start = end

    def _pass(
        self, network: ReferenceNetwork, tokens: list[int], start: int, end: int, is_open: list[int]
    ) -> dict[int, Tensor]:
        """The log-probabilities of the positions that this pass may settle."""
        layout, mask = self._layout, self._reference.mask_token_id
        assert mask is not None
        starts_block = layout.context != "grid" or (start + self._offset) % self._width == 0
        if layout.seeds_first_slot and starts_block and start in is_open:
            return {start: self._logprobs(network, tokens[:start], start)[-1]}
        fed = [
            mask if position in is_open else token for position, token in enumerate(tokens[:end])
        ]
        if layout.context == "full":
            fed += [mask] * (self._end - end) + self._closing
        logprobs = self._logprobs(network, fed, start)
        return {position: logprobs[position - layout.shift] for position in is_open}

    def _logprobs(self, network: ReferenceNetwork, tokens: list[int], canvas_start: int) -> Tensor:
        def visible_until(position: int) -> int:
            if self._layout.context == "full" or position >= canvas_start:
                return len(tokens)
            return self._block_end(position) if self._layout.context == "grid" else position + 1

        ends = [min(visible_until(position), len(tokens)) for position in range(len(tokens))]
        logprobs = network.logits(tokens, ends).log_softmax(-1)
        if self._reference.mask_token_id is not None:
            logprobs[:, self._reference.mask_token_id] = -torch.inf
        return logprobs

    def _block_end(self, position: int) -> int:
        within = (position + self._offset) % self._width if self._layout.context == "grid" else 0
        return position + self._width - within


def _comparison(number: int, served: SlotLogprob, logprobs: Tensor, best: Tensor) -> Comparison:
    pairs = [(served.token_id, served.logprob), *served.alternatives]
    gaps = [(logprobs[token] - value).abs() for token, value in pairs]
    gaps.append(best - logprobs[served.token_id])
    gap = torch.stack(gaps).max().nan_to_num(torch.inf, torch.inf)
    return Comparison(number, float(gap), int(logprobs.argmax()))
