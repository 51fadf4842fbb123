"""A gRPC call's two ends: it is traced and counted, and its errors keep their type."""

import logging
import time
from collections.abc import Awaitable
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from opentelemetry.trace import SpanKind
from prometheus_client import Histogram

from tercet.runtime import errors, logs, tracing
from tercet.runtime.errors import RequestError

MAX_MESSAGE_BYTES = 256 << 20
LIMITS = [("grpc.max_send_message_length", MAX_MESSAGE_BYTES), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
REQUEST_ID = "x-request-id"

_log = logging.getLogger(__name__)
_Reply = TypeVar("_Reply")
_DURATIONS = Histogram("tercet:rpc_duration_seconds", "Calls that this service has answered", ["method", "code"])
_PARAM, _RETRY_AFTER = "tercet-param", "tercet-retry-after"
_MAX_DETAILS = 600  # they travel as metadata, which has a small limit of its own
_CODES: dict[type[RequestError], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.PromptTooLong: grpc.StatusCode.OUT_OF_RANGE,
    errors.AdapterRefused: grpc.StatusCode.ALREADY_EXISTS,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    RequestError: grpc.StatusCode.ABORTED,
    errors.Unsupported: grpc.StatusCode.UNIMPLEMENTED,
    errors.Unavailable: grpc.StatusCode.FAILED_PRECONDITION,
}
_CONNECT_ERRORS = {  # gRPC has one code for them all, so they go by its words
    "WRONG_VERSION_NUMBER": "it does not speak TLS; give it --grpc-certfile, or drop this gateway's --grpc-ca-file",
    "has expired": "its TLS certificate has expired",
    "CERTIFICATE_VERIFY_FAILED": "its TLS certificate is not signed by --grpc-ca-file, or is not valid yet",
    "Hostname Verification": "its TLS certificate is for another name; set --grpc-server-name",
    "Tls handshake failed": "the TLS handshake failed; check --grpc-ca-file and --grpc-server-name",
    "Socket closed": "it hangs up at once; if it has --grpc-certfile, give this gateway --grpc-ca-file",
}


async def handle(
    method: str, context: grpc.aio.ServicerContext[Any, Any], work: Awaitable[_Reply], *, log_refusals: bool
) -> _Reply:
    """The result of `work`; or the call fails in a way that `to_request_error` reads."""
    headers = {name: str(value) for name, value in context.invocation_metadata() or ()}
    logs.request_id.set(unquote(headers.get(REQUEST_ID, "")))
    started, code = time.monotonic(), grpc.StatusCode.CANCELLED
    try:
        with tracing.span(f"tercet.v1.{method}", SpanKind.SERVER, tracing.parent(headers)) as span:
            span.set_attributes({"rpc.system.name": "grpc", "rpc.method": f"tercet.v1.{method}"})
            tracing.name_in_logs()
            reply = await work
        code = grpc.StatusCode.OK
        return reply
    except RequestError as refusal:
        if log_refusals:
            _log.warning("Refused a request", exc_info=True)
        error, code = refusal, _CODES.get(type(refusal), grpc.StatusCode.ABORTED)
    except Exception:
        _log.exception("A call failed unexpectedly")
        error, code = RequestError.unexpected(), grpc.StatusCode.ABORTED
    finally:
        _DURATIONS.labels(method, code.name).observe(time.monotonic() - started)
    metadata = [(_PARAM, error.param)] if error.param else []
    if isinstance(error, errors.TryLater):
        metadata.append((_RETRY_AFTER, str(error.retry_after_s)))
    await context.abort(code, error.message[:_MAX_DETAILS], tuple(metadata))
    raise error  # not reached, since `abort` raises


def is_unreachable(error: grpc.aio.AioRpcError) -> bool:
    codes = grpc.StatusCode
    return error.code() in (codes.UNAVAILABLE, codes.DEADLINE_EXCEEDED, codes.CANCELLED, codes.UNAUTHENTICATED)


def misconfiguration(error: grpc.aio.AioRpcError) -> str | None:
    """Why a service that is up cannot be reached, if that is the case."""
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return "its --grpc-token is not this gateway's"
    if (details := error.details() or "").startswith("failed to connect"):
        return next((reason for sign, reason in _CONNECT_ERRORS.items() if sign in details), None)
    return None


def to_request_error(error: grpc.aio.AioRpcError, service: str) -> RequestError:
    """What `handle` caught. gRPC's own messages name addresses, so they are not passed on."""
    for kind, code in _CODES.items():
        if error.code() == code:
            metadata = {name: str(value) for name, value in error.trailing_metadata()}
            refusal = kind(error.details() or "", param=metadata.get(_PARAM))
            if isinstance(refusal, errors.TryLater):
                refusal.retry_after_s = float(metadata.get(_RETRY_AFTER, refusal.retry_after_s))
            return refusal
    if is_unreachable(error):
        return errors.Unavailable(f"The {service} service is not answering.")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.InvalidRequest(f"The request makes more than {MAX_MESSAGE_BYTES >> 20} MiB of data; split it.")
    return RequestError(f"The {service} service failed.")
