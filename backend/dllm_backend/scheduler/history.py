"""Counts a sample's tokens, for its penalties."""

from collections import Counter

import numpy as np

from dllm_backend.batch import History
from dllm_backend.request import Penalties


class TokenCounter:
    def __init__(self, prompt: list[int], penalties: Penalties) -> None:
        in_prompt = set(prompt) if penalties.counts_prompt else ()
        self._counts = Counter(dict.fromkeys(in_prompt, 0))  # so the prompt's tokens come first
        self._from_prompt, self._end = len(in_prompt), len(prompt)

    def add(self, tokens: list[int]) -> History:
        """Returns a new history, since a pass in flight may be reading the last."""
        self._counts.update(tokens)
        self._end += len(tokens)
        ids = np.fromiter(self._counts, np.int64)
        counts = np.fromiter(self._counts.values(), np.int64)
        return History(ids, counts, np.arange(len(ids)) < self._from_prompt, self._end)
