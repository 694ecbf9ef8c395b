"""The input of OpenAI's Responses and Decisions, a list of items, as chat messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dllm_client.gateway.bodies import Echoed, Json, Many
from dllm_client.protocol.errors import InvalidRequest


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class ImagePart(Echoed):
    type: Literal["input_image"]
    image_url: str


Text = str | Many[TextPart]
Content = str | Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class Message(Echoed):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Reasoning(Echoed):
    type: Literal["reasoning"]
    content: Many[TextPart] = []
    summary: Many[TextPart] = []  # all that some providers give of a thought


class FunctionCall(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


def _listed(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
Input = Annotated[Many[Item], Field(min_length=1), BeforeValidator(_listed)]


def as_content(content: Content) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url}}
        for part in content
    ]


def text_of(content: Text | Content) -> str:
    if isinstance(content, str):
        return content
    if not all(isinstance(part, TextPart) for part in content):
        raise InvalidRequest("an image can't stand in a message of the assistant's")
    return "".join(part.text for part in content if isinstance(part, TextPart))


def as_messages(items: list[Item]) -> list[Json]:
    """The assistant's items in a row are one message."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, FunctionCallOutput):
            content = as_content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
            continue
        if isinstance(item, Message) and item.role != "assistant":
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": as_content(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        if isinstance(item, FunctionCall):
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        elif isinstance(item, Reasoning):
            turn["reasoning"] = turn.get("reasoning", "") + text_of(item.content or item.summary)
        else:
            turn["content"] += text_of(item.content)
    return messages


def usage(read: int, cached: int, written: int, thought: int = 0) -> Json:
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
