"""The page at `/`: its files, and the calls that only it makes."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response

from dllm_client.gateway.chat import ChatBody
from dllm_client.gateway.completions import CompletionBody
from dllm_client.gateway.errors import ApiError
from dllm_client.gateway.events import EventStream, event
from dllm_client.gateway.upstream import Upstream
from dllm_client.protocol.requests import DESCRIBE, generation_inputs
from dllm_client.protocol.results import Completion

FOLDER = Path(__file__).with_name("static")
# By their paths. They hold no secret, so they need no key.
FILES = {"/": FOLDER / "index.html"} | {f"/page/{file.name}": file for file in FOLDER.iterdir()}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def send_file(request: Request) -> Response:
    return FileResponse(FILES[request.scope["path"]], headers=HEADERS)


async def describe(upstream: Upstream) -> Response:
    (reply,) = await upstream.whole([{"sampling_parameters": {DESCRIBE: True}}])
    return Response(reply.text, media_type="application/json")


async def answer(upstream: Upstream, body: ChatBody | CompletionBody) -> Response:
    """To a body of OpenAI's, with an event for each pass."""
    prompt = body.conversation() if isinstance(body, ChatBody) else body.prompt[0]
    inputs = generation_inputs(prompt, body.parameters() | {"logprobs": 0}, canvas=True)
    return await EventStream.of(_Passes(), upstream.stream([inputs]))


class _Passes:
    def of_chunk(self, number: int, chunk: Completion) -> Iterable[str]:
        tokens = [
            {"id": own.token_id, "bytes": own.bytes, "logprob": own.logprob, "step": own.step}
            for own in chunk.logprobs
        ]
        canvas, stats = (own and asdict(own) for own in (chunk.canvas, chunk.stats))
        ending = {"finish_reason": chunk.finish_reason, "stats": stats}
        yield event({"text": chunk.text, "tokens": tokens, "canvas": canvas, **ending})

    async def at_end(self) -> Iterable[str]:
        return ()

    def of_error(self, error: ApiError) -> Iterable[str]:
        yield f"data: {json.dumps({'error': {'message': str(error)}})}\n\n"
