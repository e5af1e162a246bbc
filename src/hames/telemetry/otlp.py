"""Spans in OTLP's protobuf encoding."""

from importlib.metadata import version

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from hames.journal.values import Json, JsonObject
from hames.telemetry.spans import Span

CONTENT_TYPE = "application/x-protobuf"
PATH = "/v1/traces"


class Batch:
    def __init__(self, service_name: str) -> None:
        self.size_bytes = 0
        self._request = ExportTraceServiceRequest()
        by_resource = self._request.resource_spans.add()
        by_resource.resource.attributes.extend(_attributes({"service.name": service_name}))
        self._by_scope = by_resource.scope_spans.add()
        self._by_scope.scope.name, self._by_scope.scope.version = "hames", version("hames")

    def add(self, trace_id: str, span: Span) -> None:
        encoded = self._by_scope.spans.add(
            trace_id=bytes.fromhex(trace_id),
            span_id=bytes.fromhex(span.id),
            parent_span_id=bytes.fromhex(span.parent_id or ""),
            name=_text(span.name),
            kind=trace_pb2.Span.SPAN_KIND_CLIENT if span.is_client else trace_pb2.Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=int(span.started_at * 1e9),
            end_time_unix_nano=int(span.ended_at * 1e9),
            attributes=_attributes(span.attributes),
        )
        for name, at, attributes in span.marks:
            encoded.events.add(name=name, time_unix_nano=int(at * 1e9), attributes=_attributes(attributes))
        if span.link:
            encoded.links.add(trace_id=bytes.fromhex(span.link[0]), span_id=bytes.fromhex(span.link[1]))
        if span.error is not None:
            encoded.status.code, encoded.status.message = trace_pb2.Status.STATUS_CODE_ERROR, _text(span.error)
        self.size_bytes += encoded.ByteSize()

    def take(self) -> bytes:
        """Return the body of an export request, and empty the batch."""
        body: bytes = self._request.SerializeToString()
        del self._by_scope.spans[:]
        self.size_bytes = 0
        return body


def _attributes(attributes: JsonObject) -> list[KeyValue]:
    return [KeyValue(key=name, value=_value(value)) for name, value in attributes.items() if value is not None]


def _value(value: Json) -> AnyValue:
    match value:
        case bool():
            return AnyValue(bool_value=value)
        case int() if abs(value) < 2**63:
            return AnyValue(int_value=value)
        case float():
            return AnyValue(double_value=value)
        case list():
            return AnyValue(array_value=ArrayValue(values=map(_value, value)))
    return AnyValue(string_value=_text(str(value)))


def _text(text: str) -> str:
    """Protobuf refuses a lone surrogate."""
    return text.encode(errors="replace").decode()
