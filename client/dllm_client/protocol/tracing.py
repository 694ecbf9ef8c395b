"""OpenTelemetry spans, for the gateway and for the engine. Triton writes its own between them."""

import os
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Span

ENDPOINT_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
TRACE_HEADER = "traceparent"
TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
EXPORT_TIMEOUT_S = 2  # a collector that is down must not hold up a shutdown


def valid_traceparent(header: object) -> str | None:
    """The standard has a malformed one treated as absent."""
    return header if isinstance(header, str) and TRACEPARENT.fullmatch(header) else None


def traceparent_of(span: "Span") -> str:
    own = span.get_span_context()
    return f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags.sampled:02x}"


class Tracer:
    """Sends its spans in batches, from a thread of its own. They hold no text of a request."""

    def __init__(self, service: str) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        name = os.environ.get("OTEL_SERVICE_NAME") or service
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        exporter = OTLPSpanExporter(timeout=EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("dllm-triton")

    @classmethod
    def if_configured(cls, service: str) -> "Tracer | None":
        return cls(service) if os.environ.get(ENDPOINT_VARIABLE) else None

    def start(self, name: str, parent: str | None, *, is_server: bool = False) -> "Span":
        """`parent` is a traceparent. Without one, the span begins a trace."""
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        context = TraceContextTextMapPropagator().extract({TRACE_HEADER: parent or ""})
        kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
        return self._tracer.start_span(name, context, kind)

    def close(self) -> None:
        self._provider.shutdown()


def end_span(span: "Span", error: str | None = None) -> None:
    from opentelemetry.trace import StatusCode

    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end()
