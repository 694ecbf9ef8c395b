"""One trace runs from a caller's traceparent, through the gateway and Triton, to the engine."""

import base64
import http.server
import json
import re
import secrets
import threading
from binascii import unhexlify
from functools import partial

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.engine import user
from support.server import WEB, Server, eventually

CALLER = "00f067aa0ba902b7"
QUICKLY = {"OTEL_BSP_SCHEDULE_DELAY": "100"}


def read_export(body, content_type):
    """Triton sends OTLP's JSON, whose ids are hexadecimal where protobuf's JSON has base64."""
    if "json" not in content_type:
        return ExportTraceServiceRequest.FromString(body)
    body = re.sub(rb'(?<=Id":")\w+', lambda own: base64.b64encode(unhexlify(own[0])), body)
    return json_format.Parse(body, ExportTraceServiceRequest())


@pytest.fixture
def collector():
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in read_export(body, self.headers["content-type"]).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        server.shutdown()


def lineage(spans, trace):
    """The engine's span and its ancestors, once all of them have come."""
    by_id = {span.span_id.hex(): span for span in spans if span.trace_id.hex() == trace}
    line = [span for span in by_id.values() if span.name == "llm_request"]
    while line and (parent := line[-1].parent_span_id.hex()) in by_id:
        line.append(by_id[parent])
    return line if line and parent == CALLER else None


def attributes(span):
    return {own.key: getattr(own.value, own.value.WhichOneof("value")) for own in span.attributes}


@pytest.mark.parametrize("flag", ["ours", "Triton's"])
def test_one_trace(collector, flag):
    url, spans = collector
    own = ["mode=opentelemetry", f"opentelemetry,url={url}"]
    flags = [f"--otlp-traces-endpoint={url}"]
    flags = flags if flag == "ours" else ["--", *(f"--trace-config={each}" for each in own)]

    def traced(url, body):
        trace = secrets.token_hex(16)
        reply = WEB.post(url, json=body, headers={"traceparent": f"00-{trace}-{CALLER}-01"})
        return reply.json(), eventually(lambda: lineage(spans, trace), 30)

    with Server(*flags, openai=True, env=QUICKLY) as server:
        chat = f"{server.openai}/chat/completions"
        # Triton now and then leaves out its own spans. Ours must be there every time.
        calls = [traced(chat, {"messages": user("spell 1207")}) for _ in range(4)]
        assert {line[-1].name for _, line in calls} == {"POST /v1/chat/completions"}
        reply, (engine, *triton, _) = max(calls, key=lambda call: len(call[1]))
        assert triton
        figures, usage = attributes(engine), reply["usage"]
        assert figures["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
        assert figures["gen_ai.usage.output_tokens"] == usage["completion_tokens"]
        assert figures["dllm.passes"] > 0 and figures["gen_ai.latency.time_in_queue"] >= 0

        _, (engine, *_) = traced(chat, {"messages": user("spell 1207"), "temperature": -1})
        assert attributes(engine)["error.type"] == "invalid"
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["spell"]}
        _, (engine, *_) = traced(f"{server.http}/v2/models/dllm_sync/infer", {"inputs": [tensor]})
        assert attributes(engine)["dllm.passes"] > 0
        assert WEB.post(chat, json={"messages": user("x")}, headers={"traceparent": "?"}).is_success
    assert "spell" not in json.dumps(list(map(json_format.MessageToDict, spans)))


def test_the_trace_holds_where_triton_has_no_span(collector):
    url, spans = collector
    flags = [f"--otlp-traces-endpoint={url}", "--", "--trace-config=level=OFF"]
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["spell"]}
    with Server(*flags, openai=True, env=QUICKLY) as server:
        for route, body, above in [
            (f"{server.openai}/completions", {"prompt": "spell"}, ["POST /v1/completions"]),
            (f"{server.http}/v2/models/dllm_sync/infer", {"inputs": [tensor]}, []),
        ]:
            trace = secrets.token_hex(16)
            headers = {"Traceparent": f"00-{trace}-{CALLER}-01"}
            assert WEB.post(route, json=body, headers=headers).is_success
            line = eventually(partial(lineage, spans, trace), 30)
            assert [span.name for span in line] == ["llm_request", *above]
