"""A request as plain values. The clients send it as tensors, and `LLM` builds it as it is."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from dllm_client.protocol.errors import InvalidRequest

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
OwnPrompt = Prompt | Mapping[str, Any]  # or a line of a batch file, with its own parameters
PROMPT_KEYS = {"prompt": str, "text_input": str, "messages": list, "input_ids": list}

# Sampling parameters of a batch. One asks which model this is, and the other insists on that one.
IDENTIFY, EXPECTED_FINGERPRINT = "identify_model", "expected_model_fingerprint"
EXPECTED_ADAPTER = "expected_lora_fingerprint"  # and on that content of its `lora_name`
# Three more that ask for no answer of the model's.
LIST_ADAPTERS, DESCRIBE, ADMIN = "list_adapters", "describe_model", "admin"
# In place of a prompt, for a decision model: one question, which it puts in its own words.
DECISION = "decision"


class Inputs(TypedDict, total=False):
    """By the names of the model's input tensors, with their JSON parsed."""

    text_input: str
    messages: list[Any]
    input_ids: list[int]
    embedding_request: Mapping[str, Any]
    tokenize_request: Mapping[str, Any]
    tools: list[Any]
    image: list[str]  # in base64
    sampling_parameters: dict[str, Any]
    stream: bool
    return_canvas: bool
    return_stop_string: bool
    # These are no tensors. They stand beside them, as in a body for /generate.
    id: str
    api_key: str
    traceparent: str  # it travels as a header


def generation_inputs(
    prompt: Prompt, parameters: Mapping[str, Any], canvas: bool = False
) -> Inputs:
    inputs = _prompted_inputs(prompt, parameters)
    inputs["stream"] = True  # over HTTP, the server notices a client that left only when it writes
    if canvas:
        inputs["return_canvas"] = True
    return inputs


def own_inputs(prompt: Any, parameters: Mapping[str, Any], canvas: bool = False) -> Inputs:
    """For a caller on this machine, whose `images` may name files. The gateway's callers can't."""
    if isinstance(prompt, Mapping):
        prompt, parameters = _read_line(prompt, parameters)
    if not isinstance(prompt, list) or not all(type(item) in (int, dict) for item in prompt):
        prompt = as_python(prompt, 1)
    others = as_python(dict(parameters))
    images = _as_base64(others.pop("images", None) or [])
    inputs = generation_inputs(prompt, others, canvas)
    if images and "messages" in inputs:
        inputs["messages"] = _with_images(inputs["messages"], images)
    elif images:
        inputs["image"] = images
    return inputs


def own_embedding_inputs(items: object, parameters: Mapping[str, Any]) -> Inputs:
    return embedding_inputs(as_python(items), as_python(dict(parameters)))


def as_python(value: Any, depth: int = 2) -> Any:
    """With numpy's and torch's values as lists and numbers, down to this depth."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if depth and isinstance(value, list | tuple):
        return [as_python(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {as_python(key, 0): as_python(item, depth - 1) for key, item in value.items()}
    return value


def _read_line(line: Mapping[str, Any], common: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Its prompt, and the parameters with its own on top."""
    if len(given := [key for key in PROMPT_KEYS if key in line]) != 1:
        raise InvalidRequest(
            f"a prompt that is a dict needs exactly one of {', '.join(PROMPT_KEYS)}"
        )
    own = {"request_id" if key in ("id", "custom_id") else key: line[key] for key in line}
    prompt, listed = own.pop(given[0]), own.pop("sampling_parameters", None) or {}
    if not isinstance(listed, Mapping):
        raise InvalidRequest("sampling_parameters must be a dict")
    if given != ["prompt"] and isinstance(prompt, str) != (given == ["text_input"]):
        raise InvalidRequest(
            f"{given[0]} must be a {'list' if isinstance(prompt, str) else 'text'}"
        )
    if given == ["prompt"] and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    return prompt, {**common, **own, **listed}


def embedding_inputs(items: object, parameters: Mapping[str, Any]) -> Inputs:
    return _common_inputs(parameters) | {"embedding_request": {"input": items}}


def lookup_inputs(
    request: Mapping[str, Any], messages: Prompt | None, parameters: Mapping[str, Any]
) -> Inputs:
    inputs = (
        _common_inputs(parameters) if messages is None else _prompted_inputs(messages, parameters)
    )
    inputs["tokenize_request"] = request
    return inputs


def identify_inputs() -> Inputs:
    """It needs no tensor that a repository from an earlier release lacks."""
    return _common_inputs({IDENTIFY: True})


def is_lookup(inputs: Mapping[str, Any]) -> bool:
    """Whether it only asks about the model or its tokenizer, and so needs no pass."""
    asked = inputs.get("sampling_parameters") or {}
    return (
        bool(asked.get(IDENTIFY) or asked.get(LIST_ADAPTERS) or asked.get(DESCRIBE))
        or inputs.get("tokenize_request") is not None
    )


def _common_inputs(parameters: Mapping[str, Any]) -> Inputs:
    others = dict(parameters)
    inputs = Inputs(sampling_parameters=others)
    if (request_id := others.pop("request_id", None)) is not None:
        inputs["id"] = str(request_id).encode(errors="backslashreplace").decode()
    return inputs


def _prompted_inputs(prompt: Prompt, parameters: Mapping[str, Any]) -> Inputs:
    """`tools` is given like a parameter, but travels as a tensor."""
    inputs = _common_inputs(parameters) | _prompt_input(prompt)
    if tools := inputs["sampling_parameters"].pop("tools", None):
        inputs["tools"] = tools
    return inputs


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
        return {"messages": [dict(item) for item in items]}
    if items and all(type(item) is int and 0 <= item < 2**31 for item in items):
        return {"input_ids": items}
    raise InvalidRequest("a prompt is a text, a list of chat messages or a list of token ids")


def _as_base64(images: object) -> list[str]:
    """Each is a file's bytes, or its path."""
    if not isinstance(images, list | tuple):
        raise InvalidRequest("images must be a list of paths, or of files' bytes")
    return [base64.b64encode(_read(image)).decode() for image in images]


def _with_images(
    messages: Sequence[Mapping[str, Any]], images: list[str]
) -> list[Mapping[str, Any]]:
    """They go before the text of the user's last message."""
    users = [index for index, message in enumerate(messages) if message.get("role") == "user"]
    if not users:
        raise InvalidRequest("images need a message of the user's")
    joined, content = list(messages), messages[users[-1]].get("content")
    urls = [f"data:;base64,{image}" for image in images]
    parts: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
    joined[users[-1]] = {**messages[users[-1]], "content": parts}
    return joined


def _read(image: object) -> bytes:
    if isinstance(image, bytes):
        return image
    if not isinstance(image, str | os.PathLike):
        raise InvalidRequest(f"an image is a {type(image).__name__}: it must be a path or bytes")
    try:
        return Path(image).expanduser().read_bytes()
    except OSError as error:
        raise InvalidRequest(
            f"can't read the image {str(image)!r:.200}: {error.strerror}"
        ) from None
