"""The gRPC server of render or a worker, which demands the shared token and uses TLS if asked to."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from tercet.runtime import lifecycle
from tercet.runtime.errors import StartupError
from tercet.runtime.lifecycle import host_port
from tercet.runtime.settings import GrpcServerSettings
from tercet.runtime.transport.rpc import LIMITS

_UNLIMITED = 2**31 - 1
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second service on a taken port would quietly share its traffic
    # A gateway that freezes, or whose host vanishes, closes nothing. Its sequences are aborted when it misses a ping.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Gateways bound the calls that they make. gRPC would cancel those beyond 1,000 that wait for the event loop, or
    # that wait 30 s, and refuse streams when it guesses that memory is short.
    ("grpc.server.max_pending_requests", _UNLIMITED),
    ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
    ("grpc.http.overload_protection", 0),
]
_OPEN_SERVICE = "/grpc.health.v1.Health/"


def check(settings: GrpcServerSettings) -> None:
    """So that a taken port or a bad certificate fails now, not after loading."""
    lifecycle.listen(settings.host, settings.port).close()
    server_credentials(settings)


def new_server(settings: GrpcServerSettings) -> grpc.aio.Server:
    interceptors = [_AuthInterceptor(settings.grpc_token)] if settings.grpc_token else []
    server = grpc.aio.server(options=[*LIMITS, *_SERVER_OPTIONS], interceptors=interceptors)
    address, credentials = host_port(settings.host, settings.port), server_credentials(settings)
    try:
        server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"Cannot listen on {address}; choose another --host or --port.") from None
    return server


def server_credentials(settings: GrpcServerSettings) -> grpc.ServerCredentials | None:
    certificate, key = settings.grpc_certfile, settings.grpc_keyfile
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise StartupError("--grpc-certfile and --grpc-keyfile go together; give both.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")  # gRPC would not say why
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise StartupError(f"Cannot load --grpc-certfile and --grpc-keyfile ({error}); check both files.") from None


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._digest = hashlib.sha256(f"Bearer {token}".encode()).digest()  # equal lengths, for a constant time

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        digest = hashlib.sha256(str(dict(details.invocation_metadata).get("authorization")).encode()).digest()
        if hmac.compare_digest(digest, self._digest) or details.method.startswith(_OPEN_SERVICE):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)  # this kind reads none of the request


async def _refuse(_: object, context: Any) -> Any:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call lacks this service's --grpc-token")
