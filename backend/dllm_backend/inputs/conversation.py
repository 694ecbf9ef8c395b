"""Chat messages as callers send them, checked and put into the form that templates want."""

import contextlib
import re
from itertools import groupby
from typing import Any

from dllm_backend.errors import InvalidRequest
from dllm_backend.images.parts import PLACEHOLDER_PART
from dllm_backend.tools.choice import NAME
from dllm_backend.tools.results import with_results_in_order
from dllm_backend.tools.syntaxes.base import Messages
from dllm_backend.validation import brief, parse_json
from dllm_client.protocol import limits

SURROGATE = re.compile("[\ud800-\udfff]")
# Other APIs put content under these keys, where no template would look for it.
MISPLACED = {
    **dict.fromkeys(("text", "parts", "image", "images"), "put it in content"),
    **dict.fromkeys(("audio", "video", "files", "attachments"), "only text and images are"),
    "function_call": "use tool_calls",
    "tool_responses": "send messages with the role tool",
}


def read_messages(value: object) -> Messages:
    if not isinstance(value, list) or not 1 <= len(value) <= limits.MESSAGES:
        raise InvalidRequest(
            f"messages is {brief(value)}: it must be a list of 1 to {limits.MESSAGES} messages"
        )
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(value)]
    return with_results_in_order(messages)


def _message(message: object, field: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{field} is {brief(message)}: it must be an object with a role")
    for key in filter(message.get, MISPLACED):
        if message[key] != message.get("content"):
            raise InvalidRequest(f"{field}.{key} is not supported; {MISPLACED[key]}")
    if message["role"] in ("assistant", "tool"):
        message = _well_formed(message)
    content = message.get("content")
    if message["role"] == "assistant":
        message = _assistants(message, field)
        content = content or message.get("refusal", content)
    elif message.get("tool_calls"):
        raise InvalidRequest(f"{field} has tool_calls, which only the assistant can make")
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
        raise InvalidRequest(
            f"{field}.content is {brief(content)}: it must be a text, or text parts"
        )
    return {**message, "content": content}


def _assistants(message: dict[str, Any], field: str) -> dict[str, Any]:
    """As chat templates want it."""
    message = {key: value for key, value in message.items() if value is not None}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(calls := message.pop("tool_calls", []), list):
        raise InvalidRequest(f"{field}.tool_calls is {brief(calls)}: it must be a list")
    if calls:
        message["tool_calls"] = [_call(c, f"{field}.tool_calls[{i}]") for i, c in enumerate(calls)]
    return message


def _call(call: Any, field: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **others}} if re.fullmatch(NAME, name):
            arguments = _well_formed(_arguments(others.get("arguments")))
            return {**call, "function": {"name": name, "arguments": arguments}}
    raise InvalidRequest(f"{field} is {brief(call)}: it needs a function, with a name")


def _arguments(given: object) -> dict[str, Any]:
    """Templates need an object. A broken call stays in a history, so it is shown as it came."""
    value = given
    if isinstance(given, str):
        with contextlib.suppress(InvalidRequest):
            value = parse_json(given.strip() or "null", "arguments")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"invalid_arguments": given}


def _well_formed(value: Any) -> Any:
    """A model may write half of a surrogate pair, and a tool may cut its output inside one."""
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_well_formed, value))
    return SURROGATE.sub("\ufffd", value) if isinstance(value, str) else value


def _text_part(part: object, field: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise InvalidRequest(
        f"{field}.content holds {brief(part)}: only text and image_url parts are supported"
    )
