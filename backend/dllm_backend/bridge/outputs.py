"""The scheduler's outputs as Triton tensors."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from dllm_backend.bridge.inputs import Wishes
from dllm_backend.request import Output, Picture, SampleOutput, TokenLogprob, ToolCall


class Renderer:
    """Renders the responses of one request."""

    def __init__(self, wishes: Wishes, bytes_of: Callable[[int], bytes]) -> None:
        self._wishes = wishes
        self._bytes_of = bytes_of

    def __call__(self, output: Output) -> list[Any]:
        samples, wanted = output.samples, self._wishes.outputs
        arrays = {"text_output": _strings(self._wishes.echo + _text(sample) for sample in samples)}
        self._wishes = Wishes(wanted - {"prompt_logprobs"})  # what is about the prompt goes once
        if "prompt_logprobs" in wanted:
            scored = output.scored_prompt or SampleOutput()
            of_prompt = map(self._entry, scored.logprobs, scored.text_offsets)
            arrays["prompt_logprobs"] = _strings([json.dumps([None, *of_prompt])])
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
            entries = (list(map(self._entry, s.logprobs, s.text_offsets)) for s in samples)
            arrays["logprobs"] = _strings(map(json.dumps, entries))
        if "cumulative_logprob" in wanted:
            totals = [sample.cumulative_logprob for sample in samples]
            arrays["cumulative_logprob"] = np.array(totals, np.float32)
        if output.canvas:
            arrays["canvas"] = _strings([json.dumps(self._picture(output.canvas))])
        if "stats" in wanted and output.stats:
            arrays["stats"] = _strings([json.dumps(asdict(output.stats))])
        return [pb_utils.Tensor(name, array) for name, array in arrays.items()]

    def _picture(self, picture: Picture) -> dict[str, Any]:
        slots = [
            {
                "token_id": id_,
                "token": None if id_ is None else self._spell(id_),
                "open": is_open,
            }
            for id_, is_open in zip(picture.token_ids, picture.open, strict=True)
        ]
        head = {"offset": picture.offset, "step": picture.step, "finished": picture.finished}
        return head | {"slots": slots}

    def _entry(self, entry: TokenLogprob, text_offset: int) -> dict[str, Any]:
        return self._token(entry.token_id, entry.logprob) | {
            "step": entry.step,
            "text_offset": text_offset,
            "alternatives": [self._token(*pair) for pair in entry.alternatives],
        }

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        return {
            "token_id": token_id,
            "token": self._spell(token_id),
            "bytes": list(self._bytes_of(token_id)),
            "logprob": logprob,
        }

    def _spell(self, token_id: int) -> str:
        return self._bytes_of(token_id).decode(errors="replace")


def _text(sample: SampleOutput) -> str:
    return sample.text if sample.embedding is None else json.dumps(sample.embedding)


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _strings(texts: Iterable[str]) -> Any:
    return np.array([text.encode() for text in texts], object)
