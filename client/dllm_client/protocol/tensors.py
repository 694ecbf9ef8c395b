"""The model's tensors as plain values, on the way in and on the way out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import numpy as np

from dllm_client.protocol.errors import InvalidRequest
from dllm_client.protocol.images import as_base64, with_images
from dllm_client.protocol.keys import KEY_PARAMETER
from dllm_client.protocol.results import (
    Canvas,
    Completion,
    Sample,
    Slot,
    Stats,
    TokenChoice,
    TokenLogprob,
)

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
Inputs = dict[str, str | bool | list[int] | list[str]]
Outputs = dict[str, list[Any]]

READY_TIMEOUT_S = 5
REQUEST_ID = "id"  # among the inputs, as in a body for /generate; it is no tensor
# Sampling parameters of a batch. One asks which model this is, and the other insists on that one.
IDENTIFY, EXPECTED_FINGERPRINT = "identify_model", "expected_model_fingerprint"
ALWAYS_RETURNED = ("token_ids", "finish_reason", "num_input_tokens", "num_output_tokens", "stats")


def generation_inputs(
    prompt: Prompt, parameters: Mapping[str, Any], canvas: bool = False
) -> Inputs:
    # Always a stream: over HTTP, the server notices a client that left only when it writes.
    inputs = _prompted_inputs(prompt, parameters) | {"stream": True}
    # Only when needed, since a repository from an earlier release lacks these tensors.
    if "tools" in inputs:
        inputs["return_tool_calls"] = True
    if parameters.get("separate_reasoning"):
        inputs["return_reasoning"] = True
    if parameters.get("prompt_logprobs") is not None:
        inputs["return_prompt_logprobs"] = True
    listed = parameters.get("logprob_token_ids") or parameters.get("labels")
    if listed or parameters.get("logprobs") is not None:
        inputs["return_logprobs"] = True
    if canvas:
        inputs["return_canvas"] = True
    return inputs


def own_inputs(prompt: Any, parameters: Mapping[str, Any], canvas: bool = False) -> Inputs:
    """For a caller on this machine, whose `images` may name files. The gateway's callers can't."""
    images = as_base64((others := dict(parameters)).pop("images", None) or [])
    inputs = generation_inputs(prompt, others, canvas)
    if images and "messages" in inputs:
        return inputs | _prompt_input(with_images(prompt, images))
    return inputs | {"image": images} if images else inputs


def embedding_inputs(items: object, parameters: Mapping[str, Any]) -> Inputs:
    return _common_inputs(parameters) | {"embedding_request": _to_json({"input": items})}


def lookup_inputs(
    request: Mapping[str, Any], messages: Prompt | None, parameters: Mapping[str, Any]
) -> Inputs:
    inputs = (
        _common_inputs(parameters) if messages is None else _prompted_inputs(messages, parameters)
    )
    return inputs | {"tokenize_request": _to_json(request)}


def identify_inputs() -> Inputs:
    """It needs no tensor that a repository from an earlier release lacks."""
    return _common_inputs({IDENTIFY: True})


def as_arrays(inputs: Inputs) -> dict[str, Any]:
    tensors = (name for name in inputs if name not in (REQUEST_ID, KEY_PARAMETER))
    return {name: _array(name, inputs[name]) for name in tensors}


def as_values(array: Any) -> list[Any]:
    return [value.decode() for value in array] if array.dtype == object else array.tolist()


def json_bytes(outputs: Outputs) -> int:
    """How much `read_chunk` has to parse, leaving out what is always small."""
    return sum(map(len, [*outputs.get("logprobs", ()), *outputs.get("prompt_logprobs", ())]))


def read_chunk(outputs: Outputs) -> Completion:
    texts, tokens = outputs["text_output"], iter(outputs.get("token_ids", ()))
    samples = [
        Sample(
            text,
            list(islice(tokens, count)),
            None if reason == "None" else reason,
            _logprobs(logprobs),
            reasoning,
            json.loads(calls),
            stop_string or None,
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
        figures = json.loads(outputs["stats"][0])
        stats = Stats(**{f.name: figures[f.name] for f in fields(Stats) if f.name in figures})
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


def _common_inputs(parameters: Mapping[str, Any]) -> Inputs:
    inputs: Inputs = {f"return_{name}": True for name in ALWAYS_RETURNED}
    if (request_id := (others := dict(parameters)).pop("request_id", None)) is not None:
        inputs[REQUEST_ID] = str(request_id).encode(errors="backslashreplace").decode()
    return inputs | {"sampling_parameters": _to_json(others)}


def _prompted_inputs(prompt: Prompt, parameters: Mapping[str, Any]) -> Inputs:
    """`tools` is given like a parameter, but travels as a tensor."""
    tools = (others := dict(parameters)).pop("tools", None)
    inputs = _common_inputs(others) | _prompt_input(prompt)
    return inputs | {"tools": _to_json(tools)} if tools else inputs


def _prompt_input(prompt: Prompt) -> Inputs:
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"character {error.start} of the prompt is a lone surrogate"
            ) from None
        return {"text_input": prompt}
    items: list[Any] = list(prompt) if isinstance(prompt, Sequence) else []
    if items and all(isinstance(item, Mapping) for item in items):
        return {"messages": _to_json([dict(item) for item in items])}
    if items and all(type(item) is int and 0 <= item < 2**31 for item in items):
        return {"input_ids": items}
    raise InvalidRequest("a prompt is a text, a list of chat messages or a list of token ids")


def _to_json(value: object) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request can't be written as JSON: {error}") from None


def _logprobs(text: str) -> list[Any]:
    """The hook also lets other threads run, which `json.loads` alone never does."""
    return list(json.loads(text, object_hook=_token))


def _token(entry: dict[str, Any]) -> TokenChoice:
    own, spelling = (entry["token_id"], entry["token"], entry["logprob"]), entry.get("bytes")
    if "alternatives" not in entry:
        return TokenChoice(*own, bytes=spelling)
    step, others, offset = entry["step"], entry["alternatives"], entry.get("text_offset")
    return TokenLogprob(*own, step, others, bytes=spelling, text_offset=offset)
