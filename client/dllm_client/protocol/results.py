"""Typed results. A stream's chunks have the type of a whole answer, and add up to one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
FIRST_WEIGHT_VERSION = "0"


@dataclass(frozen=True, slots=True)
class TokenChoice:
    token_id: int
    token: str
    logprob: float
    # Its part of the text's UTF-8, which need not be whole characters as `token` must.
    bytes: list[int] | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True, slots=True)
class TokenLogprob(TokenChoice):
    step: int
    alternatives: list[TokenChoice]
    # In characters, from the start of the prompt's text.
    text_offset: int | None = field(default=None, kw_only=True, compare=False)
    block: int | None = field(default=None, kw_only=True, compare=False)  # of the answer, from 0
    entropy: float | None = field(default=None, kw_only=True, compare=False)  # in nats


@dataclass(frozen=True, slots=True)
class Sample:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprob]
    reasoning: str = ""  # with `separate_reasoning`
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form
    stop_string: str | None = field(default=None, compare=False, repr=False)  # for the gateway


@dataclass(frozen=True, slots=True)
class Stats:
    passes: int
    cached_tokens: int
    queue_s: float
    total_s: float
    drafts_tried: int = 0
    drafts_accepted: int = 0
    weight_version: str = FIRST_WEIGHT_VERSION


@dataclass(frozen=True, slots=True)
class Slot:
    token_id: int | None  # None for a mask
    token: str | None
    open: bool


@dataclass(frozen=True, slots=True)
class Canvas:
    """The first sample's block after a pass. Provisional until `finished`."""

    offset: int  # tokens of the answer before the slots
    step: int
    finished: bool
    slots: list[Slot]


@dataclass(frozen=True, slots=True)
class Completion:
    """The properties are those of the first sample, which is the only one unless `n` is set."""

    samples: list[Sample]
    num_input_tokens: int
    stats: Stats | None  # None in every chunk but the last
    canvas: Canvas | None = None  # only in a stream that asked for it
    # One a token of the prompt, in the first chunk. Nothing predicts the first, so that is None.
    prompt_logprobs: list[TokenLogprob | None] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.samples[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.samples[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.samples[0].finish_reason

    @property
    def logprobs(self) -> list[TokenLogprob]:
        return self.samples[0].logprobs

    @property
    def reasoning(self) -> str:
        return self.samples[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.samples[0].tool_calls


def join(chunks: Sequence[Completion]) -> Completion:
    samples = [
        Sample(
            "".join(part.text for part in parts),
            [token for part in parts for token in part.token_ids],
            parts[-1].finish_reason,
            [entry for part in parts for entry in part.logprobs],
            "".join(part.reasoning for part in parts),
            [call for part in parts for call in part.tool_calls],
            parts[-1].stop_string,
        )
        for parts in zip(*(chunk.samples for chunk in chunks), strict=True)
    ]
    last, scores = chunks[-1], chunks[0].prompt_logprobs
    return Completion(samples, last.num_input_tokens, last.stats, prompt_logprobs=scores)
