"""The scheduler's outputs as the arrays of output tensors."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from dllm_backend.request import Output, SampleOutput, SlotLogprob, Snapshot, ToolCall
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.wire.inputs import RequestedOutputs

Arrays = Mapping[str, Any]

HEAVY_NUMBERS = 4096  # writing these takes a few milliseconds
PART_NUMBERS = 1 << 15  # about 4 MB


def is_heavy(output: Output) -> bool:
    samples = [*output.samples, *filter(None, [output.scored_prompt])]
    numbers = 0
    for sample in samples:
        numbers += len(sample.logprobs) * _numbers_a_token(sample) + len(sample.embedding or ())
    return numbers > HEAVY_NUMBERS


def as_responses(arrays: Arrays) -> list[Arrays]:
    """If a prompt's scores are in parts, all but the last go ahead, each on its own."""
    if len(parts := arrays.get("prompt_logprobs", ())) < 2:
        return [arrays]
    *ahead, last = ({"prompt_logprobs": part} for part in parts[:, None])
    return [*ahead, {**arrays, **last}]


class TokenJson:
    """Writes log-probabilities. An answer may hold a million, so each token is spelled once."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._opening = lru_cache(None)(self._make_opening)

    def spell(self, token_id: int) -> str:
        return self._bytes_of(token_id).decode(errors="replace")

    def entries(self, sample: SampleOutput) -> list[bytes]:
        return [*map(self._entry, sample.logprobs, sample.text_offsets)]

    def _entry(self, entry: SlotLogprob, text_offset: int) -> bytes:
        stop_if_cancelled()
        opening = self._opening
        others = ", ".join([f"{opening(token)}{value!r}}}" for token, value in entry.alternatives])
        return (
            f'{opening(entry.token_id)}{entry.logprob!r}, "step": {entry.step}, '
            f'"text_offset": {text_offset}, "alternatives": [{others}]}}'
        ).encode()

    def _make_opening(self, token_id: int) -> str:
        """A token's object, up to where its log-probability goes."""
        spelled = {"token": self.spell(token_id), "bytes": list(self._bytes_of(token_id))}
        return json.dumps({"token_id": token_id, **spelled, "logprob": 0}).removesuffix("0}")


class Renderer:
    """Renders the responses of one request, in their order."""

    def __init__(
        self, wishes: RequestedOutputs, tokens: TokenJson, *, in_parts: bool = False
    ) -> None:
        self._wishes, self._tokens, self._in_parts = wishes, tokens, in_parts

    def __call__(self, output: Output) -> Arrays:
        samples, wanted = output.samples, self._wishes.outputs
        arrays = {"text_output": np.array([self._wishes.echo + _text(s) for s in samples], object)}
        self._wishes = RequestedOutputs(
            wanted - {"prompt_logprobs"}
        )  # what is about the prompt goes once
        if "prompt_logprobs" in wanted:
            arrays["prompt_logprobs"] = self._scores(output.scored_prompt or SampleOutput())
        if "reasoning" in wanted:
            arrays["reasoning"] = _strings(sample.reasoning for sample in samples)
        if "tool_calls" in wanted:
            arrays["tool_calls"] = _strings(
                json.dumps([*map(_call, s.tool_calls)]) for s in samples
            )
        if "stop_string" in wanted:
            arrays["stop_string"] = _strings(sample.stop_string or "" for sample in samples)
        if "token_ids" in wanted:
            arrays["token_ids"] = np.array([t for s in samples for t in s.token_ids], np.int32)
        if "finish_reason" in wanted:
            arrays["finish_reason"] = _strings(str(sample.finish_reason) for sample in samples)
        if "num_input_tokens" in wanted:
            arrays["num_input_tokens"] = np.array([output.num_input_tokens], np.uint32)
        if "num_output_tokens" in wanted:
            arrays["num_output_tokens"] = np.array([len(s.token_ids) for s in samples], np.uint32)
        if "logprobs" in wanted:
            arrays["logprobs"] = _lists(map(self._tokens.entries, samples))
        if "cumulative_logprob" in wanted:
            totals = [sample.cumulative_logprob for sample in samples]
            arrays["cumulative_logprob"] = np.array(totals, np.float32)
        if output.canvas:
            arrays["canvas"] = _strings([json.dumps(self._snapshot(output.canvas))])
        if "stats" in wanted and output.stats:
            arrays["stats"] = _strings([json.dumps(asdict(output.stats))])
        return arrays

    def _scores(self, prompt: SampleOutput) -> Any:
        entries = [b"null", *self._tokens.entries(prompt)]
        size = PART_NUMBERS // _numbers_a_token(prompt) if self._in_parts else len(entries)
        return _lists(entries[start : start + size] for start in range(0, len(entries), size))

    def _snapshot(self, snapshot: Snapshot) -> dict[str, Any]:
        slots = [
            {
                "token_id": id_,
                "token": None if id_ is None else self._tokens.spell(id_),
                "open": is_open,
            }
            for id_, is_open in zip(snapshot.token_ids, snapshot.open, strict=True)
        ]
        head = {"offset": snapshot.offset, "step": snapshot.step, "finished": snapshot.finished}
        return head | {"slots": slots}


def _numbers_a_token(sample: SampleOutput) -> int:
    return 1 + (len(sample.logprobs[0].alternatives) if sample.logprobs else 0)


def _lists(lists: Iterable[Sequence[bytes]]) -> Any:
    """JSON lists. Each is copied once, by a join of bytes, which lets go of the GIL."""
    separated = ([part for entry in entries for part in (b", ", entry)] for entries in lists)
    return np.array([b"".join([b"[", *parts[1:], b"]"]) for parts in separated], object)


def _text(sample: SampleOutput) -> bytes:
    return (sample.text if sample.embedding is None else json.dumps(sample.embedding)).encode()


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _strings(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], object)
