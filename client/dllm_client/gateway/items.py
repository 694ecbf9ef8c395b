"""The input of OpenAI's Responses and Decisions, a list of items, as chat messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dllm_client.gateway.bodies import Echoed, Json, Many
from dllm_client.gateway.documents import file_text
from dllm_client.gateway.toolbox import Tool, full_name
from dllm_client.gateway.tools import custom_arguments
from dllm_client.protocol.errors import InvalidRequest


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class RefusalPart(Echoed):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.refusal}


class FilePart(Echoed):
    type: Literal["input_file"]
    file_data: str | None = None
    filename: str | None = None

    def as_part(self) -> Json:
        return {"type": "text", "text": file_text(self.file_data, self.filename, "an input_file")}


class ImagePart(Echoed):
    type: Literal["input_image"]
    image_url: str | None = None

    def as_part(self) -> Json:
        if not self.image_url:
            raise InvalidRequest("an input_image has no image_url: send the file as a data: URL")
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Text = str | Many[TextPart]
AnyPart = Annotated[TextPart | RefusalPart | FilePart | ImagePart, Field(discriminator="type")]
Content = str | Many[AnyPart]


class Message(Echoed):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Reasoning(Echoed):
    type: Literal["reasoning"]
    content: Many[TextPart] = []
    summary: Many[TextPart] = []  # all that some providers give of a thought


class Call(Echoed):
    call_id: str
    name: str
    namespace: str | None = None

    def with_arguments(self, arguments: str) -> Json:
        function = {"name": full_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str = ""


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str


class CallOutput(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None  # which finds its call, if it has no id
    namespace: str | None = None
    output: Content

    def as_message(self) -> Json:
        message = {"role": "tool", "tool_call_id": self.call_id, "content": as_content(self.output)}
        is_named = self.name and not self.call_id
        return message | ({"name": full_name(self.namespace, str(self.name))} if is_named else {})


class AdditionalTools(Echoed):
    type: Literal["additional_tools"]
    tools: Many[Tool]


class Reference(Echoed):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


def _listed(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput | AdditionalTools | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
Input = Annotated[Many[Item], Field(min_length=1), BeforeValidator(_listed)]


def as_content(content: Text | Content) -> str | list[Json]:
    return content if isinstance(content, str) else [part.as_part() for part in content]


def text_of(content: Text | Content) -> str:
    if isinstance(parts := as_content(content), str):
        return parts
    if not all("text" in part for part in parts):
        raise InvalidRequest("an image can't stand in a message of the assistant's")
    return "".join(part["text"] for part in parts)


def as_messages(items: list[Item]) -> list[Json]:
    """The assistant's items in a row are one message."""
    messages: list[Json] = []

    def assistants() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case Message(role="assistant"):
                assistants()["content"] += text_of(item.content)
            case Message():
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": as_content(item.content)})
            case Reasoning():
                thought = assistants().get("reasoning", "") + text_of(item.content or item.summary)
                assistants()["reasoning"] = thought
            case FunctionCall():
                assistants().setdefault("tool_calls", []).append(
                    item.with_arguments(item.arguments)
                )
            case CustomCall():
                call = item.with_arguments(custom_arguments(item.input))
                assistants().setdefault("tool_calls", []).append(call)
            case CallOutput():
                messages.append(item.as_message())
            case Reference():
                raise InvalidRequest("item_reference is not supported here; send the item itself")
    return messages


def usage(read: int, cached: int, written: int, thought: int = 0) -> Json:
    return {
        "input_tokens": read,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": thought},
        "total_tokens": read + written,
    }
