"""One OpenTelemetry trace across the services. Without --otlp-traces-endpoint, spans are not recorded."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tercet import __version__
from tercet.runtime import logs

tracer = trace.get_tracer("tercet", __version__)

_PROPAGATOR = TraceContextTextMapPropagator()
_EXPORT_TIMEOUT_S = 2  # a dead collector delays an exit by this for each batch that is queued
_MAX_TRACESTATE = 512  # the least that W3C asks to have passed on; a caller's can outgrow gRPC's limit on metadata


def configure(service: str, endpoint: str | None) -> None:
    """The `OTEL_*` variables for sampling, headers, certificates and resources apply."""
    if not endpoint:
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import Span, SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    class WithoutQueries(SpanProcessor):
        """Some clients put their key in the URL."""

        def on_start(self, span: Span, parent_context: Context | None = None) -> None:
            if "url.query" in (span.attributes or ()):
                span.set_attribute("url.query", "REDACTED")

    parts = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    secure = parts.scheme == "https"
    exporter: SpanExporter
    if parts.path.strip("/"):
        exporter = HttpExporter(
            parts._replace(scheme="https" if secure else "http").geturl(), timeout=_EXPORT_TIMEOUT_S
        )
    else:
        address = parts.netloc if parts.port or secure else f"{parts.netloc}:4317"
        exporter = GrpcExporter(address, insecure=not secure, timeout=_EXPORT_TIMEOUT_S)
    name = f"{os.environ.get('OTEL_SERVICE_NAME', 'tercet')}-{service}"
    provider = TracerProvider(resource=Resource.create({"service.name": name, "service.version": __version__}))
    provider.add_span_processor(WithoutQueries())
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)


def headers() -> dict[str, str]:
    """What makes another service's spans children of the current one."""
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier)
    if len(carrier.get("tracestate", "")) > _MAX_TRACESTATE:
        del carrier["tracestate"]
    return carrier


def parent(carrier: Mapping[str, str]) -> Context:
    return _PROPAGATOR.extract(carrier, Context())


def name_in_logs() -> None:
    if (context := trace.get_current_span().get_span_context()).is_valid:
        logs.trace_id.set(trace.format_trace_id(context.trace_id))


@contextlib.contextmanager
def span(name: str, kind: trace.SpanKind, under: Context | None = None) -> Iterator[trace.Span]:
    """Records only the type of an error, since its message may quote the caller's text."""
    with tracer.start_as_current_span(name, under, kind, record_exception=False, set_status_on_exception=False) as own:
        try:
            yield own
        except Exception as error:
            mark_failed(own, type(error).__name__)
            raise


def mark_failed(failed: trace.Span, kind: str) -> None:
    failed.set_attribute("error.type", kind)
    failed.set_status(trace.StatusCode.ERROR)
