"""gRPC servers and channels: the same limits on both ends, a shared token, and TLS if asked for."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import grpc

from tercet.runtime import lifecycle, logs, tracing
from tercet.runtime.errors import StartupError
from tercet.runtime.rpc import MAX_MESSAGE_BYTES, REQUEST_ID, host_port
from tercet.runtime.settings import GrpcServerSettings

_UNLIMITED = 2**31 - 1
_LIMITS = [("grpc.max_send_message_length", MAX_MESSAGE_BYTES), ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)]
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
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads is not for traffic between services
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
_OPEN_SERVICE = "/grpc.health.v1.Health/"


def check(settings: GrpcServerSettings) -> None:
    """So that a taken port or a bad certificate fails now, not after loading."""
    lifecycle.listen(settings.host, settings.port).close()
    server_credentials(settings)


def new_server(settings: GrpcServerSettings) -> grpc.aio.Server:
    guards = [_TokenGuard(settings.grpc_token)] if settings.grpc_token else []
    server = grpc.aio.server(options=[*_LIMITS, *_SERVER_OPTIONS], interceptors=guards)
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


class _TokenGuard(grpc.aio.ServerInterceptor):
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


class Dialer:
    def __init__(self, token: str | None = None, ca_file: Path | None = None, server_name: str | None = None) -> None:
        self._token, self._server_name, self._ca_file = token, server_name, ca_file
        if server_name and not ca_file:
            raise StartupError("--grpc-server-name needs --grpc-ca-file, which turns TLS on.")
        if ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise StartupError(f"Cannot load --grpc-ca-file ({error}); check the file.") from None
            self._credentials = grpc.ssl_channel_credentials(ca_file.read_bytes())

    def dial(self, address: str, host: str = "") -> grpc.aio.Channel:
        """`host` is the name that resolved to the address."""
        options: list[tuple[str, Any]] = [*_LIMITS, *_CHANNEL_OPTIONS]
        if not self._ca_file:
            channel = grpc.aio.insecure_channel(address, options)
        else:
            if name := self._server_name or host:
                options.append(("grpc.ssl_target_name_override", name))
            channel = grpc.aio.secure_channel(address, self._credentials, options)
        return cast(grpc.aio.Channel, _Stamping(channel, self._token))


class _Stamping:
    """A channel whose calls carry the token, the trace and the request's id. gRPC's own interceptors could do this, but
    they put a Python generator in the way of every message of a stream."""

    def __init__(self, channel: grpc.aio.Channel, token: str | None) -> None:
        self._channel, self._fixed = channel, {"authorization": f"Bearer {token}"} if token else {}
        self.close = channel.close

    def unary_unary(self, *method: Any, **options: Any) -> Callable[..., Any]:
        return self._stamped(self._channel.unary_unary(*method, **options))

    def stream_stream(self, *method: Any, **options: Any) -> Callable[..., Any]:
        return self._stamped(self._channel.stream_stream(*method, **options))

    def _stamped(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def call(*request: Any, **options: Any) -> Any:
            metadata = self._fixed | tracing.headers() | {REQUEST_ID: quote(logs.request_id.get())}
            return start(*request, metadata=tuple(metadata.items()), **options)

        return call
