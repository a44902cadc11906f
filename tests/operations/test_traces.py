"""OTLP export, decoded with OpenTelemetry's own protobuf types."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.operations.clients import ask, free_port
from tests.operations.routes import CHAT_STREAM, GENERATE

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
UNSAMPLED = "1" * 32


@contextlib.contextmanager
def grpc_collector(exports):
    class Collector(service.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return messages.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        collector.stop(None).wait()


@contextlib.contextmanager
def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{collector.server_port}/v1/traces"
        finally:
            collector.shutdown()


def attributes(holder):
    return {item.key: item.value.string_value or item.value.int_value for item in holder.attributes}


@pytest.mark.parametrize("collector", [grpc_collector, http_collector])
def test_spans_continue_the_callers_trace_and_are_sent_before_exit(start_scripted, collector):
    exports = []
    with collector(exports) as endpoint:
        flags = ["--otlp-endpoint", endpoint, "--otlp-service-name", "ferry-desk"]
        server = start_scripted(*flags, env={"no_proxy": "127.0.0.1"})
        for traceparent in (f"00-{TRACE}-{PARENT}-01", f"00-{UNSAMPLED}-{PARENT}-00"):
            headers = {"traceparent": traceparent}
            server.http.post(CHAT_STREAM.path, json=CHAT_STREAM.body(5), headers=headers)
        headers = {"traceparent": "nonsense"}
        server.http.post(GENERATE.path, json=GENERATE.body(5, top_p=7), headers=headers)
        assert server.stop() == 0

    batches = [batch for export in exports for batch in export.resource_spans]
    assert {attributes(batch.resource)["service.name"] for batch in batches} == {"ferry-desk"}
    spans = [span for batch in batches for scope in batch.scope_spans for span in scope.spans]
    assert UNSAMPLED not in {span.trace_id.hex() for span in spans}
    assert "The ferry" not in str(spans)

    traced = {span.name: span for span in spans if span.trace_id.hex() == TRACE}
    request = traced.pop("POST /v1/chat/completions")
    assert (request.parent_span_id.hex(), request.kind) == (PARENT, request.SPAN_KIND_SERVER)
    assert attributes(request)["gen_ai.usage.output_tokens"] == 5
    assert TRACE in server.log
    moment = request.start_time_unix_nano
    for name in ("validation", "queue", "prefill", "decode"):
        phase = traced[name]
        assert (phase.parent_span_id, phase.start_time_unix_nano) == (request.span_id, moment)
        moment = phase.end_time_unix_nano
    assert moment == request.end_time_unix_nano

    [refused] = [span for span in spans if span.name == "POST /generate"]
    assert (refused.parent_span_id, refused.status.code) == (b"", refused.status.STATUS_CODE_ERROR)


def test_a_collector_that_is_down_is_logged_and_harms_no_request(start_scripted):
    environment = {"no_proxy": "127.0.0.1", "OTEL_BSP_SCHEDULE_DELAY": 10}
    server = start_scripted("--otlp-endpoint", f"127.0.0.1:{free_port()}", env=environment)
    assert ask(server) == 2
    server.wait_for_log("Cannot send traces", timeout=30)
    assert ask(server) == 2
