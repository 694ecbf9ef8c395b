"""Requests and results as the model's tensors."""

import json
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.keys import KEY_PARAMETER
from dllm_client.protocol.requests import Inputs
from dllm_client.protocol.results import (
    Canvas,
    Completion,
    Sample,
    Slot,
    Stats,
    TokenChoice,
    TokenLogprob,
)
from dllm_client.protocol.tracing import TRACE_HEADER

Body = dict[str, Any]  # as for /generate: each tensor is a text, a boolean or a list
Outputs = dict[str, list[Any]]

READY_TIMEOUT_S = 5
REQUEST_ID = "id"
JSON_INPUTS = ("messages", "tools", "embedding_request", "tokenize_request", "sampling_parameters")
STATS_FIELDS = {field.name for field in fields(Stats)}
ALWAYS_RETURNED = ("token_ids", "finish_reason", "num_input_tokens", "num_output_tokens", "stats")


def write_body(inputs: Inputs) -> Body:
    parameters = inputs["sampling_parameters"]
    is_listed = parameters.get("logprob_token_ids") or parameters.get("labels")
    # Each only when needed, since a repository from an earlier release lacks some of them.
    wanted = dict.fromkeys(ALWAYS_RETURNED, True) | {
        "tool_calls": "tools" in inputs,
        "reasoning": parameters.get("separate_reasoning") not in (None, False, "auto"),
        "prompt_logprobs": parameters.get("prompt_logprobs") is not None,
        "logprobs": is_listed or parameters.get("logprobs") is not None,
    }
    names = wanted if inputs.get("stream") else ALWAYS_RETURNED  # only a generation streams
    body: Body = {f"return_{name}": True for name in names if wanted[name]}
    try:
        return body | {k: json.dumps(v) if k in JSON_INPUTS else v for k, v in inputs.items()}
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request can't be written as JSON: {error}") from None


def as_arrays(body: Body) -> dict[str, Any]:
    tensors = (name for name in body if name not in (REQUEST_ID, KEY_PARAMETER, TRACE_HEADER))
    return {name: _array(name, body[name]) for name in tensors}


def headers_of(body: Body) -> dict[str, str]:
    return {TRACE_HEADER: body[TRACE_HEADER]} if TRACE_HEADER in body else {}


def as_values(array: Any) -> list[Any]:
    return [value.decode() for value in array] if array.dtype == object else array.tolist()


def json_bytes(outputs: Outputs) -> int:
    """How much `read_chunk` has to parse, leaving out what is always small."""
    return sum(map(len, [*outputs.get("logprobs", ()), *outputs.get("prompt_logprobs", ())]))


def read_chunk(outputs: Outputs) -> Completion:
    texts, tokens = outputs["text_output"], iter(outputs.get("token_ids", ()))
    samples = [
        Sample(
            text=text,
            token_ids=list(islice(tokens, count)),
            finish_reason=None if reason == "None" else reason,
            logprobs=_logprobs(logprobs),
            reasoning=reasoning,
            tool_calls=json.loads(calls),
            stop_string=stop_string or None,
        )
        for text, count, reason, logprobs, reasoning, calls, stop_string in zip(
            texts,
            outputs["num_output_tokens"],
            outputs["finish_reason"],
            outputs.get("logprobs") or ["[]"] * len(texts),
            outputs.get("reasoning") or [""] * len(texts),
            outputs.get("tool_calls") or ["[]"] * len(texts),
            outputs.get("stop_string") or [""] * len(texts),
            strict=True,
        )
    ]
    stats = None
    if outputs.get("stats"):
        figures = json.loads(outputs["stats"][0])  # another release may send more, or fewer
        stats = Stats(**{name: figures[name] for name in figures.keys() & STATS_FIELDS})
    canvas = _canvas(json.loads(outputs["canvas"][0])) if outputs.get("canvas") else None
    scores = [entry for part in outputs.get("prompt_logprobs", ()) for entry in _logprobs(part)]
    return Completion(samples, outputs["num_input_tokens"][0], stats, canvas, scores)


def _array(name: str, value: str | bool | list[int] | list[str]) -> Any:
    if isinstance(value, str):
        return np.array([value.encode()], object)
    if isinstance(value, bool):
        return np.array([value])
    if name == "image":
        return np.array([str(item).encode() for item in value], object)
    return np.array(value, np.int32)


def _canvas(snapshot: dict[str, Any]) -> Canvas:
    slots = [Slot(slot["token_id"], slot["token"], slot["open"]) for slot in snapshot["slots"]]
    return Canvas(snapshot["offset"], snapshot["step"], snapshot["finished"], slots)


def _logprobs(text: str) -> list[Any]:
    """The hook also lets other threads run, which `json.loads` alone never does."""
    return list(json.loads(text, object_hook=_token))


def _token(entry: dict[str, Any]) -> TokenChoice:
    own, spelling = (entry["token_id"], entry["token"], entry["logprob"]), entry["bytes"]
    if "alternatives" not in entry:
        return TokenChoice(*own, bytes=spelling)
    return TokenLogprob(
        *own,
        entry["step"],
        entry["alternatives"],
        bytes=spelling,
        text_offset=entry["text_offset"],
        block=entry.get("block"),
        entropy=entry.get("entropy"),
    )
