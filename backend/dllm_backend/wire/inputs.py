"""A request's tensors and parameters as plain values."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dllm_backend.errors import InvalidRequest, as_refusal
from dllm_backend.images.parts import take_images
from dllm_backend.inputs.parameters import GRAMMAR_FIELDS
from dllm_backend.validation import brief, parse_json
from dllm_client.protocol import limits
from dllm_client.protocol.keys import digest
from dllm_client.protocol.tensors import JSON_INPUTS

Tensors = dict[str, Any]  # each as bytes, an array of ids, a list of files or a boolean

SWITCH_PREFIX = "return_"
IN_PARTS = "prompt_logprobs_in_parts"  # a caller that can take them in several responses
ID_HEADER = "x-request-id"  # a parameter, where Triton is told to forward that header
# Set by dllm_sync: its caller's parameters as JSON, and the proof that it is dllm_sync.
CALLERS_PARAMETERS, FORWARDERS_SECRET = "forwarded_parameters", "forwarded_by"


@dataclass(frozen=True, slots=True)
class RequestedOutputs:
    """What a request wants in its responses."""

    outputs: frozenset[str] = frozenset()  # besides text_output
    echo: bytes = b""
    can_have_reasoning: bool = True  # a repository from the first release lacks that output


def read_parameters(request: Any) -> dict[str, Any]:
    try:
        text = request.parameters() or "{}"
        _check_size("their JSON", len(text))
        return dict(json.loads(text))
    except ValueError as error:
        raise InvalidRequest(f"the request's parameters can't be read: {error}") from None


def take_header(parameters: dict[str, Any], header: str) -> list[Any]:
    """Triton forwards a header as a parameter, in the caller's own case."""
    return [parameters.pop(name) for name in list(parameters) if name.lower() == header]


def take_request_id(request: Any, parameters: dict[str, Any]) -> str:
    """The caller's name for the request, or "". What carries it is taken out of `parameters`."""
    headers = take_header(parameters, ID_HEADER)
    # The generate endpoint's own field, which Triton 2.51 passes on as a parameter.
    field = parameters.pop("id", None)
    return str(next(filter(None, [*headers, field]), None) or request.request_id())


def take_forwarded(parameters: dict[str, Any], secret: str) -> dict[str, Any] | None:
    """The parameters of dllm_sync's caller. Without the secret, both names are refused."""
    if digest(str(parameters.get(FORWARDERS_SECRET))) != digest(secret):
        return None
    return dict(json.loads(parameters[CALLERS_PARAMETERS]))


def read_tensors(arrays: Mapping[str, Any]) -> Tensors:
    """Only measures them. Raises InvalidRequest, as do the functions below."""
    return {name: _measured(name, array) for name, array in arrays.items()}


def size_of(value: object) -> int:
    """Of one of the tensors."""
    if isinstance(value, list):
        return len(value) + sum(map(len, value))
    return len(value) if isinstance(value, bytes | np.ndarray) else 1


def read_requested_outputs(tensors: Tensors, deliverable: Container[str]) -> RequestedOutputs:
    """Triton drops any output that is not `deliverable`."""
    asked = [name for name, value in tensors.items() if name.startswith(SWITCH_PREFIX) and value]
    exclude_input = tensors.get("exclude_input_in_output", tensors.get("stream", False))
    echo = b"" if exclude_input else tensors.get("text_input", b"")
    outputs = frozenset(name.removeprefix(SWITCH_PREFIX) for name in asked)
    return RequestedOutputs(outputs, echo, "reasoning" in deliverable)


def parse_tensors(
    tensors: Tensors, parameters: dict[str, Any], requested: RequestedOutputs
) -> dict[str, Any]:
    """The request builder's fields."""
    outputs = requested.outputs
    fields = {
        name: _parsed(name, value)
        for name, value in tensors.items()
        if not name.startswith(SWITCH_PREFIX) and name != "exclude_input_in_output"
    }
    fields["return_canvas"] = "canvas" in outputs

    given = fields.get("sampling_parameters")
    if not isinstance(given := {} if given is None else given, dict):
        raise InvalidRequest(f"sampling_parameters is {brief(given)}: it must be a JSON object")
    parameters = parameters | given
    wants_logprobs = outputs & {"logprobs", "cumulative_logprob"}
    if wants_logprobs and "embedding_request" not in fields and not parameters.get("logprobs"):
        parameters["logprobs"] = 0
    if "prompt_logprobs" in outputs and parameters.get("prompt_logprobs") is None:
        parameters["prompt_logprobs"] = 0
    is_unasked = parameters.get("separate_reasoning") in (None, "auto")
    if "messages" in fields and is_unasked and not requested.can_have_reasoning:
        parameters["separate_reasoning"] = False
    fields["sampling_parameters"] = parameters
    return fields


def is_costly(fields: dict[str, Any]) -> bool:
    """Whether building a request may take more than a few milliseconds, small as it is."""
    parameters = fields["sampling_parameters"]
    names = (*GRAMMAR_FIELDS, "input_processor")
    if any(parameters.get(name) is not None for name in names):
        return True
    # Even a small file may hold many pixels.
    has_images = fields.get("image") or take_images(fields.get("messages"))[1]
    return bool(fields.get("tools") or has_images)


def may_hold_images(tensors: Tensors) -> bool:
    """Told without parsing them."""
    return bool(tensors.get("image")) or b'"image_url"' in tensors.get("messages", b"")


def _measured(name: str, array: Any) -> Any:
    if name == "input_ids":
        _check_size(name, array.nbytes)
        return array.ravel().copy()
    if name == "image":
        _check_size(name, size_of(files := array.ravel().tolist()), limits.BYTES_WITH_IMAGES)
        return files
    if array.size != 1:
        raise InvalidRequest(f"{name} has {array.size} elements: it must have one")
    if isinstance(value := array.item(), bytes):
        limit = limits.BYTES_WITH_IMAGES if _has_images(name, value) else limits.INPUT_BYTES
        _check_size(name, len(value), limit)
    return value


def _parsed(name: str, value: Any) -> Any:
    if name == "input_ids":
        return value.tolist()
    if name == "image":
        return [item.decode(errors="replace") for item in value]
    if not isinstance(value, bytes):
        return value
    if name in JSON_INPUTS:
        with as_refusal():
            limits.check_json_values(value, name)
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name} is not valid UTF-8, at byte {error.start}") from None
    if name == "sampling_parameters" and not text:
        return None
    parsed = parse_json(text, name) if name in JSON_INPUTS else text
    if _has_images(name, value):
        in_images = sum(len(url) for _, url in take_images(parsed)[1])
        _check_size("the text of messages", len(value) - in_images)
    return parsed


def _has_images(name: str, value: bytes) -> bool:
    return name == "messages" and value.find(b";base64,", 0, limits.INPUT_BYTES) >= 0


def _check_size(name: str, size: int, limit: int = limits.INPUT_BYTES) -> None:
    if size > limit:
        raise InvalidRequest(f"{name} has {size} bytes: at most {limit} are allowed")
