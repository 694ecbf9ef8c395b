"""The scheduler's outputs as the arrays of output tensors."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic_core import to_json

from dllm_backend.outputs.results import ResultWriter, text_of
from dllm_backend.request import Output, SampleOutput
from dllm_backend.thread_pool import stop_if_cancelled
from dllm_backend.wire.inputs import RequestedOutputs

Arrays = Mapping[str, Any]

HEAVY_NUMBERS = 4096  # writing these takes a few milliseconds
PART_NUMBERS = 1 << 15  # about 4 MB


def is_heavy(output: Output) -> bool:
    samples = [*output.samples, *filter(None, [output.scored_prompt])]
    numbers = 0
    for sample in samples:
        numbers += len(sample.logprobs) * _numbers_per_token(sample) + len(sample.embedding or ())
    return numbers > HEAVY_NUMBERS


def as_responses(arrays: Arrays) -> list[Arrays]:
    """If a prompt's scores are in parts, all but the last go ahead, each on its own."""
    if len(parts := arrays.get("prompt_logprobs", ())) < 2:
        return [arrays]
    *ahead, last = ({"prompt_logprobs": part} for part in parts[:, None])
    return [*ahead, {**arrays, **last}]


class Renderer:
    """Renders the responses of one request, in their order."""

    def __init__(
        self, requested: RequestedOutputs, results: ResultWriter, *, in_parts: bool = False
    ) -> None:
        self._requested, self._results, self._in_parts = requested, results, in_parts

    def __call__(self, output: Output) -> Arrays:
        samples, wanted = output.samples, self._requested.outputs
        echo = self._requested.echo
        arrays = {"text_output": np.array([echo + text_of(s).encode() for s in samples], object)}
        self._requested = RequestedOutputs(wanted - {"prompt_logprobs"})  # the prompt's go once
        if "prompt_logprobs" in wanted:
            arrays["prompt_logprobs"] = self._scores(output.scored_prompt or SampleOutput())
        if "reasoning" in wanted or any(sample.reasoning for sample in samples):
            arrays["reasoning"] = _strings(sample.reasoning for sample in samples)
        if "tool_calls" in wanted:
            arrays["tool_calls"] = _strings(json.dumps(sample.tool_calls) for sample in samples)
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
            arrays["logprobs"] = _lists(map(self._entries, samples))
        if "cumulative_logprob" in wanted:
            totals = [sample.cumulative_logprob for sample in samples]
            arrays["cumulative_logprob"] = np.array(totals, np.float32)
        if output.canvas:
            arrays["canvas"] = np.array([to_json(self._results.canvas(output.canvas))], object)
        if "stats" in wanted and output.stats:
            arrays["stats"] = np.array([to_json(output.stats)], object)
        return arrays

    def _entries(self, sample: SampleOutput) -> list[bytes]:
        """Written one by one, since each call holds the GIL."""
        entries = []
        entry: dict[str, Any]
        for entry in self._results.logprobs(sample, dict, dict):
            stop_if_cancelled()
            entries.append(to_json(entry))
        return entries

    def _scores(self, prompt: SampleOutput) -> Any:
        entries = [b"null", *self._entries(prompt)]
        size = PART_NUMBERS // _numbers_per_token(prompt) if self._in_parts else len(entries)
        return _lists(entries[start : start + size] for start in range(0, len(entries), size))


def _numbers_per_token(sample: SampleOutput) -> int:
    return 1 + (len(sample.logprobs[0].alternatives) if sample.logprobs else 0)


def _lists(lists: Iterable[Sequence[bytes]]) -> Any:
    """JSON lists. Each is copied once, by a join of bytes, which lets go of the GIL."""
    separated = ([part for entry in entries for part in (b",", entry)] for entries in lists)
    return np.array([b"".join([b"[", *parts[1:], b"]"]) for parts in separated], object)


def _strings(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], object)
