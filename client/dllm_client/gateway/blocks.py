"""The input of Anthropic's Messages, turns made of blocks, as chat messages."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dllm_client.gateway.bodies import Echoed, Json, Many


def _listed(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Text(Echoed):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[Text], BeforeValidator(_listed)]


class Source(Echoed):
    type: Literal["base64"]
    data: str


class Picture(Echoed):
    type: Literal["image"]
    source: Source


Shown = Annotated[Text | Picture, Field(discriminator="type")]


class Thinking(Echoed):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Shown], BeforeValidator(_listed)] = []
    is_error: bool = False


UsersBlock = Annotated[Text | Picture | ToolResult, Field(discriminator="type")]
AssistantsBlock = Annotated[Text | Thinking | ToolUse, Field(discriminator="type")]


class UsersTurn(Echoed):
    role: Literal["user", "system"]
    content: Annotated[Many[UsersBlock], BeforeValidator(_listed)]

    def as_messages(self) -> list[Json]:
        """Results come first, as the API demands."""
        results = [
            {
                "role": "tool",
                "tool_call_id": block.tool_use_id,
                "content": _parts(
                    [Text(type="text", text="Error:")] * block.is_error + block.content
                ),
            }
            for block in self.content
            if isinstance(block, ToolResult)
        ]
        parts = _parts([block for block in self.content if not isinstance(block, ToolResult)])
        own = {"role": self.role, "content": parts}
        return [*results, own] if parts or not results else results


class AssistantsTurn(Echoed):
    role: Literal["assistant"]
    content: Annotated[Many[AssistantsBlock], BeforeValidator(_listed)]

    def as_messages(self) -> list[Json]:
        text = text_of([block for block in self.content if isinstance(block, Text)])
        thought = "".join(block.thinking for block in self.content if isinstance(block, Thinking))
        calls = [
            {"id": b.id, "type": "function", "function": {"name": b.name, "arguments": b.input}}
            for b in self.content
            if isinstance(b, ToolUse)
        ]
        return [
            {"role": self.role, "content": text, "reasoning": thought or None, "tool_calls": calls}
        ]


Turn = Annotated[UsersTurn | AssistantsTurn, Field(discriminator="role")]


def text_of(blocks: list[Text]) -> str:
    return "\n".join(block.text for block in blocks)


def _parts(blocks: Sequence[Text | Picture]) -> list[Json]:
    parts: list[Json] = []
    for is_text, run in groupby(blocks, lambda block: isinstance(block, Text)):
        if is_text:
            parts.append({"type": "text", "text": text_of([b for b in run if isinstance(b, Text)])})
        else:
            urls = (f"data:;base64,{b.source.data}" for b in run if isinstance(b, Picture))
            parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return parts
