"""A Triton request's tensors and parameters as plain values."""

import json
import os
from dataclasses import dataclass
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.images.parts import take_images
from dllm_backend.text.parameters import GRAMMAR_FIELDS
from dllm_backend.validation import brief, parse_json

MAX_INPUT_BYTES = 4 << 20
MAX_BYTES_WITH_IMAGES = 60 << 20  # just under what Triton takes over HTTP
JSON_INPUTS = ("messages", "tools", "embedding_request", "tokenize_request", "sampling_parameters")
SWITCH_PREFIX = "return_"
COSTLY_BYTES = 16 << 10
# A request with ABORT_KEY cancels those whose CALL_KEY has the same value.
CALL_KEY, ABORT_KEY = "call_key", "abort_call_key"
# Set by dllm_sync. Both models are children of one tritonserver, so they agree on a name that
# callers don't know.
CALLERS_PARAMETERS = f"forwarded_within_{os.getppid()}"


@dataclass(frozen=True, slots=True)
class Wishes:
    """What a request wants in its responses."""

    outputs: frozenset[str] = frozenset()  # besides text_output
    echo: str = ""


def read_parameters(request: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(request.parameters() or "{}"))
    except ValueError as error:
        raise InvalidRequest(f"the request's parameters can't be read: {error}") from None


def is_forwarded(parameters: dict[str, Any]) -> bool:
    """With any other value, the name is refused as unknown."""
    return str(parameters.get(CALLERS_PARAMETERS)).startswith("{")


def read_request(request: Any, parameters: dict[str, Any]) -> tuple[dict[str, Any], Wishes]:
    """Returns the request builder's fields. Raises ValueError."""
    fields = {tensor.name(): _value(tensor) for tensor in request.inputs()}
    switches = {name: fields.pop(name) for name in list(fields) if name.startswith(SWITCH_PREFIX)}
    outputs = frozenset(name.removeprefix(SWITCH_PREFIX) for name, on in switches.items() if on)
    exclude_input = fields.pop("exclude_input_in_output", fields.get("stream", False))

    fields["return_canvas"] = "canvas" in outputs
    if is_forwarded(parameters):
        fields["stream"] = False
        parameters = parse_json(parameters[CALLERS_PARAMETERS], "parameters")

    given = fields.get("sampling_parameters")
    if not isinstance(given := {} if given is None else given, dict):
        raise ValueError(f"sampling_parameters is {brief(given)}: it must be a JSON object")
    parameters = {name: value for name, value in parameters.items() if name != CALL_KEY} | given
    if "id" not in given:
        parameters.pop("id", None)  # the generate endpoint's own field, which Triton 2.51 passes on
    wants_logprobs = outputs & {"logprobs", "cumulative_logprob"}
    if wants_logprobs and "embedding_request" not in fields and not parameters.get("logprobs"):
        parameters["logprobs"] = 0
    if "prompt_logprobs" in outputs and parameters.get("prompt_logprobs") is None:
        parameters["prompt_logprobs"] = 0
    fields["sampling_parameters"] = parameters
    return fields, Wishes(outputs, "" if exclude_input else fields.get("text_input", ""))


def is_costly(request: Any, fields: dict[str, Any]) -> bool:
    """Whether building it may take more than a few milliseconds."""
    parameters = fields["sampling_parameters"]
    if fields.get("tools") or any(parameters.get(name) is not None for name in GRAMMAR_FIELDS):
        return True
    if fields.get("image") or take_images(fields.get("messages"))[1]:
        return True  # even a small file may hold many pixels
    arrays = [tensor.as_numpy() for tensor in request.inputs()]
    return (
        sum(sum(map(len, a.flat)) if a.dtype == object else a.size for a in arrays) > COSTLY_BYTES
    )


def _value(tensor: Any) -> Any:
    name, array = tensor.name(), tensor.as_numpy()
    if name == "input_ids":
        _check_size(name, array.nbytes)
        return array.ravel().tolist()
    if name == "image":
        _check_size(name, sum(map(len, array.flat)), MAX_BYTES_WITH_IMAGES)
        return [item.decode(errors="replace") for item in array.flat]
    if array.size != 1:
        raise ValueError(f"{name} has {array.size} elements: it must have one")
    value = array.item()
    if not isinstance(value, bytes):
        return value
    has_images = name == "messages" and b";base64," in value[:MAX_INPUT_BYTES]
    _check_size(name, len(value), MAX_BYTES_WITH_IMAGES if has_images else MAX_INPUT_BYTES)
    try:
        text = value.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not valid UTF-8, at byte {error.start}") from None
    if name == "sampling_parameters" and not text:
        return None
    parsed = parse_json(text, name) if name in JSON_INPUTS else text
    if has_images:
        in_images = sum(len(url) for _, url in take_images(parsed)[1])
        _check_size("the text of messages", len(value) - in_images)
    return parsed


def _check_size(name: str, size: int, most: int = MAX_INPUT_BYTES) -> None:
    if size > most:
        raise ValueError(f"{name} has {size} bytes: at most {most} are allowed")
