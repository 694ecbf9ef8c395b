"""The turns of a Messages request, which are lists of content blocks, as chat messages."""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dllm_client.gateway.bodies import Echoed, Effort, Json, Many
from dllm_client.gateway.documents import document_text
from dllm_client.gateway.messages.tools import Tool, Toolbox

BY_TYPE = Field(discriminator="type")


def _listed(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Text(Echoed):
    type: Literal["text"]
    text: str


Texts = Annotated[Many[Text], BeforeValidator(_listed)]


class Base64(Echoed):
    type: Literal["base64"]
    data: str


class Image(Echoed):
    type: Literal["image"]
    source: Base64


class TextSource(Echoed):
    type: Literal["text"]
    data: str


class ContentSource(Echoed):
    type: Literal["content"]
    content: Annotated[Many[Annotated[Text | Image, BY_TYPE]], BeforeValidator(_listed)]


class Citations(Echoed):
    enabled: Literal[False] = False


class Document(Echoed):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, BY_TYPE]
    title: str | None = None
    context: str | None = None
    citations: Citations = Citations()


class SearchResult(Echoed):
    type: Literal["search_result"]
    content: Texts
    source: str
    title: str
    citations: Citations = Citations()


class ToolReference(Echoed):
    type: Literal["tool_reference"]
    tool_name: str


class NamedTool(Echoed):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Echoed):
    type: Literal["tool_definition"]
    definition: Tool


class ToolAddition(Echoed):
    type: Literal["tool_addition"]
    tool: Annotated[NamedTool | DefinedTool, BY_TYPE]


class ToolRemoval(Echoed):
    type: Literal["tool_removal"]
    tool: NamedTool


Shown = Text | Image | Document | SearchResult | ToolReference | ToolAddition | ToolRemoval


class ToolResult(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[Shown, BY_TYPE]], BeforeValidator(_listed)] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def as_message(self, toolbox: Toolbox) -> Json:
        lead = [Text(type="text", text="Error:")] * (self.is_error or self.status == "failed")
        content = _parts([*lead, *self.content], toolbox)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Thinking(Echoed):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""  # a redacted one has only what another provider can read


class ToolUse(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = None

    def as_call(self) -> Json:
        """The arguments go as text, so that the limit on a request's depth is not theirs."""
        arguments = self.input if isinstance(self.input, str) else json.dumps(self.input)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class TurnConfig(Echoed):
    effort: Effort | None = None  # from this turn on


class UsersTurn(Echoed):
    role: Literal["user", "system"]
    content: Annotated[Many[Annotated[Shown | ToolResult, BY_TYPE]], BeforeValidator(_listed)] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    def as_messages(self, toolbox: Toolbox) -> list[Json]:
        """Results come first, as the API demands."""
        results = [own.as_message(toolbox) for own in self.content if isinstance(own, ToolResult)]
        parts = _parts([own for own in self.content if not isinstance(own, ToolResult)], toolbox)
        is_needed = parts or (self.role == "user" and not results)
        return [*results, {"role": self.role, "content": parts}] if is_needed else results


class AssistantsTurn(Echoed):
    role: Literal["assistant"]
    content: Annotated[
        Many[Annotated[Text | Thinking | ToolUse, BY_TYPE]], BeforeValidator(_listed)
    ]

    def as_messages(self, toolbox: Toolbox) -> list[Json]:
        text = text_of(own for own in self.content if isinstance(own, Text))
        thought = "".join(own.thinking for own in self.content if isinstance(own, Thinking))
        calls = [own.as_call() for own in self.content if isinstance(own, ToolUse)]
        own = {"content": text, "reasoning": thought or None, "tool_calls": calls}
        return [{"role": self.role, **own}]


Turn = Annotated[UsersTurn | AssistantsTurn, Field(discriminator="role")]


def as_messages(turns: list[Turn], toolbox: Toolbox) -> list[Json]:
    last_asked = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages = []
    for index, turn in enumerate(turns):
        is_passing = isinstance(turn, UsersTurn) and turn.clear_at == "next_user_message"
        if not (is_passing and index < last_asked):
            messages += turn.as_messages(toolbox)
    return messages


def text_of(blocks: Iterable[Text]) -> str:
    return "\n".join(block.text for block in blocks)


def _parts(blocks: Iterable[Shown], toolbox: Toolbox) -> list[Json]:
    pieces = [piece for block in blocks for piece in _pieces(block, toolbox)]
    parts: list[Json] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "\n".join(map(str, run))})
        else:
            urls = (f"data:;base64,{own.source.data}" for own in run if isinstance(own, Image))
            parts += [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return parts


def _pieces(block: Shown, toolbox: Toolbox) -> list[str | Image]:
    match block:
        case Text():
            return [block.text]
        case Image():
            return [block]
        case Document(source=TextSource(data=text)):
            return [document_text(text, title=block.title, context=block.context)]
        case Document(source=ContentSource(content=inner)):
            text = text_of(own for own in inner if isinstance(own, Text))
            images = [own for own in inner if isinstance(own, Image)]
            return [document_text(text, title=block.title, context=block.context), *images]
        case SearchResult():
            return [document_text(text_of(block.content), title=block.title, source=block.source)]
        case ToolReference(tool_name=name) | ToolAddition(tool=NamedTool(name=name)):
            return [toolbox.describe(name)]
        case ToolAddition(tool=DefinedTool(definition=tool)):
            return [toolbox.add(tool)]
    assert isinstance(block, ToolRemoval)
    return [toolbox.remove(block.tool.name)]
