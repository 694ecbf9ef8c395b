"""Where the log goes, and the line and the span that each ended request leaves."""

import json
import logging
import sys
import time
from typing import TYPE_CHECKING

from dllm_backend.errors import RequestError
from dllm_backend.request import OutgoingMessage
from dllm_client.protocol.tracing import end_span

if TYPE_CHECKING:
    from opentelemetry.trace import Span

ID_CHARACTERS = 128
# A span's names for the figures of the line: OpenTelemetry's, or else vLLM's.
ATTRIBUTES = {
    "id": "gen_ai.request.id",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "queue_s": "gen_ai.latency.time_in_queue",
    "passes": "dllm.passes",
}

_package = logging.getLogger("dllm_backend")
_requests = logging.getLogger("dllm_backend.requests")
_requests.setLevel(logging.WARNING)


def start_logging(level: str = "info", *, requests: bool = False) -> None:
    """For the whole process."""
    if not _package.handlers:
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("dllm-triton: %(message)s"))
        _package.addHandler(handler)
        _package.propagate = False
    _package.setLevel(level.upper())
    _requests.setLevel(logging.INFO if requests else logging.WARNING)


class Trace:
    """Follows one request's messages, for its line and its span. Neither holds text, since an
    error's may quote the prompt.
    """

    def __init__(self, model: str, request_id: str, span: "Span | None" = None) -> None:
        self._model, self._id, self._span = model, request_id[:ID_CHARACTERS], span
        self._arrival, self._tokens = time.monotonic(), 0

    def describe(self, error: RequestError) -> str:
        return f"{error} (request id {json.dumps(self._id)})" if self._id else str(error)

    def note(self, message: OutgoingMessage) -> None:
        data = message.data
        if message.type == "error":
            # A fault of ours is always logged, so that its traceback can be found by the id.
            self._log(logging.ERROR if data.outcome == "error" else logging.INFO, data.outcome)
        elif data is not None and (self._span or _requests.isEnabledFor(logging.INFO)):
            self._tokens += sum(len(sample.token_ids) for sample in data.samples)
            if stats := data.stats:
                self._log(
                    logging.INFO,
                    "ok",
                    prompt_tokens=data.num_input_tokens,
                    cached_tokens=stats.cached_tokens,
                    output_tokens=self._tokens,
                    passes=stats.passes,
                    queue_s=round(stats.queue_s, 3),
                )

    def _log(self, level: int, outcome: str, **figures: float) -> None:
        head = {"id": self._id or None, "model": self._model, "outcome": outcome}
        total_s = round(time.monotonic() - self._arrival, 3)
        _requests.log(level, "request %s", json.dumps({**head, **figures, "total_s": total_s}))
        if self._span:
            known: dict[str, str | float] = {"id": self._id, "model": self._model, **figures}
            self._span.set_attributes({ATTRIBUTES[name]: value for name, value in known.items()})
            end_span(self._span, None if outcome == "ok" else outcome)
