"""A message, and the events that build it."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from dllm_client.gateway.bodies import Json
from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.events import named_event, pieces
from dllm_client.protocol.results import Completion

BLOCKS = {"text": "text", "reasoning": "thinking"}  # by a piece's kind
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageEvents:
    def __init__(self, model: str, max_tokens: object) -> None:
        self._max_tokens = max_tokens
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}
        self._last: Completion | None = None
        self._open: str | None = None  # the kind of the last block, until it stops
        self._index = -1  # of the last block
        self._written = 0

    def whole(self, answer: Completion) -> Json:
        self._last = answer
        self._written = len(answer.token_ids)
        content = [_block(kind, piece) for kind, piece in pieces(answer.samples[0])]
        return self._message(content) | self._ending()

    def of_chunk(self, number: int, chunk: Completion) -> Iterator[str]:
        is_first = self._last is None
        self._last = chunk
        if is_first:
            yield _event("message_start", message=self._message([]))
        self._written += len(chunk.token_ids)
        for kind, piece in pieces(chunk.samples[0]):
            if kind != self._open or kind == "call":
                yield from self._stop_block()
                self._open = kind
                self._index += 1
                empty = _block(kind, piece) | {"input": {}} if kind == "call" else _block(kind, "")
                yield _event("content_block_start", index=self._index, content_block=empty)
            if kind == "call":
                delta = {"type": "input_json_delta", "partial_json": piece["function"]["arguments"]}
            else:
                delta = {"type": f"{BLOCKS[kind]}_delta", BLOCKS[kind]: piece}
            yield _event("content_block_delta", index=self._index, delta=delta)

    async def at_end(self) -> list[str]:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return [*self._stop_block(), ending, _event("message_stop")]

    def of_error(self, error: ApiError) -> list[str]:
        return [named_event(error.anthropic_body())]

    def _stop_block(self) -> list[str]:
        return [_event("content_block_stop", index=self._index)] if self._open else []

    def _message(self, content: list[Json]) -> Json:
        open_end = {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return self._head | {"role": "assistant", "content": content} | open_end

    def _ending(self) -> Json:
        assert self._last and self._last.finish_reason
        reason = STOP_REASONS[self._last.finish_reason]
        stop = self._last.samples[0].stop_string
        was_cut = isinstance(self._max_tokens, int) and self._written < self._max_tokens
        if reason == "max_tokens" and was_cut:
            reason = "model_context_window_exceeded"
        if stop and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here cached tokens are not among the input's. Their number comes with the last chunk."""
        assert self._last
        cached = self._last.stats.cached_tokens if self._last.stats else 0
        return {
            "input_tokens": self._last.num_input_tokens - cached,
            "cache_read_input_tokens": cached,
            "output_tokens": self._written,
        }


def _block(kind: str, piece: Any) -> Json:
    if kind == "call":
        name, arguments = piece["function"]["name"], piece["function"]["arguments"]
        return {"type": "tool_use", "id": piece["id"], "name": name, "input": json.loads(arguments)}
    signature = {"signature": ""} if kind == "reasoning" else {}
    return {"type": BLOCKS[kind], BLOCKS[kind]: piece} | signature


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind, **fields})
