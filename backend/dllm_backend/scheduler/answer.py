"""One sample's answer: where it ends, and what of it has yet to be sent."""

import numpy as np
from numpy.typing import NDArray

from dllm_backend.request import Generation, SampleOutput, SequenceSpec, SlotLogprob
from dllm_client.protocol.results import FinishReason


class Answer:
    def __init__(self, sample: SequenceSpec, generation: Generation | None) -> None:
        self.length = 0
        self.tokens_left = generation.max_tokens if generation else 0
        self.finish_reason: FinishReason | None = None
        self._sample, self._generation = sample, generation
        self._unsent = SampleOutput()

    def would_end(self, tokens: list[int]) -> bool:
        assert self._generation
        stops = self._generation.stop_token_ids
        return len(tokens) >= self.tokens_left or not stops.isdisjoint(tokens)

    def extend(self, tokens: list[int]) -> list[int]:
        """Returns those of the tokens that belong to the answer."""
        assert self._generation
        generation, reader = self._generation, self._sample.reader
        tokens = tokens[: self.tokens_left]
        stops = generation.stop_token_ids
        stop = None if stops.isdisjoint(tokens) else min(map(tokens.index, stops & {*tokens}))
        # A stop token is counted, but is no part of the text.
        taken = reader.feed(tokens[:stop]) if reader else None
        if taken is not None or stop is not None:
            self.finish_reason = "stop"
            tokens = tokens[: taken if taken is not None else (stop or 0) + 1]
        elif len(tokens) == self.tokens_left:
            is_whole = self.length + len(tokens) == len(generation.seed_canvas)
            self.finish_reason = "stop" if generation.ends_with_seed and is_whole else "length"
        elif self._sample.grammar:
            self._sample.grammar.advance(tokens)
        if self._sample.grammar:
            self._sample.grammar.check()
        self.length += len(tokens)
        self.tokens_left -= len(tokens)
        self._unsent.token_ids += tokens
        return tokens

    def add_logprobs(self, entries: list[SlotLogprob]) -> None:
        self._unsent.logprobs += entries
        if self._sample.reader:
            self._unsent.text_offsets += self._sample.reader.take_offsets(len(entries))
        self._unsent.cumulative_logprob += sum(entry.logprob for entry in entries)

    def end_with_embedding(self, pooled: NDArray[np.float32]) -> None:
        self._unsent.embedding = (pooled / max(float(np.linalg.norm(pooled)), 1e-12)).tolist()
        self.finish_reason = "stop"

    def take_unsent(self) -> SampleOutput:
        output = self._unsent
        self._unsent = SampleOutput(cumulative_logprob=output.cumulative_logprob)
        output.finish_reason = self.finish_reason
        if self._sample.reader:
            self._sample.reader.take_into(output)
        return output
