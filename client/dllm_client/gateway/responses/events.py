"""A response, and the events that build it."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from dllm_client.gateway import items
from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.events import named_event, pieces
from dllm_client.gateway.responses.body import ResponsesBody
from dllm_client.gateway.toolbox import ProvidersTool, Toolbox
from dllm_client.gateway.tools import custom_input
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.results import Completion

ECHOED = {"instructions", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
ECHOED |= {"previous_response_id", "store", "truncation"}
# By a piece's kind: its item, the prefix of that item's id, and the item's one part.
ITEMS = {
    "text": ("message", "msg", "output_text"),
    "reasoning": ("reasoning", "rs", "reasoning_text"),
}


class ResponseEvents:
    """Builds the response as it goes, since the last event holds all of it."""

    def __init__(
        self,
        upstream: Upstream,
        body: ResponsesBody,
        toolbox: Toolbox,
        keep: Callable[[Json], None],
    ) -> None:
        """`keep` gets the finished response before the caller does, who may refer to it at once."""
        self._upstream, self._toolbox, self._keep = upstream, toolbox, keep
        self._numbers = itertools.count()
        self._output: list[Json] = []
        tools = (own for own in body.tools if not isinstance(own, ProvidersTool))
        self.response: Json = body.model_dump(include=ECHOED) | {
            "tools": [tool.model_dump(exclude_unset=True) for tool in tools],
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": upstream.name,
            "status": "in_progress",
            "output": self._output,
        }
        self._open: str | None = None  # the kind of the last item, until it is done
        self._last: Completion | None = None
        self._written = 0

    def of_chunk(self, number: int, chunk: Completion) -> Iterator[str]:
        if self._last is None:
            yield self._event("created", response=self.response)
            yield self._event("in_progress", response=self.response)
        self._last = chunk
        self._written += len(chunk.token_ids)
        for kind, piece in pieces(chunk.samples[0]):
            if kind != self._open:
                yield from self._close("completed")
                yield from self._call(piece) if kind == "call" else self._begin(kind)
            if self._open:
                part = self._output[-1]["content"][0]
                part["text"] += piece
                yield self._text_event(f"{part['type']}.delta", delta=piece, logprobs=[])

    async def at_end(self) -> list[str]:
        last = self._last
        assert last and last.stats
        status = "incomplete" if last.finish_reason == "length" else "completed"
        events = list(self._close(status))
        texts = [own["content"][0]["text"] for own in self._output if own["type"] == "reasoning"]
        thought = 0
        if texts:
            request = {"prompt": "".join(texts), "add_special_tokens": False}
            thought = min(self._written, len((await self._upstream.look_up(request))["tokens"]))
        usage = items.usage(last.num_input_tokens, last.stats.cached_tokens, self._written, thought)
        self.response |= {"status": status, "usage": usage}
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._keep(self.response)
        return [*events, self._event(status, response=self.response)]

    def of_error(self, error: ApiError) -> list[str]:
        """Codex reads the cause from the first event. OpenAI's SDK raises only for the second."""
        body = error.openai_body()
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        code = "invalid_prompt" if error.status == 400 else code
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        failed = self._event("failed", response=self.response)
        head = {"type": "error", "sequence_number": next(self._numbers)}
        return [failed, named_event(body["error"] | body | head)]

    def _begin(self, kind: str) -> Iterator[str]:
        item_type, prefix, part_type = ITEMS[kind]
        own: Json = {"role": "assistant"} if kind == "text" else {"summary": []}
        yield self._add(prefix, type=item_type, content=[], **own)
        annotations: Json = {"annotations": []} if kind == "text" else {}
        part = {"type": part_type, "text": "", **annotations}
        self._output[-1]["content"].append(part)
        self._open = kind
        yield self._text_event("content_part.added", part=part)

    def _close(self, status: str) -> Iterator[str]:
        if self._open:
            self._open = None
            part = self._output[-1]["content"][0]
            yield self._text_event(f"{part['type']}.done", text=part["text"], logprobs=[])
            yield self._text_event("content_part.done", part=part)
            yield self._finish(status)

    def _call(self, call: Json) -> Iterator[str]:
        namespace, tool, _ = self._toolbox.entries[call["function"]["name"]]
        kind, prefix, key, text = "function_call", "fc", "arguments", call["function"]["arguments"]
        if tool.type == "custom":
            kind, prefix, key, text = "custom_tool_call", "ctc", "input", custom_input(text)
        names = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
        yield self._add(prefix, type=kind, call_id=call["id"], **names, **{key: ""})
        self._output[-1][key] = text
        yield self._item_event(f"{kind}_{key}.delta", delta=text)
        yield self._item_event(f"{kind}_{key}.done", name=tool.name, **{key: text})
        yield self._finish("completed")

    def _add(self, prefix: str, **fields: Any) -> str:
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._output.append(item)
        return self._item_event("output_item.added", item=item)

    def _finish(self, status: str) -> str:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _text_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return named_event(head | fields)
