"""Log-probabilities for the requests that ask for them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dllm_backend.algorithms.scores import Scores
from dllm_backend.kernels.transfer import Indices, to_device
from dllm_backend.request import Generation, TokenLogprob

IMPOSSIBLE = -9999.0  # JSON has no infinity


class LogprobReport:
    """Computed on the device for every scored slot of those requests, and sifted on the host."""

    def __init__(
        self, scores: Scores, scored: Indices, tokens: Tensor, generations: Sequence[Generation]
    ) -> None:
        self._generations = generations
        asked = np.array([generation.logprobs is not None for generation in generations])
        host_rows = np.flatnonzero(asked[scored // tokens.shape[1]])
        self._canvas, self._slot = np.divmod(scored[host_rows], tokens.shape[1])
        rows = to_device(host_rows, tokens.device)
        logprobs = scores.logits.index_select(0, rows).sub_(scores.log_total[rows, None])

        self._most = min(logprobs.shape[1], max(g.logprobs or 0 for g in generations))
        listed = padded_ids([g.logprob_token_ids for g in generations])[self._canvas]
        columns = [scores.gather(tokens)[rows, None], logprobs.topk(self._most).indices]
        ids = torch.cat([*columns, to_device(listed, tokens.device)], 1)
        self._ids = ids.to("cpu", non_blocking=True)  # [rows, 1 + most + listed]
        self._values = logprobs.gather(1, ids).clamp_(min=IMPOSSIBLE).to("cpu", non_blocking=True)

    def entries(
        self, written: list[list[int]], steps: list[int]
    ) -> Iterator[tuple[int, int, TokenLogprob]]:
        """(canvas, slot, entry) for each slot just written. A first pass covers given slots too."""
        rows = zip(self._canvas.tolist(), self._slot.tolist(), strict=True)
        for (canvas, slot), ids, values in zip(
            rows, self._ids.tolist(), self._values.tolist(), strict=True
        ):
            if not written[canvas][slot] and steps[canvas] > 1:
                continue
            generation, pairs = self._generations[canvas], list(zip(ids, values, strict=True))
            if generation.logprob_token_ids:
                others = pairs[1 + self._most :][: len(generation.logprob_token_ids)]
            else:
                best = pairs[1 : 1 + min(self._most, generation.logprobs or 0)]
                others = [pair for pair in best if pair[1] > IMPOSSIBLE]
            step = steps[canvas] if written[canvas][slot] else 0
            yield canvas, slot, TokenLogprob(ids[0], values[0], step, others)


def padded_ids(lists: Sequence[Sequence[int]]) -> Indices:
    """[lists, longest]. Each list is padded with its own first id, which changes no set."""
    longest = max(map(len, lists))
    rows = [[*ids, *[ids[0] if ids else 0] * (longest - len(ids))] for ids in lists]
    return np.array(rows, np.int64).reshape(len(lists), longest)
