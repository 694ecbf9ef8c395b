"""The kinds of prompt, each checked and turned into tokens."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any, ClassVar, cast

from dllm_backend.images.parts import PLACEHOLDER_PART
from dllm_backend.text.tokenizer import Tokenizer
from dllm_backend.text.tools import NAME
from dllm_backend.validation import brief, parse_json, valid_unicode
from dllm_client import _limits as limits


class InputProcessor:
    """Turns one input into prompt tokens. A request picks one with `input_processor`."""

    name: ClassVar[str]
    reads: ClassVar[str] = "text_input"  # or messages, or input_ids

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        """Runs on any thread. A ValueError refuses the request, with its message."""
        raise NotImplementedError


class Bounded(InputProcessor):
    """Gives up on an input once that is sure to be too long."""

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        return self.tokenize_within(value, chat_template_kwargs, limits.TOKENIZED)

    def tokenize_within(self, value: Any, options: Mapping[str, Any], most: int) -> list[int]:
        raise NotImplementedError


class RawText(Bounded):
    name = "text_input"

    def tokenize_within(self, value: Any, options: Mapping[str, Any], most: int) -> list[int]:
        return text_tokens(value, self.tokenizer, self.name, most)


class Chat(Bounded):
    name = reads = "messages"

    def tokenize_within(self, value: Any, options: Mapping[str, Any], most: int) -> list[int]:
        if not isinstance(value, list) or not 1 <= len(value) <= limits.MESSAGES:
            raise ValueError(
                f"messages is {brief(value)}: it must be a list of 1 to {limits.MESSAGES} messages"
            )
        messages = [_message(message, f"messages[{i}]") for i, message in enumerate(value)]
        return self.tokenizer.encode_chat(messages, options, most)


class TokenIds(InputProcessor):
    name = reads = "input_ids"

    def tokenize(self, value: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        return cast(list[int], value)  # every processor's result is checked


def require_open_answer(messages: object) -> None:
    match messages:
        case [*_, {"role": "assistant"}]:
            return
    raise ValueError("continue_final_message needs the last message to be the assistant's")


def text_tokens(text: object, tokenizer: Tokenizer, field: str, most: int) -> list[int]:
    if not isinstance(text, str):
        raise ValueError(f"{field} is {brief(text)}: it must be a text")
    try:
        valid_unicode(text)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None
    return tokenizer.encode(text, most=most)


def checked_ids(ids: object, vocab_size: int, field: str) -> list[int]:
    if not isinstance(ids, list):
        raise ValueError(f"{field} is {brief(ids)}: it must be a list of token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise ValueError(f"{field} holds {brief(token)}: token ids are 0 to {vocab_size - 1}")
    return ids


def embedding_inputs(request: object) -> list[object]:
    """Each item is then a text or a list of token ids."""
    if not isinstance(request, dict) or "input" not in request:
        raise ValueError(f'embedding_request is {brief(request)}: it must be {{"input": ...}}')
    for key, value in request.items():
        # Triton's vLLM backend takes pooling_params, and its clients send them empty.
        if key != "input" and (key != "pooling_params" or value):
            raise ValueError(f"embedding_request has the unsupported key {brief(key)}")
    inputs = request["input"]
    if not isinstance(inputs, list) or not inputs or isinstance(inputs[0], int):
        return [inputs]
    if len(inputs) > limits.EMBEDDING_INPUTS:
        raise ValueError(
            f"embedding_request has {len(inputs)} inputs: at most {limits.EMBEDDING_INPUTS}"
        )
    return inputs


def _message(message: object, field: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"{field} is {brief(message)}: it must be an object with a role")
    content = message.get("content")
    if message["role"] == "assistant":
        message = _assistants(message, field)
    elif message.get("tool_calls"):
        raise ValueError(f"{field} has tool_calls, which only the assistant can make")
    if content is None and message["role"] in ("assistant", "tool"):
        content = ""
    if isinstance(content, list) and PLACEHOLDER_PART in content:  # the template needs the parts
        # Texts in a row are joined, or a marker could be spelled across them unseen.
        parts: list[dict[str, str]] = []
        for is_image, run in groupby(content, lambda part: part == PLACEHOLDER_PART):
            if is_image:
                parts += run
            else:
                parts.append({"type": "text", "text": "".join(_text_part(p, field) for p in run)})
        return {**message, "content": parts}
    if isinstance(content, list):
        content = "".join(_text_part(part, field) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{field}.content is {brief(content)}: it must be a text, or text parts")
    return {**message, "content": content}


def _assistants(message: dict[str, Any], field: str) -> dict[str, Any]:
    """As chat templates want it."""
    message = {key: value for key, value in message.items() if value is not None}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(calls := message.pop("tool_calls", []), list):
        raise ValueError(f"{field}.tool_calls is {brief(calls)}: it must be a list")
    if calls:
        message["tool_calls"] = [_call(c, f"{field}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def _call(call: Any, field: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **others}} if re.fullmatch(NAME, name):
            arguments = others.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = parse_json(arguments, f"{field}.function.arguments")
            if isinstance(arguments, dict):
                return {**call, "function": {"name": name, "arguments": arguments}}
    raise ValueError(
        f"{field} is {brief(call)}: it needs a function, with a name and an object of arguments"
    )


def _text_part(part: object, field: str) -> str:
    if isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    raise ValueError(
        f"{field}.content holds {brief(part)}: only text and image_url parts are supported"
    )
