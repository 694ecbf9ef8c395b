"""The scheduler's outputs as the results that callers get, with each token spelled out."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

from dllm_backend.request import Output, SampleOutput, Snapshot
from dllm_client.protocol.results import Canvas, Completion, Sample, Slot, TokenChoice, TokenLogprob

T = TypeVar("T")


def text_of(sample: SampleOutput) -> str:
    return sample.text if sample.embedding is None else json.dumps(sample.embedding)


class ResultWriter:
    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._text_of = cache(lambda token: bytes_of(token).decode(errors="replace"))

    def completion(self, output: Output) -> Completion:
        samples = [
            Sample(
                text=text_of(sample),
                token_ids=sample.token_ids,
                finish_reason=sample.finish_reason,
                logprobs=list(self.logprobs(sample, TokenLogprob, TokenChoice)),
                reasoning=sample.reasoning,
                tool_calls=sample.tool_calls,
                stop_string=sample.stop_string,
            )
            for sample in output.samples
        ]
        scores: list[TokenLogprob | None] = []
        if output.scored_prompt:
            scores = [None, *self.logprobs(output.scored_prompt, TokenLogprob, TokenChoice)]
        canvas = self.canvas(output.canvas) if output.canvas else None
        return Completion(samples, output.num_input_tokens, output.stats, canvas, scores)

    def logprobs(
        self, sample: SampleOutput, entry: Callable[..., T], choice: Callable[..., object]
    ) -> Iterator[T]:
        """Made by the protocol's two classes, or by `dict`, which is quicker on the way to JSON."""
        spell, bytes_of = self._text_of, self._bytes_of
        for own, offset, block in zip(
            sample.logprobs, sample.text_offsets, sample.blocks, strict=True
        ):
            yield entry(
                token_id=own.token_id,
                token=spell(own.token_id),
                bytes=[*bytes_of(own.token_id)],
                logprob=own.logprob,
                step=own.step,
                block=block,
                entropy=own.entropy,
                text_offset=offset,
                alternatives=[
                    choice(token_id=id_, token=spell(id_), bytes=[*bytes_of(id_)], logprob=value)
                    for id_, value in own.alternatives
                ],
            )

    def canvas(self, snapshot: Snapshot) -> Canvas:
        slots = [
            Slot(token, None if token is None else self._text_of(token), is_open)
            for token, is_open in zip(snapshot.token_ids, snapshot.open, strict=True)
        ]
        return Canvas(snapshot.offset, snapshot.step, snapshot.finished, slots)
